"""Reads topology files, in which a user describes a cluster. docs/topology.md has the format."""
