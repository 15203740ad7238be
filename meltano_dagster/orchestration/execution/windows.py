"""How a partitioned run's window of time is passed to an extractor, or to dbt.

A plugin that is not told its window loads everything, and that must not mark one partition as done.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping
from typing import Any

import dagster as dg

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.orchestration.execution.overrides import Overrides, is_unknown_setting
from meltano_dagster.orchestration.internals import has_time
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.workspace import Workspace


def window_settings(
    context: dg.OpExecutionContext, extractor: Plugin, overrides: Overrides, workspace: Workspace
) -> dict[str, Any]:
    """The settings that give an extractor the run's window, by its `backfill` annotation.

    Without that there are none, and what `MeltanoResource.run` was given must hold the partition.
    """
    if not (context.has_partition_key or context.has_partition_key_range):
        raise ConfigurationError(
            f"The assets of the {extractor} are partitioned, and this run has no partition.",
            "Choose one, or a range of them.",
            code="no-partition",
        )
    of_assets = context.assets_def.partitions_def if context.has_assets_def else None
    is_only_time = isinstance(_partitions(context), dg.TimeWindowPartitionsDefinition)
    window = _time_window(context)
    passed, settings = overrides.passed_to(extractor, workspace), {}
    if window and (backfill := extractor.annotations.backfill):
        bounds = {backfill.start_setting: window.start, backfill.end_setting: window.end}
        for name, moment in bounds.items():
            if of_assets:
                _refuse_unknown_setting(workspace, extractor, name)
            # `run` may give a bound itself, in the form that its tap wants.
            default = f"{_in_utc(moment):%Y-%m-%dT%H:%M:%SZ}"
            settings[name] = passed.get(("settings", extractor.name, name), default)
    elif window and not _may_hold(passed, window, partition_keys(context), overrides, workspace):
        raise _not_told(extractor)
    # Any value may stand for a partition of another kind, even a customer's token.
    if not (is_only_time or passed):
        raise _not_told(extractor)
    return settings


def describe_window(context: dg.OpExecutionContext) -> str:
    first, last = context.partition_key_range
    keys = f"partition {first}" if first == last else f"partitions {first} to {last}"
    window = _time_window(context)
    bounds = ", from {} until {}".format(*dbt_variables(window).values()) if window else ""
    return f"Loading the {keys}{bounds}. No state is read or saved."


def _partitions(context: dg.OpExecutionContext) -> dg.PartitionsDefinition[Any] | None:
    of_assets = context.assets_def.partitions_def if context.has_assets_def else None
    return of_assets or context.job_def.partitions_def


def _time_window(context: dg.OpExecutionContext) -> dg.TimeWindow | None:
    return context.partition_time_window if has_time(_partitions(context)) else None


def partition_keys(context: dg.OpExecutionContext) -> set[str]:
    """The run's partition key, or the first and last of its range."""
    if context.has_partition_key:
        return {context.partition_key}
    return set(context.partition_key_range) if context.has_partition_key_range else set()


def dbt_arguments(window: dg.TimeWindow) -> list[str]:
    """The window for microbatch models. dbt takes it as UTC, and refuses a time zone."""
    start, end = (f"{_in_utc(moment):%Y-%m-%d %H:%M:%S}" for moment in (window.start, window.end))
    return ["--event-time-start", start, "--event-time-end", end]


def dbt_variables(window: dg.TimeWindow) -> dict[str, str]:
    """The window for other models, written as dbt writes the bounds of a batch."""
    return {"window_start": str(_in_utc(window.start)), "window_end": str(_in_utc(window.end))}


def _may_hold(
    passed: Mapping[tuple[str, ...], Any],
    window: dg.TimeWindow,
    keys: set[str],
    overrides: Overrides,
    workspace: Workspace,
) -> bool:
    """Whether a value has a partition's key, a year near it, a short date or seconds since 1970."""
    years = range(window.start.year - 1, window.end.year + 2)
    dates = [*map(str, years), r"\d\d?[-/.]\w{1,3}[-/.]\d\d", f"{window.start:%y%m%d}", r"\d{9}"]
    secret = overrides.secret_paths(workspace)  # A token may have such digits by chance.
    return any(
        any(key in str(value) for key in keys)
        or (path not in secret and re.search("|".join(dates), str(value)))
        for path, value in passed.items()
    )


def _refuse_unknown_setting(workspace: Workspace, extractor: Plugin, name: str) -> None:
    if is_unknown_setting(workspace, extractor, name):
        raise ConfigurationError(
            f"The {extractor} declares no setting '{name}', so it may ignore its window.",
            "Correct the `backfill` annotation. If the tap does have that setting, declare it "
            "under the plugin's `settings`.",
            extractor.location,
            code="window-not-passed",
        )


def _not_told(extractor: Plugin) -> ConfigurationError:
    return ConfigurationError(
        f"The assets of the {extractor} are partitioned, but nothing tells it which "
        "partition to load.",
        "For windows of time, name its start and end settings in its `backfill` "
        "annotation. Or pass the partition yourself: `meltano.run(context, settings=...)`.",
        extractor.location,
        code="window-not-passed",
    )


def _in_utc(moment: dt.datetime) -> dt.datetime:
    return moment.astimezone(dt.timezone.utc)
