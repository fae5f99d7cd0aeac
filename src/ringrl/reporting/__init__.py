"""A run's output for users: the terminal, reports, videos and trackers."""
