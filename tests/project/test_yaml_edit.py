import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pytest

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError
from meltano_dagster.project.dotenv import write_variables
from meltano_dagster.project.yaml.edit import edit_yaml


@pytest.fixture
def path(tmp_path):
    return tmp_path / "meltano.yml"


def edited(path, text, action, keys, *value):
    path.write_bytes(text.encode())
    with edit_yaml(path) as document:
        getattr(document, action)([int(k) if k.isdigit() else k for k in keys.split(".")], *value)
    return path.read_bytes().decode()


SETS = {
    "keeps the comment": ("a:   1  # why\n\nb: 2\n", "a", 3, "a:   3  # why\n\nb: 2\n"),
    "keeps the quotes": ('a: "x"\n', "a", "y", 'a: "y"\n'),
    "keeps an unused anchor": ("a: &x 1\n", "a", 2, "a: &x 2\n"),
    "same value": ("a: 0x10\n", "a", 16, "a: 0x10\n"),
    "true is not 1": ("a: 1\n", "a", True, "a: true\n"),
    "empty value": ("a: # why\nb: 2\n", "a", 1, "a: 1 # why\nb: 2\n"),
    "null parent": ("a: # why\nb: 2\n", "a.c", 1, "a: # why\n  c: 1\nb: 2\n"),
    "empty parent": ("a: {}\n", "a.b.c", 1, "a:\n  b:\n    c: 1\n"),
    "block by scalar": ("a: # why\n  b: 1\nc: 2\n", "a", 0, "a: 0 # why\nc: 2\n"),
    "block scalar": ("a: |\n  x\n\n# next\nb: 2\n", "a", 0, "a: 0\n\n# next\nb: 2\n"),
    "after a block scalar": ("a: |\n  x\n\n", "b", 0, "a: |\n  x\nb: 0\n\n"),
    "after an unended one": ("a: |\n  x", "b", 0, "a: |-\n  x\nb: 0"),
    "flow stays flow": ("a: [1]\n", "a", [2, "x,y"], "a: [2, 'x,y']\n"),
    "flow mapping": ("a: { b: 1 }\n", "a.c.d", [], "a: { b: 1, c: {d: []} }\n"),
    "flow over lines": (
        "a: {\n  b: 1  # why\n}\n", "a.c", 2, "a: {\n  b: 1,  # why\n  c: 2\n}\n",
    ),
    "before the next comment": (
        "a:\n  b: 1\n\n# next\nc: 2\n", "a.d", 3, "a:\n  b: 1\n  d: 3\n\n# next\nc: 2\n",
    ),
    "indentation of the file": (
        "a:\n    b:\n      - 1\n", "c.d", [{"e": 1, "f": 2}],
        "a:\n    b:\n      - 1\nc:\n    d:\n      - e: 1\n        f: 2\n",
    ),
    "mark and CRLF": ("\ufeffa: 1\r\n", "b.c", 2, "\ufeffa: 1\r\nb:\r\n  c: 2\r\n"),
    "only comments": ("# hello", "a", 1, "# hello\na: 1\n"),
    "document marks": ("---\na: é😀\n---\n", "b", 1, "---\na: é😀\nb: 1\n---\n"),
    "date": ("", "a", dt.date(2024, 1, 2), "a: 2024-01-02\n"),
    "decimal": ("", "a", Decimal("1.10"), "a: 1.10\n"),
    "through an alias": (
        "a: &x\n  b: 1\nc: *x # why\n", "c.b", 2, "a: &x\n  b: 1\nc: # why\n  <<: *x\n  b: 2\n",
    ),
    "through a merge": (
        "a: &x {b: {c: no, d: 2}}\ne:\n  <<: *x\n", "e.b.d", 3,
        "a: &x {b: {c: no, d: 2}}\ne:\n  <<: *x\n  b:\n    c: no\n    d: 3\n",
    ),
    "inside an anchor": (
        "a: &x\n  b: 1 # why\nc: *x\nd: *x\n", "a.b", 2, "a:\n  b: 2 # why\nc: &x\n  b: 1\nd: *x\n",
    ),
}  # fmt: skip

