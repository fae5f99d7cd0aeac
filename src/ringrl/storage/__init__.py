"""Readers and writers of every stored format."""
