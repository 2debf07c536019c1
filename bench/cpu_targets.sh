#!/usr/bin/env bash
# The CPU figures of docs/performance.md. Takes about a minute.
set -u
for transport in shm tcp; do
    HETCCL_TRANSPORT=$transport python -m hetccl bench all_reduce -b 8 -e 16M -f 128 \
        --devices cpu,cpu --against gloo
done
