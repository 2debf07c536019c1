#!/usr/bin/env bash
# The GPU figures of docs/performance.md. Needs one NVIDIA GPU; takes about ten minutes.
# The sweeps' figures and plots go to the folder given, or else to the current one.
set -u
here=$(dirname "$0") out=${1:-.}
sweep() {
    HETCCL_TRANSPORT=$1 timeout 120 python -m hetccl bench all_reduce -b 4K -e 1G -f 4 \
        --devices "$2" --against gloo --json "$out/gpu-$1.json" --plot "$out/gpu-$1.png"
}
ranks() {
    timeout 120 python -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
        --nproc-per-node "$1" "$here/$2" "${@:3}"
}

sweep ipc cuda,cuda
sweep shm cuda,cpu
sweep tcp cuda,cuda
python "$here/link_limits.py" 256
ranks 2 gpu_overheads.py
ranks 4 gpu_overheads.py
ranks 8 gpu_overheads.py
for file in nvidia_amd nvidia_amd_ascend rail_1024; do
    timeout 240 python "$here/one_rank.py" "$here/../topology_examples/$file.yaml"
done
for devices in cuda:0 cuda:0,cpu; do
    ranks 2 late_groups.py --device $devices --groups 10 --mib 256
done
HETCCL_TRANSPORT=ipc ranks 2 transfers.py --device cuda:0 --mib 256 --short 16384
HETCCL_TRANSPORT=ipc HETCCL_DEVICE_MEMORY=2G ranks 2 transfers.py --device cuda:0 --mib 256
HETCCL_TRANSPORT=shm ranks 2 transfers.py --device cuda:0,cpu --mib 256 --short 16384
HETCCL_TRANSPORT=tcp ranks 2 transfers.py --device cuda:0 --mib 256 --short 16384
ranks 2 graphs.py --device cuda:0,cpu
ranks 2 graphs.py --device cuda:0
ranks 2 graphs.py --alone
ranks 8 graphs.py --alone --moe
ranks 16 graphs.py --alone --moe
ranks 2 llama_step.py
ranks 2 kv_transfer.py --device cuda:0 --tokens 2048 8192 --turns 31
ranks 2 kv_transfer.py --device cuda:0 --tokens 2048 8192 --slots
HETCCL_TRANSPORT=tcp ranks 2 kv_transfer.py --device cuda:0 --tokens 2048 8192 --turns 5
for mode in high_throughput low_latency; do
    timeout 120 python -m hetccl bench moe --devices cuda,cuda --mode $mode --fp8
done
timeout 120 python "$here/moe_overlap.py"
for transport in ipc tcp; do
    echo "# memory over $transport"
    HETCCL_TRANSPORT=$transport ranks 2 memory.py
done
