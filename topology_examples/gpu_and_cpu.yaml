# One host under torchrun --nproc-per-node 4. The file chooses the kind of device for each rank.
version: 1
domains:
  gpu:
    vendor: nvidia
    ranks: 0-1
    link: {bandwidth: 25GB/s, latency: 10us}
  cpu:
    vendor: cpu
    ranks: 2-3
    link: {bandwidth: 25GB/s, latency: 10us}
