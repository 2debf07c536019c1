"""`hetccl plan` and `hetccl simulate`: predictions for the cluster in a topology file."""
