"""Presents every kind of environment through one batched interface."""
