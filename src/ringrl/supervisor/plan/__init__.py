"""Planning a run: turning its flags into a description that is known to fit in memory."""
