"""One module for each vendor; see hetccl.contracts.Backend."""
