"""The built-in backends: NVIDIA, AMD, Ascend and CPU. hetccl.device.contract is their interface."""
