"""Finding users' code, and bringing it and its state to a run's processes."""
