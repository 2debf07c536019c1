"""The `rdma` transport, which copies a slot into the peer's slot with an RDMA WRITE.

The modules here run in the rank: they choose NICs and set links up. The proxy, in `proxy/`, makes
all verbs calls and moves the data. A rail is one pair of ports, ours and the peer's, that a link
uses. A route is how a NIC reaches the slots: by dma-buf, by peer memory, or in host memory.
"""
