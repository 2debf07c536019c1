"""Names and limits that several packages share. This module imports nothing."""

NAME = "hetccl"
VERSION = "0.1.0"
# A private environment variable. `hetccl run` sets it, and every process of the program then sends
# its default, nccl and hccl groups to hetccl.
REDIRECTING = "_HETCCL_RUN"

# The defaults of HETCCL_DEVICE_MEMORY and HETCCL_HOST_MEMORY.
DEVICE_MEMORY, HOST_MEMORY = 512 << 20, 256 << 20
# A blocking wait returns to Python this often, so that Ctrl-C is seen.
SLICE_SECONDS = 0.05
