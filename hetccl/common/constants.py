"""The names and limits that several packages share. It imports nothing."""

NAME = "hetccl"
VERSION = "0.1.0"
# Private. `hetccl run` sets this variable, so that every process of the program redirects.
REDIRECTING = "_HETCCL_RUN"

# The defaults of HETCCL_DEVICE_MEMORY and HETCCL_HOST_MEMORY.
DEVICE_MEMORY, HOST_MEMORY = 512 << 20, 256 << 20
# A blocking wait returns to Python this often, so that Ctrl-C is seen.
SLICE_SECONDS = 0.05
