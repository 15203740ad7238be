"""A long file is parsed by libyaml, and must read as a short one does."""

from pathlib import Path

import pytest

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.project.yaml.read import parse_yaml

TEXTS = [
    "a: [x:y, http://a?b, no, on, 0o17, 017, 1_000, -0, 1e3, 1:30, '1', !!str 1, ~, 2024-01-31]",
    "a: &x {p: 1}\nb: {<<: *x, '<<': 2}",
    "a: &a.b {x: 1}\nb: *a.b",
    "- &a: x\n- *a:",
    'a: {"b":1, c:d}',
    "a: [a?b, :c]",
    "a: {b:}",
    "a: [b:, c]",
    'a: "\\/"\nb: |\n x\nc: >-\n y\n z',
    "a: x\u2028y\nb: \U0001f600",
    "%YAML 1.1\n---\na: no",
    "a: !users.* x",
    "a: 1\n---\nb: 2",
    "a: [1,\n2]\na: 1",
    "a: [1",
    "a:\n\tb: 1",
]


def reading(text):
    def located(value):
        if isinstance(value, dict):
            return [(key, value.where(key), located(item)) for key, item in value.items()]
        return list(map(located, value)) if isinstance(value, list) else repr(value)

    try:
        return located(parse_yaml(text, Path("meltano.yml")))
    except ConfigurationError as error:
        return str(error)


@pytest.mark.parametrize("text", TEXTS)
def test_values_lines_and_errors_do_not_depend_on_the_length(text):
    assert reading(f"{text}\n# {'x' * 60_000}\n") == reading(f"{text}\n# x\n")
