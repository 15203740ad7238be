"""dbt's command line: which plugins are dbt, its options, and what each command does."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.processes.guard import Command
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.keys import variable_name
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject


def flags(arguments: Sequence[str]) -> dict[str, str]:
    """Each flag with what follows it, as `--flag value` or `--flag=value`. The last one counts."""
    found = {}
    for word, following in pairwise([*arguments, ""]):
        if word.startswith("-"):
            flag, is_joined, value = word.partition("=")
            found[flag] = value if is_joined else following
    return found


def option(name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> str | None:
    """The value of an option such as `target-path`."""
    values = (flags(arguments).get(f"--{name}"), *map(variables.get, _variables_of(name)))
    return next(filter(None, values), None)


def with_options(command: Command, **options: object) -> Command:
    """Set options such as `target_path` through its variables, for any version of dbt."""
    given = {each: str(value) for name, value in options.items() for each in _variables_of(name)}
    return replace(command, env={**command.env, **given})


def _variables_of(name: str) -> tuple[str, str]:
    return variable_name("dbt_engine", name), variable_name("dbt", name)


INVOKER = "dbt_invoker"

_BUILDS = frozenset({"build", "run", "seed", "snapshot", "test", "clone", "retry"})
_NEEDS_NO_PACKAGES = frozenset({"clean", "debug", "deps", "init"})
_NEVER_CONNECTS = frozenset({"clean", "deps", "init", "list", "ls", "parse"})
_OTHERS = frozenset({"compile", "docs", "list", "ls", "parse", "run-operation", "show", "source"})
# The options that may come before a subcommand, with a value such as `debug` or `test`.
_TAKES_A_NAME = re.compile(
    r"-t|--(target|profile|(defer-)?state|log-(path|(level|format)(-file)?))"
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
    """The plugins that are dbt. Of two with one name, only the first can be called by it."""
    by_name: dict[str, Plugin] = {}
    for plugin in filter(is_dbt, plugins):
        by_name.setdefault(plugin.name, plugin)
    return list(by_name.values())


def runs_dbt(plugin: Plugin, command: str | None) -> bool:
    """Whether a command starts dbt, and no other program such as `dbt_extension`."""
    executable = _executable(plugin, command)
    return is_dbt(plugin) and (executable == plugin.executable or _is_dbt_program(executable))


def builds(arguments: Sequence[str]) -> bool:
    """Whether it builds or tests nodes."""
    return subcommand(arguments) in _BUILDS


def checks_freshness(arguments: Sequence[str]) -> bool:
    return subcommand(arguments) == "source"


def refreshes_fully(variables: Mapping[str, str]) -> bool:
    """Whether DBT_FULL_REFRESH is set to a word that dbt takes for true."""
    value = option("full-refresh", (), variables) or ""
    return value.strip().lower() in ("1", "true", "t", "yes", "y", "on")


def may_connect(arguments: Sequence[str]) -> bool:
    """Whether it may open the warehouse."""
    return subcommand(arguments) not in _NEVER_CONNECTS and not _serves_docs(arguments)


def needs_packages(arguments: Sequence[str]) -> bool:
    return subcommand(arguments) not in (None, *_NEEDS_NO_PACKAGES)


def installs_packages(arguments: Sequence[str]) -> bool:
    return subcommand(arguments) == "deps" and "--lock" not in arguments


def ends_by_itself(plugin: Plugin, command: str) -> bool:
    words = _words(plugin, command)
    return subcommand(words) != "init" and not _serves_docs(words)


def project_options(plugin: Plugin) -> dict[str, str]:
    """The options by which the plugin's own `build` or `run` says which project it means."""
    return project_flags(_words(plugin, "build" if "build" in plugin.commands else "run"))


def project_flags(arguments: Sequence[str]) -> dict[str, str]:
    return {flag: value for flag, value in flags(arguments).items() if flag in _PROJECT_OPTIONS}


def as_words(options: Mapping[str, str]) -> list[str]:
    return [word for flag, value in options.items() if value for word in (flag, value)]


def subcommand(arguments: Sequence[str]) -> str | None:
    known = _BUILDS | _NEEDS_NO_PACKAGES | _OTHERS
    words = (w for before, w in pairwise(["", *arguments]) if not _TAKES_A_NAME.fullmatch(before))
    return next((word for word in words if word in known), None)


def _serves_docs(arguments: Sequence[str]) -> bool:
    return subcommand(arguments) == "docs" and "serve" in arguments


def _words(plugin: Plugin, command: str) -> list[str]:
    try:
        return shlex.split(plugin.commands[command].args)
    except (KeyError, ValueError):  # An open quote is reported when the command is started.
        return []


def _executable(plugin: Plugin, command: str | None) -> str:
    named = plugin.commands.get(command) if command else None
    return (named and named.executable) or plugin.executable


def _is_dbt_program(executable: str) -> bool:
    return executable.rpartition("/")[2] in ("dbt", INVOKER)


def transformer_of(project: MeltanoProject) -> Plugin:
    """The dbt that `--transform` runs: the classic one, else the first transformer or utility."""

    def rank(plugin: Plugin) -> tuple[bool, bool]:
        return plugin.type is not PluginType.TRANSFORMERS, plugin.name != "dbt"

    if plugin := min(filter(is_dbt, project.plugins), key=rank, default=None):
        return plugin
    raise ConfigurationError(
        "The project has no dbt to transform with.",
        "Add one with `meltano-dagster add transformer dbt`.",
    )


class TransformBlock(Struct, frozen=True):
    """The dbt step of `elt`, or of a schedule: a command that is told of the pair before it."""

    pair: Pair
    command: str
    transformer: Plugin
    transforms: tuple[Plugin, ...]

    @classmethod
    def after(cls, project: MeltanoProject, pair: Pair, command: str = "run") -> TransformBlock:
        transforms = tuple(project.plugins_of(PluginType.TRANSFORMS))
        return cls(pair, command, transformer_of(project), transforms)

    def __str__(self) -> str:
        return f"{self.transformer.name}:{self.command}"

    @property
    def plugins(self) -> list[Plugin]:
        return [*self.pair.plugins, self.transformer, *self.transforms]

    def within(self, project: MeltanoProject) -> TransformBlock:
        return self.after(project, self.pair.within(project), self.command)


class DbtBuild(Struct, frozen=True):
    """A call of dbt for some nodes, as materializing or checking their assets asks for."""

    plugin: Plugin
    selection: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    """Values for `var()`, beside those that the plugin's own `build` gives."""
    subcommand: Sequence[str] = ("build",)
    partly_built: Sequence[str] = ()
    """Models that get only some of their windows, and would lose the rest in a full refresh."""

    def __str__(self) -> str:
        return self.plugin.name

    @property
    def plugins(self) -> list[Plugin]:
        return [self.plugin]

    def within(self, project: MeltanoProject) -> DbtBuild:
        return replace(self, plugin=project.plugin(self.plugin.name, self.plugin.type))
