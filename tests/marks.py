"""Marks for single cases of a parametrized test."""

import pytest


def soak(*values):
    """A case that repeats what another case of the same test checks, for `make soak` alone."""
    return pytest.param(*values, marks=pytest.mark.soak)