REMOVALS = {
    "line and its comment": ("# top\na: 1 # why\n\nb: 2\n", "a", "# top\n\nb: 2\n"),
    "absent": ("a: 1\n", "b.c.0", "a: 1\n"),
    "below a scalar": ("a: 1\n", "a.b", "a: 1\n"),
    "only key": ("a: # why\n  # note\n  b: 1\nc: 2\n", "a.b", "a: {} # why\n  # note\nc: 2\n"),
    "only item": ("a:\n- b: 1\n  c: 2\n", "a.0", "a: []\n"),
    "key beside a dash": ("a:\n- b: 1\n  c: 2\n", "a.0.b", "a:\n- c: 2\n"),
    "first in flow": ("a: [1, 2]\n", "a.0", "a: [2]\n"),
    "last in flow": ("a: [1, 2]\n", "a.1", "a: [1]\n"),
    "after an empty value": ("a: {b: , c}\n", "a.c", "a: {b: }\n"),
    "after a block scalar": ("a: |\n  x\nb:\n  c: 1\n  # d: 2\n", "b", "a: |\n  x\n"),
    "line in flow": ("a: [\n  1, # one\n  2  # two\n]\n", "a.1", "a: [\n  1 # one\n]\n"),
    "merged key": (
        "a: &x {b: 1, c: 2}\nd:\n  <<: *x\n", "d.b", "a: &x {b: 1, c: 2}\nd:\n  c: 2\n",
    ),
    "owner of an anchor": (
        "a:\n- &x\n  b: &y 1\n- <<: *x\n- *y\n", "a.0", "a:\n- <<: &x\n    b: 1\n- &y 1\n",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("text", "keys", "value", "expected"), SETS.values(), ids=SETS)
def test_set(path, text, keys, value, expected):
    assert edited(path, text, "set", keys, value) == expected


@pytest.mark.parametrize(("text", "keys", "expected"), REMOVALS.values(), ids=REMOVALS)
def test_remove(path, text, keys, expected):
    assert edited(path, text, "remove", keys) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "a:\n- x\n"),
        ("a: []\n", "a:\n- x\n"),
        ("a: [1,]\n", "a: [1, x,]\n"),
        ("a:\n  - b: 1\n    # c: 2\nd: 1\n", "a:\n  - b: 1\n    # c: 2\n  - x\nd: 1\n"),
        ("b: &x [1]\na: *x\n", "b: &x [1]\na:\n- 1\n- x\n"),
    ],
)
def test_append(path, text, expected):
    assert edited(path, text, "append", "a", "x") == expected


@pytest.mark.parametrize(
    "text", ["no", "y", "on", "12:30", "010", "0o7", "1e3", "1_0", "2024-01-01", "~", "*.*", "<<"]
)
def test_text_that_either_version_would_misread_is_quoted(path, text):
    assert edited(path, "", "set", "a", text) == f"a: '{text}'\n"


@pytest.mark.parametrize(
    ("text", "action", "keys", "message"),
    [
        ("x: 0\na: 1\n", "set", "a.b", r"meltano.yml:2: 'a.b' cannot be edited.*not a mapping"),
        ("a: [1]\n", "set", "a.1", "not a list with an item 1"),
        ("a: 1\n", "append", "a", "not a list"),
        ("a: [1\nb: 2\n", "set", "a", "not valid YAML"),
        ("- 1\n", "set", "a", "does not hold a mapping"),
        ("# nothing\n---\n...\n~\n", "set", "a", "cannot be edited"),
    ],
)
def test_refusals_write_nothing(path, text, action, keys, message):
    with pytest.raises(ConfigurationError, match=message):
        edited(path, text, action, keys, 2)
    assert path.read_text() == text


def test_a_missing_file_is_created_only_by_a_change(path):
    with edit_yaml(path) as document:
        assert document.data == {}
    assert list(path.parent.iterdir()) == []
    with edit_yaml(path) as document:
        document.set(["a"], 1)
    assert list(path.parent.iterdir()) == [path]


def test_an_error_in_the_block_discards_its_edits(path):
    def edit():
        with edit_yaml(path) as document:
            document.set(["a"], 2)
            raise KeyError

    path.write_text("a: 1\n")
    with pytest.raises(KeyError):
        edit()
    assert path.read_text() == "a: 1\n"


def test_a_save_from_an_editor_is_not_overwritten(path):
    def edit():
        with edit_yaml(path) as document:
            document.set(["a"], 2)
            path.write_text("b: 1\n")

    with pytest.raises(MeltanoDagsterError, match="changed by something else"):
        edit()
    assert path.read_text() == "b: 1\n"


@pytest.mark.timeout(30)
def test_two_files_of_one_folder_can_be_edited_together(path):
    with edit_yaml(path) as document:
        write_variables(path.with_name(".env"), {"A": "1"})
        document.set(["a"], 1)
    assert sorted(file.name for file in path.parent.iterdir()) == [".env", "meltano.yml"]


def test_concurrent_edits_lose_nothing(path):
    script = """
import pathlib, sys
from meltano_dagster.project.yaml.edit import edit_yaml
for number in range(10):
    with edit_yaml(pathlib.Path(sys.argv[1])) as document:
        document.append(["items"], sys.argv[2] + str(number))
"""
    editors = [subprocess.Popen([sys.executable, "-c", script, path, name]) for name in "abc"]
    assert [editor.wait() for editor in editors] == [0, 0, 0]
    with edit_yaml(path) as document:
        assert sorted(document.data["items"]) == [f"{n}{i}" for n in "abc" for i in range(10)]
