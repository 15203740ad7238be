"""A partitioned job that loads one window of time, and leaves incremental state alone."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from dataclasses import replace
from zoneinfo import ZoneInfo

import dagster as dg

from meltano_dagster.orchestration.jobs import JobBuilder, Task
from meltano_dagster.orchestration.launch import Launch
from meltano_dagster.orchestration.load_events import AssetEvent
from meltano_dagster.orchestration.step import op_context
from meltano_dagster.project.annotations import Backfill
from meltano_dagster.project.intervals import PRESETS
from meltano_dagster.runtime.pairs import PlannedPair


def backfill_job(
    builder: JobBuilder, name: str, planned: PlannedPair, backfill: Backfill
) -> dg.JobDefinition:
    extractor = planned.extractor

    def load_window(launch: Launch) -> Iterator[AssetEvent]:
        window = op_context(launch.context).partition_time_window
        bounds = {
            backfill.start_setting: _as_setting(window.start),
            backfill.end_setting: _as_setting(window.end),
        }
        pair = planned.pair(builder.scope.project, launch.mappings.get(extractor.name))
        windowed = replace(launch, workspace=launch.workspace.with_settings(extractor.name, bounds))
        # A full refresh also passes over a file that the `state` extra names.
        return windowed.load(pair, None, full_refresh=True)

    label = f"{extractor.name} {planned.loader.name}"
    return builder.chain(
        name,
        f"One {backfill.cadence} window, which neither reads nor writes state",
        lambda: [Task(label, load_window, extractor.annotations)],
        extractor.annotations,
        extractor.location,
        schedule=planned.schedule,
        partitions_def=_partitions(backfill, extractor.annotations.timezone or "UTC"),
    )


def _partitions(backfill: Backfill, timezone: str) -> dg.TimeWindowPartitionsDefinition:
    start = backfill.start
    if start.tzinfo:
        start = start.astimezone(ZoneInfo(timezone)).replace(tzinfo=None)
    # Dagster leaves out a window that is under way at the start, and with it the first rows.
    start = start.replace(
        day=1 if backfill.cadence == "monthly" else start.day,
        hour=start.hour if backfill.cadence == "hourly" else 0,
        minute=0,
        second=0,
        microsecond=0,
    )
    return dg.TimeWindowPartitionsDefinition(
        start=start,
        cron_schedule=(
            f"0 0 * * {start:%w}"
            if backfill.cadence == "weekly"
            else PRESETS[f"@{backfill.cadence}"]
        ),
        fmt="%Y-%m-%d-%H:%M" if backfill.cadence == "hourly" else "%Y-%m-%d",
        timezone=timezone,
    )


def _as_setting(moment: dt.datetime) -> str:
    return moment.astimezone(dt.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
