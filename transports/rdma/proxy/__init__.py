"""The RDMA proxy, which makes all of a rank's verbs calls.

It is a separate process because pyverbs never releases the GIL. It imports pyverbs and the C core,
but never torch. It may run under another Python and under another package name (see start.py), so
its modules import each other relatively.
"""
