"""Each relative link in the manual leads to a file, and to a heading in it."""

import re

import pytest

from tests.docs.pages import PAGES, name_of, prose


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    links = re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', re.sub(r"`[^`]+`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []
