"""A vendor's device and library: the contract that a backend meets, and its streams and memory."""
