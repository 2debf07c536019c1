"""Starts the RDMA proxy, and sends it requests.

The proxy is normally a child process. It is a thread of the rank when device memory can be
registered only by its address, which means nothing in another process.
"""

from __future__ import annotations

import ctypes
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from importlib import import_module, util
from pathlib import Path
from typing import Any

from hetccl.bootstrap.connection import own
from hetccl.common.log import warn_once
from hetccl.common.repairs import Repair

from .proxy import messages
from .proxy.messages import Message, VerbsError

_REPLY_SECONDS = 60.0
# How often a request that waits for its reply calls its `check`.
_CHECK_SECONDS = 0.1
_EXIT_SECONDS = 5.0


class Proxy(ABC):
    """The rank's handle on a running proxy. A reader thread takes its replies and its news."""

    def __init__(self, python: str) -> None:
        """Starts the proxy and waits until it is ready. Raises VerbsError if it cannot start.

        `python` is an interpreter that has pyverbs.
        """
        self.python = python
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Overrides any timeout that the program has set with socket.setdefaulttimeout.
        ours.settimeout(None)
        theirs.settimeout(None)
        self._control = own(ours)
        self._requests = itertools.count(1)
        self._replies: dict[int, Future[Any]] = {0: Future()}
        self._lock = threading.Lock()
        # By link number: the function to call when that link fails.
        self.failure_handlers: dict[int, Callable[[str], None]] = {}
        # By link number: the function to call with each repair, its story, and the rails in use.
        self.repair_handlers: dict[int, Callable[[Repair, str, list[int]], None]] = {}
        # Why the proxy ended, once it has.
        self.gone: str | None = None
        self._reader = threading.Thread(
            target=self._read, args=(own(theirs),), name="hetccl-rdma", daemon=True
        )
        self._reader.start()
        try:
            # The proxy's greeting says where its pyverbs is, and for which Python.
            self.pyverbs: Message = self._reply(0, _REPLY_SECONDS, lambda: None)
        except BaseException:
            self.close()
            raise

    def request(
        self,
        verb: str,
        fds: Sequence[int] = (),
        check: Callable[[], None] = lambda: None,
        seconds: float = _REPLY_SECONDS,
        **order: Any,
    ) -> Any:
        """Has the proxy run `Loop._on_<verb>`, and returns the result or raises VerbsError.

        `check` is called regularly during the wait, and can raise to end it.
        """
        with self._lock:
            if self.gone:
                raise VerbsError(self.gone)
            number = next(self._requests)
            self._replies[number] = Future()
            # If the proxy has died, the reader thread fails this request with the cause.
            with suppress(ConnectionError):
                message = {**order, "verb": verb, "request": number, "fds": len(fds)}
                messages.send(self._control, message, fds)
        return self._reply(number, seconds, check)

    def close(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self._reader.join(_EXIT_SECONDS)
        self.kill()
        self._reader.join(_EXIT_SECONDS)
        self._control.close()

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def _start(self, control: socket.socket) -> None:
        """Starts the proxy, which takes over `control`, its end of the socket pair."""

    @abstractmethod
    def _outcome(self) -> str:
        """Waits for the proxy to end, and describes how it ended."""

    def _reply(self, number: int, seconds: float, check: Callable[[], None]) -> Any:
        deadline = time.monotonic() + seconds
        try:
            while not wait([self._replies[number]], _CHECK_SECONDS).done:
                check()
                if time.monotonic() > deadline:
                    self.kill()
                    raise VerbsError(f"the RDMA proxy did not answer within {seconds:g} s")
            return self._replies[number].result()
        finally:
            with self._lock:
                del self._replies[number]

    def _read(self, theirs: socket.socket) -> None:
        try:
            # The proxy is started from this long-lived thread, because Linux sends the parent-death
            # signal when the thread that started the child ends.
            self._start(theirs)
            while message := messages.receive(self._control)[0]:
                self._take(message)
            gone = self._outcome()
        except Exception as error:
            theirs.close()
            gone = str(error)
        with self._lock:
            self.gone = gone
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(VerbsError(gone))
        for on_failure in list(self.failure_handlers.values()):
            on_failure(gone)

    def _take(self, message: Message) -> None:
        if "failure" in message:
            if on_failure := self.failure_handlers.get(message["link"]):
                on_failure(message["failure"])
        elif "warning" in message:
            warn_once(message["warning"])
        elif "repair" in message:
            if on_repair := self.repair_handlers.get(message["link"]):
                on_repair(message["repair"], message["text"], message["rails"])
        elif reply := self._replies.get(message["request"]):
            if "error" in message:
                reply.set_exception(VerbsError(message["error"]))
            else:
                reply.set_result(message["result"])


class ProxyProcess(Proxy):
    """A proxy in a child process, under the interpreter `python`."""

    def __init__(self, python: str) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        super().__init__(python)

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    def _start(self, control: socket.socket) -> None:
        self._child = messages.spawn(messages.proxy_command(self.python), control)

    def _outcome(self) -> str:
        assert self._child
        code = self._child.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"its RDMA proxy (process {self._child.pid}) {how}"


class ProxyThread(Proxy):
    """A proxy on a thread of the rank. It competes with the program for the GIL."""

    def __init__(self, pyverbs: Message) -> None:
        """`pyverbs` is the greeting of a proxy process, which says where pyverbs is installed."""
        self._elsewhere = pyverbs
        self._error: BaseException | None = None
        super().__init__(pyverbs["executable"])

    def kill(self) -> None:
        """A thread cannot be killed."""

    def _start(self, control: socket.socket) -> None:
        loop = import_loop(self._elsewhere).Loop(control)

        def serve() -> None:
            # The extra reference keeps a forked child from freeing the loop's objects, which would
            # destroy this process's queue pairs.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(loop))
            try:
                loop.serve()
            except Exception as error:
                self._error = error
            finally:
                control.close()
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(loop))

        self._thread = threading.Thread(target=serve, name="hetccl-proxy", daemon=True)
        self._thread.start()

    def _outcome(self) -> str:
        self._thread.join()
        return f"its RDMA proxy thread ended with {self._error!r}"


