"""The weight-transfer engine of a vLLM worker, which receives what `trainer.py` sends."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from ..c10d.creation import ProcessGroupHetccl
from . import buckets, weight_version


@dataclass
class Invitation(base.WeightTransferInitInfo):  # type: ignore[misc]
    """Where the trainer's store is, and how many processes will meet there."""

    host: str
    port: int
    world_size: int
    seconds: float


@dataclass
class Update(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """The weights that the trainer is about to broadcast."""

    weights: list[Any]
    bucket_bytes: int
    version: str


class WeightReceiver(base.WeightTransferEngine):  # type: ignore[misc]
    """Joins a bridge to the trainer, and loads the weights that are broadcast there."""

    init_info_cls, update_info_cls = Invitation, Update
    _bridge: ProcessGroupHetccl | None = None
    _version = ""

    def init_transfer_engine(self, invitation: Invitation) -> None:
        self.shutdown()
        timeout = timedelta(seconds=invitation.seconds)
        store = dist.TCPStore(invitation.host, invitation.port, timeout=timeout)
        # Workers take ranks as they arrive, so that several servers can share one bridge.
        rank = store.add("workers", 1)
        if rank >= invitation.world_size:
            raise ValueError(
                f"world_size={invitation.world_size} is too small; count the trainer's rank 0 and "
                "every worker of every server"
            )
        self._bridge = ProcessGroupHetccl(store, rank, invitation.world_size, timeout)

    def start_weight_update(self) -> None:
        # If the update fails, the weights are neither the old ones nor the new.
        self._version = weight_version.change()
        start_reload(self.model)

    def receive_weights(self, update: Update) -> None:
        if self._bridge is None:
            raise RuntimeError("no trainer is connected; call trainer_init in the trainer")
        try:
            weights = [buckets.Weight(*weight) for weight in update.weights]
            for bucket in buckets.receive(self._bridge, self.device, weights, update.bucket_bytes):
                self.model.load_weights(bucket)
            buckets.confirm(self._bridge)
        except BaseException:
            self._bridge.abort()
            self._bridge = None
            raise
        self._version = update.version

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        weight_version.change(self._version)
        torch.accelerator.empty_cache()

    def shutdown(self) -> None:
        if self._bridge is not None:
            self._bridge.shutdown()
            self._bridge = None
