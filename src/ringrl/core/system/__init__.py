"""Files, processes, signals and memory on Linux, and the process's global random state."""
