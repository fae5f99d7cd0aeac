"""Makes an update fast without changing what it computes: tracing, compiling and checking."""
