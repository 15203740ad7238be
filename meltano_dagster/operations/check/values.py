"""Whether a plugin's settings fit their kinds, and the required ones are there."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.operations.check.findings import Finding, Level
from meltano_dagster.project.keys import flatten
from meltano_dagster.settings.resolved import ResolvedPlugin
from meltano_dagster.settings.values import Value

_MOST_GROUPS_SHOWN = 3


def check_values(resolved: ResolvedPlugin, subject: str, level: Level | None) -> Iterator[Finding]:
    """`level` is that of missing settings."""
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
    """Any one group of `settings_group_validation` suffices."""
    given.update(name[:i] for name in list(given) for i, mark in enumerate(name) if mark == ".")
    gaps = {
        tuple(name for name in group if name not in given): len(group)
        for group in resolved.plugin.required_groups
    }
    if gaps and all(gaps):
        # First the group that the user has begun to fill in, then the one that takes least.
        ranked = sorted(gaps, key=lambda gap: (len(gap) - gaps[gap], len(gap)))
        yield Finding(level, "missing-setting", _missing(resolved, subject, ranked))


def _is_given(value: Value) -> bool:
    if value.source is None:
        return False
    written: Any = value.source.value
    if value.value in (None, ""):
        # Written as empty on purpose, or told by the plugin before it in a pipeline.
        is_told = isinstance(written, str) and "MELTANO_EXTRACT" in written
        return value.source.store.is_expanded and (written == "" or is_told)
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
