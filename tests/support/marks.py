"""Marks for single cases of a parametrised test."""

import pytest


def extended(*values):
    """A case that only `make test-extended` runs."""
    return pytest.param(*values, marks=pytest.mark.extended)
