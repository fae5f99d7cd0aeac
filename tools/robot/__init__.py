"""Measures what docs/robots.md reports, on simulated robots."""
