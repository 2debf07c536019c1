#!/usr/bin/env bash
# The GPU figures of docs/performance.md. Needs one NVIDIA GPU; takes about three minutes.
set -u
cd "$(dirname "$0")/.."
reduce() { timeout 120 python -m hetccl bench all_reduce -b 4K -e 256M -f 16 --against gloo "$@"; }

HETCCL_TRANSPORT=ipc reduce --devices cuda,cuda
HETCCL_TRANSPORT=shm reduce --devices cuda,cpu
HETCCL_TRANSPORT=tcp reduce --devices cuda,cuda
timeout 240 python examples/train_llama.py --model llama-3.2-1b --layout 1+1 \
    --batch 4 --length 2048 --steps 12
for transport in ipc tcp; do
    echo "# memory over $transport"
    HETCCL_TRANSPORT=$transport timeout 120 python -m torch.distributed.run \
        --standalone --local-addr 127.0.0.1 --nproc-per-node 2 bench/memory.py
done
