"""The commands and options in the manual are ones that the command line takes."""

import re
import shlex
from contextlib import suppress

import click
import pytest

from meltano_dagster.cli.app import App
from meltano_dagster.cli.main import main
from tests.docs.pages import PAGES, blocks, code_spans, name_of
from tests.support.environment import REPOSITORY

# To the end of the line, or to where the shell takes over.
_COMMAND = re.compile(r"(?:^|[ (])meltano-dagster ([^|&#>)\\\n]+)", re.MULTILINE)
LINES = [line.strip() for b in blocks("sh", "dockerfile") for line in _COMMAND.findall(b.text)]


def commands(command=main):
    yield command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name))


@pytest.fixture
def parse(monkeypatch):
    """Read a command line as the real one does, and do nothing."""
    for command in commands():
        monkeypatch.setattr(command, "callback", lambda **_: None)
    monkeypatch.setattr(click, "confirm", lambda *_, **__: True)
    monkeypatch.chdir(REPOSITORY)
    return lambda line: main(shlex.split(line), standalone_mode=False, obj=App())


@pytest.mark.parametrize("line", sorted(set(LINES)))
def test_a_line_of_a_shell_example(parse, line):
    parse(line)


@pytest.mark.parametrize("line", ["sync", "run --fast tap-a", "state history", "check extra"])
def test_a_wrong_line_would_be_noticed(parse, line):
    with pytest.raises(click.UsageError):
        parse(line)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_within_sentences(parse, page):
    """These may leave their arguments out."""
    for span in code_spans(page):
        if match := _COMMAND.match(span):
            with suppress(click.MissingParameter, click.exceptions.NoArgsIsHelpError):
                parse(match[1])


@pytest.mark.parametrize("name", ["commands", "plugins", "settings"])
def test_options(name):
    taken = {
        option
        for command in commands()
        for parameter in command.params
        for option in (*parameter.opts, *parameter.secondary_opts)
    }
    spans = code_spans(REPOSITORY / f"docs/{name}.md")
    named = {option for span in spans for option in re.findall(r"--[a-z][a-z-]+", span)}
    assert named
    assert named - taken <= {"--properties"}  # That one is an extractor's.


def test_make_targets():
    written = [block.text for block in blocks("sh")]
    written += [span for page in PAGES for span in code_spans(page)]
    named = {name for text in written for name in re.findall(r"^make (\w+)", text, re.MULTILINE)}
    assert "demo" in named
    assert named <= set(re.findall(r"^(\w+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE))
