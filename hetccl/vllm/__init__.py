"""hetccl's plug-in for vLLM, which docs/vllm.md describes.

vLLM calls `plugin.register` in each of its processes. Importing this package imports nothing of
vLLM's, since the router runs without it.
"""
