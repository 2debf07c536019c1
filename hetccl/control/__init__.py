"""The control plane: how ranks meet, prove who they are, and hear of each other's failures."""
