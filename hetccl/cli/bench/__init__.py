"""`hetccl bench`: times and checks collectives as nccl-tests does, alone or beside Gloo or MPI."""
