"""Which plugins are dbt, and what a dbt command line does."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import pairwise

from meltano_dagster.project.plugin import Plugin, PluginType

INVOKER = "dbt_invoker"

_BUILDS = frozenset({"build", "run", "seed", "snapshot", "test", "clone"})
_NEEDS_NO_PACKAGES = frozenset({"clean", "debug", "deps", "init"})
_OTHERS = frozenset(
    {"compile", "docs", "list", "ls", "parse", "retry", "run-operation", "show", "source"}
)
_PROJECT_OPTIONS = ("--project-dir", "--profiles-dir", "--profile", "--target", "-t", "--vars")
_HUB_UTILITIES = re.compile(
    r"dbt(-(athena|bigquery|clickhouse|databricks|duckdb|postgres|redshift|snowflake|trino))?"
)


def is_dbt(plugin: Plugin) -> bool:
    if plugin.type is not PluginType.UTILITIES:
        return plugin.type is PluginType.TRANSFORMERS
    if plugin.problem:  # Its executable is not known.
        return _HUB_UTILITIES.fullmatch(plugin.definition.name) is not None
    return _is_dbt_program(plugin.executable)


def uses_invoker(plugin: Plugin, command: str | None) -> bool:
    return _executable(plugin, command).rpartition("/")[2] == INVOKER


def dbt_plugins(plugins: Iterable[Plugin]) -> list[Plugin]:
    """Of a transformer and a utility with one name, only the first can be called by it."""
    by_name: dict[str, Plugin] = {}
    for plugin in filter(is_dbt, plugins):
        by_name.setdefault(plugin.name, plugin)
    return list(by_name.values())


def runs_dbt(plugin: Plugin, command: str | None) -> bool:
    """False for a command with a program of its own, such as `dbt_extension describe`."""
    executable = _executable(plugin, command)
    return is_dbt(plugin) and (executable == plugin.executable or _is_dbt_program(executable))


def builds(arguments: Sequence[str]) -> bool:
    """Whether it builds or tests nodes."""
    return _subcommand(arguments) in _BUILDS


def needs_packages(arguments: Sequence[str]) -> bool:
    return _subcommand(arguments) not in (None, *_NEEDS_NO_PACKAGES)


def installs_packages(arguments: Sequence[str]) -> bool:
    return _subcommand(arguments) == "deps" and "--lock" not in arguments


def ends_by_itself(plugin: Plugin, command: str) -> bool:
    try:
        words = shlex.split(plugin.commands[command].args)
    except ValueError:
        return True  # At once, with an error.
    return _subcommand(words) != "init" and not (_subcommand(words) == "docs" and "serve" in words)


def project_options(plugin: Plugin) -> dict[str, str]:
    """The options by which the plugin's own `build` or `run` says which project it means."""
    command = plugin.commands.get("build") or plugin.commands.get("run")
    try:
        words = shlex.split(command.args) if command else []
    except ValueError:
        return {}
    pairs = [word.split("=", 1) for word in words if "=" in word] + list(map(list, pairwise(words)))
    return {flag: value for flag, value in pairs if flag in _PROJECT_OPTIONS}


def _subcommand(arguments: Sequence[str]) -> str | None:
    known = _BUILDS | _NEEDS_NO_PACKAGES | _OTHERS
    return next((word for word in arguments if word in known), None)


def _executable(plugin: Plugin, command: str | None) -> str:
    own = plugin.commands[command].executable if command in plugin.commands and command else None
    return own or plugin.executable


def _is_dbt_program(executable: str) -> bool:
    return executable.rpartition("/")[2] in ("dbt", INVOKER)
