import pytest


def further(*values):
    """Parameters on which a test only repeats its scenario, and so is left to `make chaos`."""
    return pytest.param(*values, marks=pytest.mark.long)
