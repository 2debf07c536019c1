"""The built-in transports: `ipc`, `shm`, `rdma` and `tcp`. See hetccl.link.contract."""
