"""The reference of commands, from what `--help` shows."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import click

from docs.generate.markdown import document, spans, table
from meltano_dagster.cli.main import main
from meltano_dagster.operations.options import VARIABLES

_INTRODUCTION = """
# Commands

`meltano-dagster` takes Meltano's commands, options and variables, apart from the
[listed differences](moving.md). [Concepts](concepts.md) defines the terms.
"""
# What is in backticks already, an option, or a name with an underscore.
_CODE = re.compile(r"`[^`]+`|--[a-z][a-z=-]+|\w+_\w+")
# A command that has all of another's options, which are then not listed twice.
_EXTENDS = {"elt": "el"}


@dataclass(frozen=True, order=True)
class _Option:
    """An option as `--help` shows it. Those that read alike are the same."""

    name: str
    usage: str
    meaning: str
    is_required: bool = field(compare=False)


def page() -> str:
    commands = _subcommands(main)
    options = {name: _options_within(command) for name, command in commands.items()}
    for name, base in _EXTENDS.items():
        options[name] = [option for option in options[name] if option not in options[base]]
    counts = Counter(chain.from_iterable(options.values()))
    shared = [option for option, count in counts.items() if count > 1]
    parts = [
        _INTRODUCTION,
        ", ".join(f"[{name}](#{name})" for name in commands),
        _prose(main.epilog),
        "## Global options\n\nThese go before the command's name.",
        _listed(_options(main)),
        "## Shared options\n\nThese go after the name of a command that takes them.",
        _listed(sorted(shared)),
        "These variables stand for a run's options: "
        f"{spans(variable for variable, *_ in VARIABLES.values())}.",
    ]
    for name, command in commands.items():
        parts += _section(name, command, options[name], shared)
    return document("the help texts in meltano_dagster/cli", *parts)


def _section(
    name: str, command: click.Command, options: list[_Option], shared: list[_Option]
) -> list[str]:
    subcommands = _subcommands(command)
    # What only some subcommands take is shown with each of those.
    common = [
        option
        for option in options
        if option in _options(command) or all(option in _options(s) for s in subcommands.values())
    ]
    rows = [
        (_usage(f"{name} {word}", each, omitted=common), " ".join(_prose(each.help).split()))
        for word, each in subcommands.items()
    ]
    also = [option.name for option in common if option in shared]
    usage = "" if subcommands else f"{_usage(name, command, omitted=_options(command))}: "
    return [
        f"## {name}",
        usage + _prose(command.help),
        table(("Command", "Meaning"), rows),
        _listed(option for option in options if option not in shared),
        f"It also takes {spans(also)}." if also else "",
        f"It also takes the options of `{_EXTENDS[name]}`." if name in _EXTENDS else "",
    ]


def _subcommands(command: click.Command) -> dict[str, click.Command]:
    if not isinstance(command, click.Group):
        return {}
    context = click.Context(command)
    return {name: command.get_command(context, name) for name in command.list_commands(context)}


def _options(command: click.Command) -> list[_Option]:
    options = []
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            usage, meaning = parameter.get_help_record(click.Context(command))
            meaning = " ".join(_prose(meaning.removesuffix("[required]")).split())
            options.append(
                _Option(max(parameter.opts, key=len), usage, meaning, parameter.required)
            )
    return options


def _options_within(command: click.Command) -> list[_Option]:
    """Its options and those of its subcommands, each once."""
    commands = [command, *_subcommands(command).values()]
    return list(dict.fromkeys(option for each in commands for option in _options(each)))


def _usage(name: str, command: click.Command, omitted: list[_Option]) -> str:
    _, *arguments = command.collect_usage_pieces(click.Context(command))
    shown = [option for option in _options(command) if option not in omitted]
    options = [option.usage if option.is_required else f"[{option.name}]" for option in shown]
    return f"`{' '.join([name, *arguments, *options])}`"


def _listed(options: Iterable[_Option]) -> str:
    return "\n".join(f"- `{option.usage}`: {option.meaning}" for option in options)


def _prose(text: str | None) -> str:
    """A help text as Markdown. A paragraph that click does not wrap is an example."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        if paragraph.startswith("\b"):
            paragraphs.append(f"```sh{paragraph[1:]}\n```")
        else:
            paragraphs.append(_CODE.sub(lambda found: f"`{found[0].strip('`')}`", paragraph))
    return "\n\n".join(paragraphs)
