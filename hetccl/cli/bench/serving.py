"""The two engines of `hetccl bench kv`: rank 0 prefills, and all the others decode."""

from __future__ import annotations

import itertools
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import kv
from ...kv.scheduler import Engine, place_decode
from .agents import Agent, kv_of


class Mode(NamedTuple):
    """Which optimisations a run uses."""

    streams: bool = True  # load and save KV layer by layer, overlapped with compute
    has_two_paths: bool = False  # let decode ranks read from storage too
    schedules: bool = False  # choose the decode rank and the path by load, and not in rotation


class _Turn(NamedTuple):
    """A request whose KV is being loaded. `due` is the time at which it arrived."""

    request: kv.Request
    number: int
    prompt: Tensor
    appended: int
    answer: list[int]
    due: float


class Prefill:
    """The prefill engine for one run. It computes requests in order, while later ones load."""

    def __init__(self, connector: kv.Connector, mode: Mode, seconds_a_token: float) -> None:
        self._connector, self._mode, self._seconds_a_token = connector, mode, seconds_a_token
        self._decoders = range(1, dist.get_world_size())
        self._numbers, self._started = itertools.count(), queue.Queue[_Turn]()
        # By request number: the agent, its decode rank, and the length of its prompt.
        self._unfinished: dict[int, tuple[Agent, int, int]] = {}
        self.first_token_seconds: list[float] = []
        self.cached = self.prompted = self.wrong = 0

    def offline(self, agents: Sequence[Agent], turns: int) -> float:
        """Each agent begins a turn as soon as its previous turn ends. Returns the total seconds."""
        left, start = dict.fromkeys(agents, turns - 1), time.monotonic()

        def begin_turns() -> None:
            for agent in agents:
                self._begin(agent, time.monotonic())
            for agent in self._endings(len(agents) * turns):
                if left[agent]:
                    left[agent] -= 1
                    self._begin(agent, time.monotonic())

        self._run(len(agents) * turns, begin_turns)
        return time.monotonic() - start

    def online(self, agents: Sequence[Agent], gaps: Sequence[float]) -> None:
        """Begins a turn after each gap, however far behind the engines are."""

        def begin_turns() -> None:
            dues = itertools.accumulate(gaps[1:], initial=time.monotonic())
            for agent, due in zip(itertools.cycle(agents), dues):
                time.sleep(max(0.0, due - time.monotonic()))
                self._begin(agent, due)

        self._run(len(gaps), begin_turns, lambda: list(self._endings(len(gaps))))

    def _run(self, turns: int, *beside: Callable[[], object]) -> None:
        """Computes `turns` requests on this thread, while each of `beside` runs on another."""
        with ThreadPoolExecutor() as threads:
            futures = [threads.submit(work) for work in beside]
            goal = len(self.first_token_seconds) + turns
            while len(self.first_token_seconds) < goal:
                try:
                    self._compute(self._started.get(timeout=1))
                except queue.Empty:
                    for future in filter(lambda future: future.done(), futures):
                        future.result()
            for future in futures:
                future.result()

    def _endings(self, count: int) -> Iterator[Agent]:
        """Yields the agent of each of the next `count` turns that a decode rank finishes."""
        for _ in range(count):
            dist.recv(number := torch.empty((), dtype=torch.int64))
            yield self._unfinished.pop(int(number))[0]

    def _begin(self, agent: Agent, due: float) -> None:
        number, (prompt, appended, answer) = next(self._numbers), agent.next_turn()
        decode, path = self._decoders[number % len(self._decoders)], "prefill"
        if self._mode.schedules:
            known = list(self._unfinished.values())
            held = ([size for _, at, size in known if at == rank] for rank in self._decoders)
            (chosen,) = place_decode([len(prompt)], [Engine(sum(own), len(own)) for own in held])
            decode, path = self._decoders[chosen], "auto"
        elif self._mode.has_two_paths and (reader := number % dist.get_world_size()):
            decode, path = reader, "decode"
        self._unfinished[number] = agent, decode, len(prompt)
        request = self._connector.start_load(prompt, decode=decode, path=path)
        self._started.put(_Turn(request, number, prompt, appended, answer, due))

    def _compute(self, turn: _Turn) -> None:
        request, layout, cached = turn.request, self._connector.store.layout, turn.request.cached
        wanted = kv_of(turn.prompt, layout).to(self._connector.device)
        loaded = map(request.wait_for_layer, range(layout.layers))
        for layer, got in enumerate(loaded if self._mode.streams else list(loaded)):
            self.wrong += not got.equal(wanted[layer, :cached])
            time.sleep(turn.appended * self._seconds_a_token / layout.layers)
            if self._mode.streams:
                request.save_layer(layer, wanted[layer, cached:])
        for layer in () if self._mode.streams else range(layout.layers):
            request.save_layer(layer, wanted[layer, cached:])
        request.wait_for_saves([turn.number, turn.answer])
        self.first_token_seconds.append(time.monotonic() - turn.due)
        self.cached, self.prompted = self.cached + cached, self.prompted + len(turn.prompt)


def decode(connector: kv.Connector) -> int:
    """Runs a decode engine until the prefill rank closes. Returns how many layers were wrong."""
    wrong = 0
    while True:
        try:
            handover = connector.accept()
        except EOFError:
            return wrong
        assert handover
        number, answer = handover.note
        tokens = torch.tensor(handover.tokens + answer)
        layers = list(kv_of(tokens, connector.store.layout))
        for got, wanted in zip(handover.layers, layers, strict=True):
            wrong += not got.cpu().equal(wanted[: len(handover.tokens)])
        connector.store.save(tokens, layers)
        dist.send(torch.tensor(number), handover.source)
