"""Data sets: the ring's rows as `.npz` or Minari, and those as rows again."""
