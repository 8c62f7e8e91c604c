"""Marks for the cases of a parametrised test."""

import pytest


def slow(*values, **options):
    """Returns a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
