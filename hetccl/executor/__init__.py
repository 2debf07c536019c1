"""Runs plans: in the C core for a CPU rank, and on a stream for a device rank."""
