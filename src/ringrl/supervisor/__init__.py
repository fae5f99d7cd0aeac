"""Planning a run, then starting, watching and restarting its processes."""
