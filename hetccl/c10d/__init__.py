"""What torch.distributed calls: the ProcessGroup, its Work, and the backend's registration."""
