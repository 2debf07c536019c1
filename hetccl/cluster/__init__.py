"""Topology files: what an operator says of a cluster. docs/topology.md has the format."""
