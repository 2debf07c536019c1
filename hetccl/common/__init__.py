"""What every package may use: constants, settings, the log, and the form of a failure."""
