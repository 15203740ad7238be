"""The checks of each plugin: its definition, its packages, and the settings that it needs."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from meltano_dagster.destinations.destination import Destination
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.operations.check.catalogs import check_overruled_patterns
from meltano_dagster.operations.check.findings import Finding, Level, Usage
from meltano_dagster.operations.prepare import is_needed
from meltano_dagster.plugins.lock_files import implied_variants, package_lock_path
from meltano_dagster.plugins.package_locks import PackageLock
from meltano_dagster.project.keys import flatten, is_within
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.runtime.installing import environment_of, pip_url_of
from meltano_dagster.runtime.launching import command_arguments
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.settings.sources import Store
from meltano_dagster.settings.values import Value


class PluginCheck:
    """The checks of each plugin by itself.

    Once `findings` has been read, `obstacles` says why a plugin cannot be started, and `incomplete`
    has those that lack a setting which their definition requires.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.obstacles: dict[Plugin, str] = {}
        self.incomplete: set[Plugin] = set()
        self._workspace = workspace
        self._project = workspace.project
        self._usage = Usage(workspace.project)
        self._unpinned: list[str] = []

    def findings(self) -> Iterator[Finding]:
        for plugin, text in implied_variants(self._project).items():
            hint = "State it with `variant`, which Meltano 4 needs."
            yield Finding("note", "variant", Problem(text, hint, plugin.location))
        for plugin in self._project.plugins:
            if plugin.problem:
                self.obstacles[plugin] = "no usable definition"
                code = "unlocked" if plugin.lacks_lock else "definition"
                is_run = is_needed(plugin)
                yield Finding("error" if is_run else "warning", code, plugin.problem)
                if plugin.lacks_lock and is_run:  # What is written for it can still be checked.
                    yield from self._check_unlocked(plugin)
            elif is_needed(plugin):
                yield from self._check(plugin)
        yield from _unset_variables(self._workspace.resolver)
        if self._unpinned:
            problem = Problem(
                f"The packages of {', '.join(self._unpinned)} are not locked, so an install takes "
                "the newest that fit.",
                "Run `meltano-dagster lock --packages`, and commit its files.",
            )
            yield Finding("note", "unpinned", problem)

    def _check(self, plugin: Plugin) -> Iterator[Finding]:
        findings: list[Finding] = []
        for env in self._usage.envs(plugin):
            workspace = self._workspace.with_env(env)
            try:
                findings += self._check_settings(workspace.resolver, plugin)
            except ConfigurationError as error:
                findings.append(Finding("error", "setting", error.problem))
            if env:
                with workspace, suppress(ConfigurationError):
                    yield from _unset_variables(workspace.resolver)
        codes = {finding.code for finding in findings}
        if "missing-setting" in codes:  # The definition may be wrong, so it is tried all the same.
            self.incomplete.add(plugin)
        if codes & {"setting", "unset-variable"}:
            self.obstacles[plugin] = "settings not in order"
        yield from findings
        try:
            yield from self._check_installation(plugin)
            yield from self._check_package_lock(plugin)
        except ConfigurationError as error:
            self.obstacles[plugin] = "not installed"
            yield Finding("error", "setting", error.problem)

    def _check_unlocked(self, plugin: Plugin) -> Iterator[Finding]:
        try:
            resolved = self._workspace.resolver.plugin(replace(plugin, problem=None))
            yield from check_values(resolved, str(plugin), None)
        except ConfigurationError as error:
            yield Finding("error", "setting", error.problem)

    def _check_settings(self, resolver: Resolver, plugin: Plugin) -> Iterator[Finding]:
        resolved = resolver.plugin(plugin)
        level = self._level(plugin)
        if plugin.type is PluginType.MAPPERS:  # Only ever run with a mapping's config.
            for name in plugin.mappings:
                mapped = resolver.mapping(PluginMapping(name, plugin), resolved)
                yield from check_values(mapped, f"mapping '{name}'", level)
            return
        is_template = self._usage.is_template(plugin)
        faults = list(check_values(resolved, str(plugin), None if is_template else level))
        yield from faults
        if not (is_template or any(fault.code == "setting" for fault in faults)):
            yield from _check_appending(resolved) if plugin.type is PluginType.LOADERS else ()
        if plugin.type is PluginType.EXTRACTORS:
            yield from check_overruled_patterns(resolved)
        for command in () if faults else self._usage.commands(plugin):
            try:
                command_arguments(plugin, command, resolved.process_variables())
            except ConfigurationError as error:
                yield Finding("error", "unset-variable", error.problem)

    def _check_installation(self, plugin: Plugin) -> Iterator[Finding]:
        workspace = self._workspace
        environment = environment_of(workspace, plugin)
        is_automatic = workspace.resolver.settings["auto_install"]
        if environment and not environment.is_current():
            self.obstacles[plugin] = "not installed"
            if not is_automatic and environment.is_current(even_if_moved=True):
                self.obstacles[plugin] = "moved, and not run since"  # Its first run adopts it.
                return
            if plugin.parent and plugin.parent.directory_name == plugin.directory_name:
                return
            state = "is out of date" if environment.venv.exists() else "is not installed"
            hint = "Run `meltano-dagster install`" + (
                ", or leave it to the first run." if is_automatic else ", as auto_install is off."
            )
            problem = Problem(f"The {plugin} {state}.", hint, plugin.location)
            yield Finding("warning" if is_automatic else "error", "not-installed", problem)
        elif plugin.type.is_singer:  # Others may have a program for each command.
            program = plugin.executable
            variables = workspace.resolver.plugin(plugin).variables
            path = str(environment.bin) if environment else variables.get("PATH", os.defpath)
            if not shutil.which(
                self._project.root / program if "/" in program else program, path=path
            ):
                self.obstacles[plugin] = "not installed"
                message = f"The executable '{program}' of the {plugin} is not to be found."
                hint = "Check the plugin's `executable` and `pip_url`."
                problem = Problem(message, hint, plugin.location)
                yield Finding(self._level(plugin), "not-installed", problem)

    def _check_package_lock(self, plugin: Plugin) -> Iterator[Finding]:
        environment = environment_of(self._workspace, plugin)
        if not environment or (
            plugin.parent and plugin.parent.directory_name == plugin.directory_name
        ):
            return
        path = package_lock_path(self._project.root, plugin)
        if not path.exists():
            self._unpinned.append(plugin.name)
            return
        try:
            pip_url = pip_url_of(self._workspace, plugin, environment)
            if not PackageLock.read(path).was_made_for(pip_url):
                problem = Problem(
                    f"The pip_url of the {plugin}, or a file that it names, has changed since its "
                    "packages were locked.",
                    "Run `meltano-dagster lock --packages`, and commit its files.",
                    Location(path),
                )
                yield Finding("warning", "package-lock", problem)
        except ConfigurationError as error:
            yield Finding("error", "package-lock", error.problem)

    def _level(self, plugin: Plugin) -> Level:
        return "error" if self._usage.is_run(plugin) else "warning"


