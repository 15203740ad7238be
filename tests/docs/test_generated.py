"""The generated references are those that the code gives now."""

import click
import pytest
from msgspec.structs import fields

from docs.generate import PAGES
from meltano_dagster.project.annotations import OPTIONS, Annotations
from tests.docs.test_commands import commands
from tests.support.environment import REPOSITORY


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_current(name):
    assert (REPOSITORY / "docs" / name).read_text() == PAGES[name](), "Run `make docs`."


def test_each_command_and_option_has_help():
    assert [command.name for command in commands() if not command.help] == []
    options = [(c.name, p) for c in commands() for p in c.params if isinstance(p, click.Option)]
    assert [(name, p.name) for name, p in options if not p.help and not p.hidden] == []


def test_each_annotation_is_described():
    assert {field.name for field in fields(Annotations)} == OPTIONS.keys()
