"""The learning targets of `make marks`."""
