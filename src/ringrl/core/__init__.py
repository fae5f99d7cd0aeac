"""Specs, flags, errors and the algorithm interface: what every part agrees on."""
