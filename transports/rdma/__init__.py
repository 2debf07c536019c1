"""RDMA WRITE from slot to slot. These modules run in the rank; `proxy/` moves the bytes."""
