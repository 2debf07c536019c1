"""The KV connector class that vLLM makes, once in its scheduler and once in each worker."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from ..common.log import warn_once
from .messages import Introduction, Report, Step
from .options import Options
from .scheduler_side import SchedulerSide
from .worker_side import WorkerSide


class HetcclConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Passes vLLM's hooks on to the half of the connector that this process has.

    Every read is asynchronous and ends before its request runs. So the hooks for layers do nothing,
    and whole steps can be captured in graphs.
    """

    scheduler: SchedulerSide
    worker: WorkerSide

    # A producer too reads KV into its blocks, from the store.
    has_unordered_loads = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.of(self._kv_transfer_config.kv_connector_extra_config)
        self._options.check_store(vllm_config)
        fails = self._kv_transfer_config.kv_load_failure_policy != "recompute"
        if fails and role == KVConnectorRole.SCHEDULER:
            warn_once(
                'a failed read of KV fails its request; set kv_load_failure_policy="recompute"'
            )

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Peers on the same host map the cache, which vLLM's extensible cache would not allow."""
        return KVCacheAccess.LEGACY_IPC

    # The scheduler's hooks.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Introduction]) -> None:
        workers = [metadata[place] for place in sorted(metadata)]
        manager = self._kv_cache_manager
        self.scheduler = SchedulerSide(self._vllm_config, self._options, manager, workers)

    def on_new_request(self, request: Any) -> None:
        self.scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, local: int) -> tuple[int | None, bool]:
        tokens = self.scheduler.look_up(request, local)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.allocated(request, blocks.blocks[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self.scheduler.take_step(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        self.scheduler.take_report(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self.scheduler.finish(request)

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return self.scheduler.has_work

    def reset_cache(self) -> bool:
        """vLLM calls this at a pause. The store is kept, since its keys have a version."""
        self.scheduler.expect_new_weights()
        return True

    # A worker's hooks.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.worker = WorkerSide(self._vllm_config, self._kv_cache_config, self._options, kv_caches)

    def get_handshake_metadata(self) -> Introduction:
        return self.worker.introduction

    def start_load_kv(self, forward_context: Any, **arguments: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *layer: Any, **arguments: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        self.worker.start(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self.worker.take_finished_reads()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        return self.worker.take_report()

    def shutdown(self) -> None:
        if hasattr(self, "worker"):
            self.worker.endpoint.close()
