#!/usr/bin/env bash
# Runs push_weights.py on this host as two jobs, each under its own torchrun: a trainer of 2+2 ranks
# in two domains, and an engine of two ranks. Arguments go to both jobs.
set -euo pipefail
program=$(dirname "$0")/push_weights.py
torchrun=(python -m torch.distributed.run --standalone --local-addr=127.0.0.1)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} GLOO_SOCKET_IFNAME=lo

# End both jobs on exit. If one failed to start, the other would wait for it until the timeout.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

"${torchrun[@]}" --nproc-per-node=4 --no-python \
    sh -c 'HETCCL_DOMAIN="trainer$((RANK / 2))" exec python "$@"' sh "$program" trainer "$@" &
HETCCL_DOMAIN=engine "${torchrun[@]}" --nproc-per-node=2 -- "$program" engine "$@" &
wait -n
wait -n