def _unset_variables(resolver: Resolver) -> list[Finding]:
    return [Finding("warning", "unset-variable", problem) for problem in resolver.warnings]


_MOST_GROUPS_SHOWN = 3


def check_values(resolved: ResolvedPlugin, subject: str, level: Level | None) -> Iterator[Finding]:
    """Check that each value fits its kind and, at `level`, that no required one is missing."""
    settings = resolved.settings
    given: set[str] = set()
    fits = True
    for setting in settings.definitions.values():
        try:
            value = settings.resolve(setting)
        except ConfigurationError as error:
            fits = False
            given.update(setting.names)
            yield Finding("error", "setting", error.problem)
            continue
        if _is_given(value):
            inner = flatten(value.value) if isinstance(value.value, Mapping) else ()
            given.update(setting.names, (f"{setting.name}.{key}" for key, _ in inner))
    try:
        if fits:
            resolved.config()  # Dates are parsed only now.
    except ConfigurationError as error:
        yield Finding("error", "setting", error.problem)
    yield from _check_required(resolved, given, subject, level) if level else ()


def _check_required(
    resolved: ResolvedPlugin, given: set[str], subject: str, level: Level
) -> Iterator[Finding]:
    """Check that at least one group of `settings_group_validation` is complete."""
    given.update(name[:i] for name in list(given) for i, mark in enumerate(name) if mark == ".")
    gaps = {
        tuple(name for name in group if name not in given): len(group)
        for group in _required_groups(resolved)
    }
    if gaps and all(gaps):
        # First the group that the user has begun to fill in, then the one that takes least.
        ranked = sorted(gaps, key=lambda gap: (len(gap) - gaps[gap], len(gap)))
        yield Finding(level, "missing-setting", _missing(resolved, subject, ranked))


