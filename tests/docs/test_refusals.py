"""Each message that the page of refusals quotes is one that the source can give."""

import ast
import re

import pytest

from tests.support.environment import REPOSITORY

PAGE = (REPOSITORY / "docs/refusals.md").read_text()
ROWS = re.findall(r"^\|(?! Code |-)(.*?)\|(.*?)\|", PAGE, re.MULTILINE)
QUOTED = [message.strip() for _, message in ROWS if message.strip()]


def texts(node):
    """Its strings but not its docstrings, with `…` for each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def source():
    files = (REPOSITORY / "meltano_dagster").rglob("*.py")
    return "\n".join(text for file in files for text in texts(ast.parse(file.read_text())))


def is_given(message, source):
    return re.search(".+".join(map(re.escape, message.split("…"))), source) is not None


def test_each_quoted_message_stands_in_the_source(source):
    assert QUOTED
    assert [message for message in QUOTED if not is_given(message, source)] == []


def test_a_reworded_message_would_be_noticed(source):
    assert not is_given("The … did not keep all the rows that it was sent", source)
