"""What a user sees of a run: the terminal, reports, videos and trackers."""