def _required_groups(resolved: ResolvedPlugin) -> Iterator[list[str]]:
    """The groups of `settings_group_validation`, less what the Hub is known to require wrongly."""
    plugin, settings = resolved.plugin, resolved.settings
    declared = {name for setting in plugin.settings for name in setting.names}

    def is_written(name: str) -> bool:
        """Whether the user has given this setting, or one inside it."""
        inside = (each for each in settings.definitions.values() if is_within(each.name, [name]))
        sources = (next(settings.candidates(each), None) for each in inside)
        return any(source and source.store is not Store.DEFAULT for source in sources)

    def is_required(name: str) -> bool:
        outer = name.rpartition(".")[0]
        if not any(is_within(name, [each]) or is_within(each, [name]) for each in declared):
            return False  # Such as `connector_config.*`, which the Airbyte wrapper once had.
        # The keys of an optional object, such as `ssh_tunnel`, are listed as if always needed.
        is_always = all(name in group for group in plugin.required_groups)
        return not is_always or outer in ("", "airbyte_config") or is_written(outer)

    for group in plugin.required_groups:
        with suppress(ConfigurationError):  # That is the finding of one of its settings.
            names = [name for name in group if plugin.is_custom or is_required(name)]
            if "sqlalchemy_url" in names and "host" in declared:  # It stands for the host and more.
                yield ["host" if name == "sqlalchemy_url" else name for name in names]
            yield names


# What makes a loader that appends merge rows by their key instead, the least first.
_UPSERTS: tuple[Mapping[str, Any], ...] = (
    {"load_method": "upsert"},
    {"upsert": True},
    {"denormalized": True},
    {"upsert": True, "denormalized": True},
)


def _check_appending(loader: ResolvedPlugin) -> Iterator[Finding]:
    """Report a loader that appends to tables. It is a warning only where that is a default."""
    destination = Destination.of(loader)
    if destination.writes_files or not destination.appends:
        return
    message = (
        f"The {loader.plugin} only appends, so rows that are read again, as after a failure or in "
        "a full refresh, become duplicates."
    )
    settings = loader.settings
    chosen = {name for name in settings.definitions if not settings.value_of(name).is_default}
    for changes in _UPSERTS:
        upserting = replace(destination, config={**destination.config, **changes})
        if chosen.isdisjoint(changes) and not upserting.appends:
            wanted = " and ".join(f"`{name}: {str(to).lower()}`" for name, to in changes.items())
            hint = (
                f"Set {wanted} to merge them by their key, or state the "
                f"`{next(iter(changes))}` that you mean."
            )
            yield Finding("warning", "appends", Problem(message, hint, loader.plugin.location))
            return
    yield Finding("note", "appends", Problem(message, None, loader.plugin.location))


def _is_given(value: Value) -> bool:
    if value.source is None:
        return False
    written: Any = value.source.value
    if value.value in (None, ""):
        # Written as empty on purpose, or told by the plugin before it in a pipeline.
        is_from_pipeline = isinstance(written, str) and "MELTANO_EXTRACT" in written
        return value.source.store.is_expanded and (written == "" or is_from_pipeline)
    return True


def _missing(resolved: ResolvedPlugin, subject: str, gaps: list[tuple[str, ...]]) -> Problem:
    first, settings = gaps[0], resolved.settings
    others = [gap for gap in gaps[1:] if not set(first) <= set(gap)][: _MOST_GROUPS_SHOWN - 1]
    message = f"The {subject} lacks the required setting{'s' * (len(first) > 1)} {', '.join(first)}"
    message += "".join(f"; or else {', '.join(gap)}" for gap in others)
    definitions = filter(None, map(settings.definition, first))
    variables = ", ".join(settings.read_names(setting)[0] for setting in definitions)
    through = f", or through {variables}" if variables else ""
    command = f"meltano-dagster config set {shlex.quote(resolved.plugin.name)} --interactive"
    hint = f"Set {'them' if first[1:] else 'it'} with `{command}`{through}."
    return Problem(f"{message}.", hint, resolved.plugin.location)
