"""The `hetccl` command."""
