"""Data sets: exports the ring's rows as `.npz` or Minari, and reads data sets back into rows."""
