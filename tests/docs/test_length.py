"""A guide tells how to do one job, and so stays short."""

import pytest

from tests.docs.pages import name_of
from tests.support.environment import REPOSITORY

MOST_WORDS = 900
# Any other page is a guide, so a new one is held to the limit too.
NOT_GUIDES = {"annotations", "api", "architecture", "commands", "refusals", "tutorial"}
GUIDES = sorted(page for page in REPOSITORY.glob("docs/*.md") if page.stem not in NOT_GUIDES)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_is_short(page):
    """Words are counted as `wc -w` does, with those of examples and tables."""
    assert len(page.read_text().split()) < MOST_WORDS
