"""The name under which `hetccl bench` imports BlockFolder."""

from .block_folder import BlockFolder as Shelf

__all__ = ["Shelf"]
