"""Actors on other machines: the run's gateway, and the connections to it."""
