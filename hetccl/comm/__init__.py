"""A group of ranks (the communicator), and the job whose processes have met."""
