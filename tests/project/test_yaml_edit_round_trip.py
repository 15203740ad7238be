"""Random edits of awkward and of real files, judged by other readers than ours."""

import json
import os
import random
from difflib import ndiff

import pytest
import yaml as pyyaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from meltano_dagster.project.yaml.edit import edit_yaml
from tests.support.environment import shared

AWKWARD = [
    """\
# kept
plugins:
  extractors:
  - &base
    name: tap-a  # why
    config: &shared {host: h, port: &port 1, tags: &tags [x, "y"]}
    select: &select
      - a.*

      # about b
      - '!b.*'
  # kept
  - <<: *base
    name: tap-b
    config:
      <<: [*shared, {other: *port}]
      more: *tags
  - *base
  - {<<: *base, select: *select, empty: , bare}
""",
    """\
---
text:   &text >-
    folded
    lines

# kept
literal: |
    # not a comment
nested:
    -   - &none
        -   a: 1
            # kept
            b:
        -
    -
        late: !!str 1
    - [a: 1, *text, *none, [], {}]
flow: {
    "a": [
        1,  # why
        2,
    ],
    # kept
    &key b: two words, c: 3
    }
long: one
    two
*key : end""",
]

KEYS = st.sampled_from(["name", "host", "config", "a", "no", "<<", "1", "a: b", ""])
TEXT = st.text(max_size=6) | st.text("-:#,[]{}'\"?!*&%@\\ \n\t01.e_ny~=", max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def read(path):
    data = YAML(typ="safe", pure=True).load(path.read_text("utf-8-sig")) or {}
    return json.loads(json.dumps(data, default=lambda date: date.isoformat()))


def places(value, keys=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*keys, key), value
            yield from places(value[key], (*keys, key))


def edit_at_random(document, expected, choose, value, new_key):
    """Make one edit, and the same one in the plain data `expected`."""
    keys, holder = choose([((new_key,), expected), *places(expected)])
    present = holder.get(keys[-1], 0) if isinstance(holder, dict) else holder[keys[-1]]
    action = choose(["set", "remove", "add"])
    if action == "add" and isinstance(present, list):
        document.append(keys, value)
        present.append(value)
    elif action == "add" and isinstance(present, dict):
        document.set([*keys, new_key], value)
        present[new_key] = value
    elif action == "remove":
        document.remove(keys)
        if isinstance(holder, list) or keys[-1] in holder:
            del holder[keys[-1]]
    else:
        document.set(keys, value)
        holder[keys[-1]] = value


@pytest.mark.seeded
@settings(max_examples=int(os.environ.get("CHAOS_ROUNDS", "60")))
@given(st.sampled_from(AWKWARD), st.sampled_from(["\n", "\r\n"]), st.data())
def test_an_edit_changes_only_its_own_value(tmp_path_factory, text, newline, data):
    path = tmp_path_factory.mktemp("edit") / "file.yml"
    path.write_text(text, newline=newline)
    for _ in range(3):
        expected = read(path)
        with edit_yaml(path) as document:
            edit_at_random(
                document,
                expected,
                lambda choices: choices[data.draw(st.integers(0, len(choices) - 1))],
                data.draw(VALUES),
                data.draw(KEYS),
            )
        assert read(path) == expected
        assert b"\n" not in path.read_bytes().replace(newline.encode(), b"")


@settings(max_examples=200)
@given(st.sampled_from(["a: 1\n", "{a: 1}\n"]), TEXT, VALUES)
def test_both_versions_of_yaml_read_a_new_value_back(tmp_path_factory, text, key, value):
    path = tmp_path_factory.mktemp("edit") / "file.yml"
    path.write_text(text)
    with edit_yaml(path) as document:
        document.set([key], value)
    assert pyyaml.safe_load(path.read_bytes()) == read(path) == {"a": 1, key: value}


@pytest.mark.slow
def test_every_file_of_the_real_projects(tmp_path):
    originals = sorted(shared("projects").rglob("*.y*ml"))
    assert originals
    choose = random.Random(0).choice
    path = tmp_path / "file.yml"
    for original in originals:
        path.write_bytes(original.read_bytes())
        expected = read(path)
        mappings = [keys[:-1] for keys, holder in places(expected) if isinstance(holder, dict)]
        keys = [*choose(mappings or [()]), "added"]
        with edit_yaml(path) as document:
            document.set(keys, {"a": ["b"]})
        lines = [file.read_text().splitlines() for file in (original, path)]
        assert sum(line.startswith("-") for line in ndiff(*lines)) <= 1, original
        with edit_yaml(path) as document:
            document.remove(keys)
            for value in ("no", {"a": [1]}, None):
                edit_at_random(document, expected, choose, value, "new")
        assert read(path) == expected, original
