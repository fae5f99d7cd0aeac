"""The definitions that every other package shares: specs, flags, errors and `Algorithm`."""
