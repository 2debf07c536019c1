"""One module for each kind of link; see hetccl.contracts.Transport."""
