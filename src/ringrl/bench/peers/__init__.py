"""Other libraries, each in its fastest set-up."""
