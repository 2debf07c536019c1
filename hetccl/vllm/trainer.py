"""The weight-transfer engine of a trainer, which broadcasts its weights to running vLLM servers."""

from __future__ import annotations

import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from .. import stats
from ..c10d.creation import ProcessGroupHetccl
from ..common.constants import NAME, SLICE_SECONDS
from . import buckets

__all__ = ["TrainerInitInfo", "WeightSender"]

# How long a failed update waits for the servers to give their reasons.
_REPLY_SECONDS = 30


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """The arguments of `WeightSender.trainer_init`. The keyword `rank` is the trainer's own rank.

    Rank 0 listens on `master_address`, and by default on any free port. `world_size` counts that
    rank and every worker of every server.
    """

    backend: ClassVar[str] = NAME

    master_address: str
    world_size: int
    master_port: int = 0
    bucket_bytes: int = 256 << 20
    timeout: timedelta = timedelta(minutes=5)


class WeightSender(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Sends a source's weights from the trainer's rank 0. Every rank makes every call."""

    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._clients = list(client) if isinstance(client, Sequence) else [client]
        self._bucket_bytes = info.bucket_bytes
        self._bridge: ProcessGroupHetccl | None = None

    @classmethod
    def trainer_init(
        cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None
    ) -> WeightSender:
        """Connects to the servers. `client` is one of vLLM's clients, or a list of them."""
        if source is None or not source.implements_iter_full():
            raise ValueError(f"source={source!r} has no iter_full; pass ModuleSource(model)")
        for weight in source.metadata:
            if weight.owners is not None and 0 not in weight.owners:
                raise ValueError(
                    f"{weight.name} belongs to the ranks {weight.owners}, but only rank 0 sends; "
                    "pass a source that gathers every weight there"
                )
        sender = cls(init_info, client, source)
        if sender.is_sender:
            sender._connect(init_info)
        return sender

    def _connect(self, info: TrainerInitInfo) -> None:
        host, size, seconds = info.master_address, info.world_size, info.timeout.total_seconds()
        # By itself a TCPStore would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, info.master_port), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, is_master=True, timeout=info.timeout, master_listen_fd=listener.detach()
        )
        invitation = {"host": host, "port": port, "world_size": size, "seconds": seconds}
        replies = self._ask_all(lambda client: client.init_weight_transfer_engine(invitation))
        # Joining cannot be interrupted, so first see that no server has refused.
        deadline = monotonic() + seconds
        while (workers := store.add("workers", 0)) < size - 1:
            _check(replies, SLICE_SECONDS)
            if monotonic() > deadline:
                raise TimeoutError(
                    f"{workers} workers have come, but world_size={size} counts {size - 1}"
                )
        self._bridge = ProcessGroupHetccl(store, 0, size, info.timeout)
        _check(replies)
        if store.add("unfinished", 0):
            # vLLM starts no update while an earlier one is open, and has no call to cancel one.
            # But it closes an update that fails, as an empty one does.
            wait(self._ask_all(lambda client: client.update_weights({})))

    def send_weights(self) -> None:
        """Replaces the servers' weights. After an error, call `trainer_init` again."""
        tensors = self.source.iter_full()
        try:
            if self.is_sender:
                self._send(tensors)
        finally:
            # Each weight may be gathered by a collective, in which the other ranks are waiting.
            for _ in tensors:
                pass

    def _send(self, tensors: Any) -> None:
        if (bridge := self._bridge) is None:
            raise RuntimeError("no server is connected; call trainer_init again")
        weights = [buckets.Weight.of(w.name, w.dtype, w.shape) for w in self.source.metadata]
        version = secrets.token_hex(16)
        update = {"weights": weights, "bucket_bytes": self._bucket_bytes, "version": version}

        def receive(client: Any) -> None:
            try:
                client.update_weights(update)
            except BaseException:
                # The server may have refused before its workers made any call on the bridge.
                bridge.abort()
                raise

        replies = self._ask_all(lambda client: client.start_weight_update())
        try:
            _check(replies)
            replies = self._ask_all(receive)
            device = torch.device(stats(bridge)["device"])
            buckets.send(bridge, device, weights, self._bucket_bytes, tensors)
            buckets.confirm(bridge)
            _check(replies)
            replies = self._ask_all(lambda client: client.finish_weight_update(version))
            _check(replies)
        except BaseException as error:
            self._bridge = None
            bridge.abort()
            # The servers end their updates before they reply, and can then take another.
            wait(replies, _REPLY_SECONDS)
            causes = [reply.exception() for reply in replies if reply.done()]
            raise error from next((cause for cause in causes if cause not in (None, error)), None)

    def shutdown(self) -> None:
        if self._bridge is not None:
            self._bridge.shutdown()
            self._bridge = None

    def _ask_all(self, ask: Callable[[Any], None]) -> list[Future[None]]:
        """Calls every client at once, on threads that a frozen server cannot make outlive us."""

        def call(client: Any, reply: Future[None]) -> None:
            try:
                ask(client)
                reply.set_result(None)
            except BaseException as error:
                reply.set_exception(error)

        replies = [Future[None]() for _ in self._clients]
        for arguments in zip(self._clients, replies, strict=True):
            threading.Thread(target=call, args=arguments, name="hetccl-ask", daemon=True).start()
        return replies


def _check(replies: list[Future[None]], seconds: float | None = None) -> None:
    """Waits for the replies, and raises as soon as one is an error."""
    for reply in wait(replies, seconds, FIRST_EXCEPTION).done:
        reply.result()


WeightTransferTrainerFactory.register_engine(NAME, WeightSender)
