"""Random calls under random faults, with every value checked. Run it with scripts/soak."""
