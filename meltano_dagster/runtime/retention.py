"""Tidying up after a run: old logs, and old copies of state, go by the project's `retention`."""

from __future__ import annotations

from collections.abc import Callable

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, Problem
from meltano_dagster.runtime.logs import remove_logs_before
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.retention import Retention


def apply_retention(workspace: Workspace, state_id: str, warn: Callable[[Problem], None]) -> None:
    """A fault here is no fault of the run, so it is only a warning."""
    try:
        retention = retention_of(workspace)
        remove_logs_before(workspace.directory, retention.cutoff)
        workspace.storage.states.prune(state_id, retention)
    except MeltanoDagsterError as error:
        warn(Problem(f"Old history was not removed. {error}"))


def retention_of(workspace: Workspace) -> Retention:
    settings, given = workspace.resolver.settings, {}
    for name in ("days", "megabytes"):
        if (value := settings[f"retention.{name}"]) is None:
            continue
        if type(value) is not int or value < 1:
            raise ConfigurationError(
                f"`retention.{name}` must be a whole number of 1 or more.",
                "To keep everything, make it large.",
                settings.where(f"retention.{name}"),
            )
        given[name] = value
    return Retention(**given)
