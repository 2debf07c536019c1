"""What hetccl needs from a vendor: the backend's contract, and streams, events and memory."""
