"""Which nodes a dbt plugin and its commands select. Only dbt can tell, so `prepare` asks it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from meltano_dagster.dbt import commands
from meltano_dagster.dbt.manifest import (
    is_built,
    is_enabled_test,
    parents_of,
    runnable_nodes,
    upstream_of,
)
from meltano_dagster.dbt.project import read_entries
from meltano_dagster.errors import ConfigurationError, PluginFailedError
from meltano_dagster.project.blocks import CommandBlock, valid_blocks
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.launching import command_arguments

Arguments = tuple[str, ...]

_KINDS_RUN_BY = {
    "build": ("model", "seed", "snapshot", "test"),
    "clone": ("model", "seed", "snapshot"),
    "run": ("model",),
    "seed": ("seed",),
    "snapshot": ("snapshot",),
    "test": ("test",),
    "source": ("source",),
}
# `dbt ls --models` lists no tests, though `dbt test --models` runs them.
_SELECT = ("-s", "--select", "-m", "--model", "--models")
_SELECTS = re.compile(r"--(select|exclude|selector|indirect-selection|(exclude-)?resource-types?)")
# These methods select by what an earlier run left, so they differ from one run to the next.
_CHANGES = re.compile(r"\b(state|result|source_status):")


class Selections(Struct, frozen=True):
    """The selections of one plugin: that of its assets, and that of each command."""

    select: Arguments
    exclude: Arguments
    has_default: bool
    """Whether the dbt project may have a default selector."""
    by_command: Mapping[str, tuple[str, Arguments]]
    """A command's subcommand, and those of its arguments that select."""
    in_jobs: Arguments
    """The commands whose nodes are worth a call of dbt."""

    @classmethod
    def of(
        cls, project: MeltanoProject, plugin: Plugin, variables: dict[str, str], folder: Path
    ) -> Selections:
        by_command = {}
        for name in sorted(plugin.commands):
            with suppress(ConfigurationError):  # It is reported when the command is started.
                arguments = command_arguments(plugin, name, variables)
                subcommand = commands.subcommand(arguments) or ""
                if commands.runs_dbt(plugin, name) and subcommand in _KINDS_RUN_BY:
                    by_command[name] = subcommand, _selection_arguments(arguments)
        used = _used_in_jobs(project, plugin)
        in_jobs = tuple(name for name, (_, words) in by_command.items() if words and name in used)
        select, exclude = plugin.annotations.select, plugin.annotations.exclude
        # Not from the manifest, which may still have the selectors of before.
        selectors = read_entries(folder / "selectors.yml", "selectors")
        has_default = any(selector.get("default") for selector in selectors)
        return cls(select, exclude, has_default, by_command, in_jobs)

    def resolve(
        self, manifest: Mapping[str, Any], ask_dbt: Callable[[Arguments], set[str]]
    ) -> tuple[list[str] | None, dict[str, list[str]]]:
        """The nodes that are assets, or None for all; and those of each command that has some."""
        everything = set(runnable_nodes(manifest))

        @cache
        def listed(arguments: Arguments) -> set[str]:
            return ask_dbt(arguments) & everything if arguments or self.has_default else everything

        selected = listed(annotated_selection(self.select, ()))
        selected = selected | _sources_read(manifest, selected, with_tests=bool(self.select))
        # Apart, since with `--exclude` dbt sets the default selector aside.
        if self.exclude:
            selected -= listed(("--select", *self.exclude))
        plans = {}
        for name, (subcommand, arguments) in self.by_command.items():
            if (arguments and name not in self.in_jobs) or _CHANGES.search(" ".join(arguments)):
                continue
            with suppress(PluginFailedError):  # The command will say why.
                kinds = _KINDS_RUN_BY[subcommand]
                plans[name] = sorted(n for n in listed(arguments) if n.partition(".")[0] in kinds)
        is_narrowed = self.select or self.exclude or self.has_default
        return sorted(selected) if is_narrowed else None, plans


def annotated_selection(select: Sequence[str], exclude: Sequence[str]) -> Arguments:
    flagged = (("--select", select), ("--exclude", exclude))
    return tuple(word for flag, words in flagged if words for word in (flag, *words))


def _sources_read(manifest: Mapping[str, Any], selected: set[str], *, with_tests: bool) -> set[str]:
    """The sources that the selected models read, unless the selection names sources itself."""
    if not selected.isdisjoint(manifest["sources"]):
        return set()
    nodes = runnable_nodes(manifest)
    models = (name for name in selected if is_built(nodes[name]))
    sources = set(upstream_of(nodes, *models)).intersection(manifest["sources"])
    tests = {name: parents_of(node) for name, node in nodes.items() if is_enabled_test(node)}
    guards = {name for name, tested in tests.items() if tested and sources.issuperset(tested)}
    return sources | guards if with_tests else sources


def _selection_arguments(arguments: Sequence[str]) -> Arguments:
    kept, is_selecting = list[str](), False
    for word in arguments:
        if word.startswith("-"):
            flag, _, value = word.partition("=")
            flag = "--select" if flag in _SELECT else flag
            is_selecting = _SELECTS.fullmatch(flag) is not None
            if is_selecting:
                kept += filter(None, [flag, value])
        elif is_selecting:
            kept.append(word)
    return tuple(kept)


def _used_in_jobs(project: MeltanoProject, plugin: Plugin) -> set[str | None]:
    blocks = (block for job in project.jobs for block in valid_blocks(project, job))
    used = {b.command for b in blocks if isinstance(b, CommandBlock) and b.plugin is plugin}
    if any(not each.job and each.transform != "skip" for each in project.schedules.values()):
        used.add("run")
    return used
