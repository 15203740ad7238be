"""The manual's pages, and the examples in them."""

import re
import textwrap
from typing import NamedTuple

from tests.support.environment import REPOSITORY

PAGES = sorted(
    path
    for pattern in ("*.md", "docs/**/*.md", "example/README.md", "*/*/README.md")
    for path in REPOSITORY.glob(pattern)
    if not path.relative_to(REPOSITORY).parts[0].startswith(".")
)

_FENCE = re.compile(r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    text: str

    def __str__(self):
        return self.place


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def blocks(*languages):
    found = []
    for page in PAGES:
        text = page.read_text()
        for fence in _FENCE.finditer(text):
            if fence["language"] in languages:
                line = text.count("\n", 0, fence.start()) + 1
                found.append(Block(f"{name_of(page)}:{line}", textwrap.dedent(fence["text"])))
    assert found, languages
    return found


def prose(page):
    return _FENCE.sub("", page.read_text())


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]
