"""MuZero (Schrittwieser et al. 2020), with the consistency loss of Ye et al. 2021."""
