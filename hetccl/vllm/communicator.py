"""vLLM's device communicator for a group whose ranks are in several domains."""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators import all2all, flashinfer_all_reduce
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.platforms import current_platform
from vllm.utils import import_utils

from .. import stats
from ..common.log import log, warn_once
from ..moe import deep_ep

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_DEEP_EP = {
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
}


def choose(*, device_group: dist.ProcessGroup, unique_name: str, **arguments: Any) -> Any:
    """Makes a group's communicator. Inside one domain it is vLLM's own, with all its fast paths."""
    domains = {name: domain["ranks"] for name, domain in stats(device_group)["domains"].items()}
    log.info("hetccl: vLLM's group %s has the domains %s", unique_name, domains)
    is_mixed, vendors = len(domains) > 1, current_platform.vendors_communicator
    if _uses_deep_ep(arguments["use_all2all"]) and (is_mixed or not import_utils.has_deep_ep()):
        _stand_in_for_deep_ep()
    make = MixedCommunicator if is_mixed else import_utils.resolve_obj_by_qualname(vendors)
    return make(device_group=device_group, unique_name=unique_name, **arguments)


class MixedCommunicator(CudaCommunicator):  # type: ignore[misc]
    """Makes every call on the group's hetccl ProcessGroup, whatever the device.

    vLLM captures graphs only with a `CudaCommunicator`. But that class's constructor joins NCCL and
    maps the peers' memory, so it is skipped, and each method that would use those is replaced.
    """

    # vLLM looks for its fast paths under these names, and does without those that are None.
    pynccl_comm = ca_comm = qr_comm = symm_mem_comm = None
    fi_ar_comm = fi_pcie_ipc_ar_comm = aiter_ar_comm = None
    # Without this, CPU workers would send a pipeline's activations over Gloo.
    supports_tensor_dict = True

    all_gather = DeviceCommunicatorBase.all_gather
    reduce_scatter = DeviceCommunicatorBase.reduce_scatter
    reduce_scatterv_into_output = DeviceCommunicatorBase.reduce_scatterv_into_output
    broadcast = DeviceCommunicatorBase.broadcast

    def __init__(self, **arguments: Any) -> None:
        DeviceCommunicatorBase.__init__(self, **arguments)
        kind = self.unique_name.partition(":")[0]
        if kind != "pp" and envs.VLLM_BATCH_INVARIANT:
            raise ValueError(
                f"vLLM's group {kind} spans domains, where the order of a sum depends on the "
                "batch; unset VLLM_BATCH_INVARIANT, or let only the pipeline span domains"
            )
        if kind == "tp":
            _turn_off_fused_all_reduce()
        if kind == "pp":
            _turn_off_copy_engines()
        if self.use_all2all:
            self.all2all_manager = _all2all_manager(self.all2all_backend)(self.cpu_group)
        # A graph cannot capture a group's first collective. This also takes the group's buffers
        # before vLLM measures the free memory.
        self.all_reduce(torch.zeros(1, device=self.device))

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        # vLLM's custom op promises the compiler that the input is left unchanged.
        output = input_.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(output, group=self.device_group)
        return output

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gather(tensor, dim, sizes) for tensor in input_]
        return self._gather(input_, dim, sizes)

    def _gather(self, tensor: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        own = tensor.movedim(dim, 0).contiguous()
        sizes = sizes or [len(own)] * self.world_size
        output = own.new_empty(sum(sizes), *own.shape[1:])
        dist.all_gather(list(output.split(sizes)), own, group=self.device_group)
        return output.movedim(0, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        whole = input_.movedim(dim, 0).contiguous()
        blocks = whole.split(sizes or [len(whole) // self.world_size] * self.world_size)
        output = torch.empty_like(blocks[self.rank_in_group])
        dist.reduce_scatter(output, list(blocks), group=self.device_group)
        return output.movedim(0, dim).contiguous()

    def send_tensor_dict(self, tensors: dict[str, torch.Tensor], dst: int) -> None:
        """Sends a stage's activations. vLLM calls this only on the CPU."""
        listed = [(name, str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()]
        header = torch.frombuffer(bytearray(json.dumps(listed), "utf-8"), dtype=torch.uint8)
        for tensor in (torch.tensor([len(header)]), header, *tensors.values()):
            self.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, torch.Tensor]:
        length = self.recv([1], torch.int64, src)
        header = self.recv([int(length)], torch.uint8, src)
        return {
            name: self.recv(shape, getattr(torch, dtype.removeprefix("torch.")), src)
            for name, dtype, shape in json.loads(header.numpy().tobytes())
        }


def _turn_off_fused_all_reduce() -> None:
    """FlashInfer's and AITER's fused kernels read the peers' memory, past the communicator."""
    passes = get_current_vllm_config().compilation_config.pass_config
    if passes.fuse_allreduce_rms:
        warn_once("vLLM's tensor-parallel group spans domains, so fuse_allreduce_rms is off")
        passes.fuse_allreduce_rms = False
    # Some models ask for FlashInfer's workspace themselves, and do without it once it has failed.
    flashinfer_all_reduce._fi_ar_workspace_failed = True
    flashinfer_all_reduce._fi_ar_quant_workspace_failed = True


def _turn_off_copy_engines() -> None:
    """By default NVIDIA's stages try to map each other's memory, in calls that AMD's never make."""
    if os.environ.get("VLLM_PP_TRANSPORT") == "copy_engine":
        raise ValueError("VLLM_PP_TRANSPORT=copy_engine cannot cross domains; unset it")
    # To vLLM, "nccl" means the group's own sends and receives.
    os.environ["VLLM_PP_TRANSPORT"] = "nccl"


def _uses_deep_ep(use_all2all: bool) -> bool:
    return use_all2all and get_current_vllm_config().parallel_config.all2all_backend in _DEEP_EP


def _stand_in_for_deep_ep() -> None:
    """Gives vLLM hetccl's `deep_ep`, whether it has so far found the real one or none.

    Only a group's domains show whether the real one can be kept. By the time that they are known,
    vLLM has looked for it, and has imported or left out the modules that use it.
    """
    log.info("hetccl: vLLM's DeepEP backend uses hetccl's Buffer")
    deep_ep.stand_in()
    import_utils._has_module.cache_clear()
    user = import_module(f"{_FUSED_MOE}.all2all_utils")
    for name, exports in {
        "deepep_ht": ["DeepEPHTPrepareAndFinalize"],
        "deepep_ll": ["DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"],
    }.items():
        module = vars(import_module(f"{_FUSED_MOE}.prepare_finalize.{name}"))
        module["deep_ep"] = sys.modules["deep_ep"]
        vars(user).update({each: module[each] for each in exports})


def _all2all_manager(backend: str) -> Any:
    if backend in ("naive", "allgather_reducescatter"):
        return all2all.AgRsAll2AllManager
    if backend in _DEEP_EP:
        return _DEEP_EP[backend]
    raise ValueError(
        f"--all2all-backend {backend} cannot cross domains; choose allgather_reducescatter, "
        f"{' or '.join(_DEEP_EP)}"
    )
