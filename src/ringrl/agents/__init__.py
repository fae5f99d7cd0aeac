"""The algorithms, in plain PyTorch."""
