"""Small parts that every other package may use, such as constants, settings and the log."""
