#!/bin/sh
# Runs `hetccl run "$@"` as two ranks on this host, each a domain of its own.
exec python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 \
    --no-python sh -c 'HETCCL_DOMAIN="domain$RANK" exec python -u -m hetccl run "$@"' sh "$@"
