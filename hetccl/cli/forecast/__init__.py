"""`hetccl plan` and `hetccl simulate`: what a described cluster would do, and how fast."""
