"""What the fork server imports for all servers, and the worker class that the tests call."""

import gc
import os
import traceback
from importlib import import_module

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1.worker.cpu_worker import CPUWorker

import hetccl


class Worker(CPUWorker):
    def init_device(self):
        Worker.current = self
        # On a cluster the workers' vendors, or each host's HETCCL_DOMAIN, would do this.
        if domains := os.environ.get("WORKER_DOMAINS"):
            os.environ["HETCCL_DOMAIN"] = domains[self.rank]
        super().init_device()

    def group_stats(self):
        return {
            name: {
                "communicator": type(group.device_communicator).__name__,
                "crossed": hetccl.stats(group.device_group)["cross_domain_bytes_sent"],
            }
            for name, group in (("tp", get_tp_group()), ("pp", get_pp_group()))
        }

    def kv_stats(self):
        side = get_kv_transfer_group().worker
        return side.endpoint.stats() | (side.store.stats() if side.store else {})

    def transfers_remembered(self):
        side = get_kv_transfer_group().worker
        return [*side._transfers, *side._owners, *side._read, *side._bad_blocks]

    def cancel_transfers(self):
        side = get_kv_transfer_group().worker
        side.endpoint.cancel(*side._transfers.values())

    def run_function(self, name):
        """Calls `module:function` in this worker. Returns its traceback if it raises."""
        module, function = name.split(":")
        try:
            return getattr(import_module(module), function)()
        except BaseException:
            return traceback.format_exc()


for _name in (
    "vllm.entrypoints.cli.benchmark.main", "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.run_batch", "vllm.entrypoints.cli.openai", "vllm.v1.engine.async_llm",
    "vllm.v1.executor.multiproc_executor", "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.attention.backends.cpu_attn", "hetccl.c10d.creation",
):  # fmt: skip
    import_module(_name)
# Given only the class's name, vLLM would start another Python to inspect it.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
# An idle worker would spin for a second after each step, and take a core from the other servers.
SpinCondition.__init__.__defaults__ = (0,)
gc.freeze()
