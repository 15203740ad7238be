"""The checks of a plugin's settings: that each fits, and that none that it needs is missing."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from meltano_dagster.destinations.destination import Destination
from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.check.catalogs import check_overruled_patterns
from meltano_dagster.operations.check.findings import Finding, Level, Usage
from meltano_dagster.project.keys import flatten, is_within
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.runtime.launching import command_arguments
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin, Resolver
from meltano_dagster.settings.sources import Store
from meltano_dagster.settings.values import Value

_MOST_GROUPS_SHOWN = 3


def check_settings(workspace: Workspace, usage: Usage, plugin: Plugin) -> Iterator[Finding]:
    """Check them with the `env` of each job and schedule that runs the plugin."""
    for env in usage.envs(plugin):
        own = workspace.with_env(env)
        try:
            yield from _check_in(own.resolver, usage, plugin)
        except ConfigurationError as error:
            yield Finding("error", "setting", error.problem)
        if env:
            with own, suppress(ConfigurationError):
                yield from unset_variables(own.resolver)


def check_written_settings(resolver: Resolver, plugin: Plugin) -> Iterator[Finding]:
    """Check what is written for a plugin whose definition is not at hand."""
    try:
        resolved = resolver.plugin(replace(plugin, problem=None))
        yield from _check_values(resolved, str(plugin), None)
    except ConfigurationError as error:
        yield Finding("error", "setting", error.problem)


def unset_variables(resolver: Resolver) -> list[Finding]:
    """Those of the settings that have been resolved so far."""
    return [Finding("warning", "unset-variable", problem) for problem in resolver.warnings]


def _check_in(resolver: Resolver, usage: Usage, plugin: Plugin) -> Iterator[Finding]:
    resolved, level = resolver.plugin(plugin), usage.level(plugin)
    if plugin.type is PluginType.MAPPERS:  # Only ever run with a mapping's config.
        for name in plugin.mappings:
            mapped = resolver.mapping(PluginMapping(name, plugin), resolved)
            yield from _check_values(mapped, f"mapping '{name}'", level)
        return
    is_template = usage.is_template(plugin)
    faults = list(_check_values(resolved, str(plugin), None if is_template else level))
    yield from faults
    all_fit = all(fault.code != "setting" for fault in faults)
    if plugin.type is PluginType.LOADERS and all_fit and not is_template:
        yield from _check_appending(resolved)
    if plugin.type is PluginType.EXTRACTORS:
        yield from check_overruled_patterns(resolved)
    if faults:
        return
    for command in usage.commands(plugin):
        try:
            command_arguments(plugin, command, resolved.process_variables())
        except ConfigurationError as error:
            yield Finding("error", "unset-variable", error.problem)


def _check_values(resolved: ResolvedPlugin, subject: str, level: Level | None) -> Iterator[Finding]:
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
    if level:
        yield from _check_required(resolved, given, subject, level)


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
