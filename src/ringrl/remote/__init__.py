"""Actors on other machines: the gateway, and the connection to it."""
