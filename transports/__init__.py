"""The built-in transports: `ipc`, `shm`, `rdma` and `tcp`. hetccl.link.contract is their interface.
"""
