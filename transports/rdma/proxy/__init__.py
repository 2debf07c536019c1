"""The RDMA proxy. It imports pyverbs and the core, and never torch.

It may run under another Python, as a package of another name, so it imports siblings relatively.
"""
