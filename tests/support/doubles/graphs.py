"""A double of `torch.cuda.CUDAGraph`, for devices whose work runs late.

A stream that is capturing notes what it is given, and runs nothing. Another stream joins the
capture by waiting for one of its events. A replay gives each joined stream's work to a new stream.
"""

from contextlib import contextmanager

from . import streams


class CUDAGraph:
    def capture_begin(self):
        assert streams.queues, "only a device that runs late can capture"
        self._origin = streams.thread.stream
        self._capture = streams.Capture(self._origin)

    def capture_end(self):
        self._capture.end(self._origin)

    def replay(self):
        self.launch_raw()

    def launch_raw(self):
        """Replays as cuGraphLaunch does, which torch's Python never sees."""
        current = streams.thread.stream
        replaying = {self._origin: current}
        for stream in self._capture.streams - {self._origin}:
            replaying[stream] = self._capture.twins.setdefault(stream, streams.Stream())
        operations = []
        for stream, submit in self._capture.nodes:
            operations.append(submit(replaying[stream], operations))

    def reset(self):
        del self._capture


@contextmanager
def graph(cuda_graph):
    streams.synchronize()
    with streams.on_stream(streams.Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
