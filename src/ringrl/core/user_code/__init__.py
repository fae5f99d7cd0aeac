"""Loads users' code, and reproduces its state in a run's processes."""
