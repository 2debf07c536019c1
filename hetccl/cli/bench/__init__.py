"""`hetccl bench`: times collectives beside another backend, as nccl-tests does."""