def import_loop(elsewhere: Message) -> Any:
    """Imports the proxy's loop into this process, borrowing another Python's pyverbs if need be.

    `elsewhere` is the greeting of a proxy process that ran under the other Python.
    """
    if util.find_spec("pyverbs") is None:
        if elsewhere["python"] != sys.implementation.cache_tag:
            raise ImportError(f"it needs a pyverbs that is built for {sys.executable}")
        # Only pyverbs is loaded, so that the other Python's packages cannot shadow ours.
        spec = util.spec_from_file_location("pyverbs", elsewhere["pyverbs"])
        assert spec and spec.loader
        sys.modules["pyverbs"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["pyverbs"])
    # Importing pyverbs configures the root logger, unless the logger already has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        loop = import_module(".proxy.loop", __package__)
    finally:
        logging.root.removeHandler(placeholder)
    # Before Linux 5.12, a fork breaks the parent's NIC queues unless fork_init has been called.
    with suppress(loop.PyverbsError):
        import_module("pyverbs.fork").fork_init()
    return loop


def start_with_any_python(chosen: str) -> tuple[str, ProxyProcess]:
    """Finds a Python that has pyverbs, and returns its path and a proxy running under it.

    `chosen` is HETCCL_IB_PYTHON. If it is set, no other Python is tried.
    """
    on_path = [Path(folder, "python3") for folder in [*os.get_exec_path(), "/usr/bin"]]
    others = {path.parent.resolve(): str(path) for path in on_path if path.is_file()}
    others.pop(Path(sys.executable).parent.resolve(), None)
    # The system's Python comes first, since distributions install pyverbs there.
    ordered = sorted(others.values(), key=lambda path: not path.startswith("/usr/bin"))
    problems = []
    for python in [chosen] if chosen else [sys.executable, *ordered]:
        try:
            return python, ProxyProcess(python)
        except VerbsError as error:
            problems.append(f"{python}: {error}")
    raise VerbsError(
        f"no Python has pyverbs ({'; '.join(problems)}); install your distribution's "
        "python3-pyverbs or, if its Python is older than 3.10, build rdma-core's for a newer one. "
        "HETCCL_IB_PYTHON names the Python to use"
    )
