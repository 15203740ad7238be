"""Meltano's schedules, and the sensors that start a job after another or when files arrive."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import dagster as dg

from meltano_dagster.errors import suggest
from meltano_dagster.orchestration.attributes import (
    dagster_cron,
    job_owners_and_tags,
    report,
    report_fault,
)
from meltano_dagster.orchestration.definitions.jobs import SCHEDULE_TAG
from meltano_dagster.orchestration.definitions.ordered_job import is_partial
from meltano_dagster.orchestration.execution.dev_runs import unfinished_runs
from meltano_dagster.orchestration.execution.overrides import RESOURCE_KEY
from meltano_dagster.project import intervals
from meltano_dagster.project.entries import Job, Schedule, endless_circle
from meltano_dagster.project.plugin import Plugin


def usable_cron(schedule: Schedule) -> str | None:
    """A schedule's cron expression. None if it is run by hand, or Dagster cannot keep it."""
    cron = schedule.cron and dagster_cron(schedule.cron)
    if schedule.cron and not cron:
        message = (
            f"Dagster cannot keep the interval '{schedule.interval}' of the schedule "
            f"'{schedule.name}', so that is only a job."
        )
        report_fault(message, schedule.location, intervals.HINT)
    return cron


def build_schedule(
    name: str, schedule: Schedule, cron: str, job: dg.JobDefinition
) -> dg.ScheduleDefinition:
    tags = job_owners_and_tags(schedule.annotations, schedule.location)["tags"]
    request = dg.RunRequest(tags={**tags, SCHEDULE_TAG: schedule.name})
    return dg.ScheduleDefinition(
        name=name,
        job=job,
        cron_schedule=cron,
        execution_timezone=schedule.annotations.timezone or "UTC",
        execution_fn=_unless_still_going(job, request),
        description=f"The Meltano schedule '{schedule.name}'.",
        metadata={SCHEDULE_TAG: schedule.name},
    )


def verify_schedule(
    name: str, extractor: Plugin, job: dg.JobDefinition
) -> dg.ScheduleDefinition | None:
    """The schedule that the `verify` annotation asks for, if there is one that Dagster can keep."""
    wanted = extractor.annotations.verify
    if wanted is None:
        return None
    cron = dagster_cron(intervals.cron_of(wanted.cron) or wanted.cron)
    if cron is None:
        message = f"Dagster cannot keep the interval '{wanted.cron}' of the {extractor}."
        report_fault(message, extractor.location, "Give `verify` a cron expression.")
        return None
    options = {"repair": wanted.repair, "deleted": wanted.deleted}
    request = dg.RunRequest(run_config={"resources": {RESOURCE_KEY: {"config": options}}})
    return dg.ScheduleDefinition(
        name=name,
        job=job,
        cron_schedule=cron,
        execution_timezone=extractor.annotations.timezone or "UTC",
        execution_fn=_unless_still_going(job, request),
        description=f"The `verify` annotation of '{extractor.name}'.",
        default_status=dg.DefaultScheduleStatus.RUNNING,  # It has no other purpose.
    )


def _unless_still_going(
    job: dg.JobDefinition, request: dg.RunRequest
) -> Callable[[dg.ScheduleEvaluationContext], dg.RunRequest | dg.SkipReason]:
    """A schedule's tick, which is skipped while the last run is still going."""

    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        for run in unfinished_runs(context.instance, job.name):
            # Another schedule of the same job has its own `env`, and so its own work to do.
            if run.tags.get(SCHEDULE_TAG) in (None, request.tags.get(SCHEDULE_TAG)):
                return dg.SkipReason(f"The last run, {run.run_id}, is still going.")
        return request

    return tick


def after_sensor(
    name: str, job: Job, jobs: Mapping[str, Job], built: Mapping[str, Sequence[dg.JobDefinition]]
) -> dg.SensorDefinition | None:
    """The sensor that starts a job after others, or None if it could start nothing sound.

    `built` has, for each Meltano job, its own definition and then those of its schedules.
    """
    for other in job.annotations.after:
        if other not in jobs:
            message = f"The job '{job.name}' is to run after '{other}', which is no job."
            report_fault(message, job.location, suggest(other, jobs))
    if circle := endless_circle(job, jobs):
        report(circle)
        return None
    watched = {each.name: each for other in job.annotations.after for each in built.get(other, ())}
    if not watched:
        return None

    @dg.run_status_sensor(
        name=name,
        run_status=dg.DagsterRunStatus.SUCCESS,
        monitored_jobs=list(watched.values()),
        request_job=built[job.name][0],
        description=f"Starts '{job.name}' when {_either(job.annotations.after)} succeeds.",
    )
    def sensor(context: dg.RunStatusSensorContext) -> dg.RunRequest | dg.SkipReason:
        run = context.dagster_run
        # A re-execution selects what is missing, and so completes what its first run set out to do.
        first = context.instance.get_run_by_id(run.root_run_id or run.run_id) or run
        if is_partial(watched[run.job_name], first):
            return dg.SkipReason(f"The run {run.run_id} was of only a part of its job.")
        return dg.RunRequest(run_key=run.run_id)

    return sensor


def files_sensor(name: str, job: Job, target: dg.JobDefinition, root: Path) -> dg.SensorDefinition:
    patterns = job.annotations.on_files

    @dg.sensor(
        name=name,
        job=target,
        description=f"Starts '{job.name}' when a file in {_either(patterns)} is new or changed.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        present = set(_versions(root, patterns))
        arrived = present - set((context.cursor or "").split())
        if arrived and unfinished_runs(context.instance, target.name):
            return dg.SkipReason("Files have arrived, and wait for the last run to end.")
        context.update_cursor(" ".join(sorted(present)))
        return dg.RunRequest() if arrived else dg.SkipReason("No file is new or changed.")

    return sensor


def _either(names: Sequence[str]) -> str:
    """The names in quotes, since Dagster shows a sensor's description as plain text."""
    return " or ".join(f"'{name}'" for name in names)


def _versions(root: Path, patterns: Sequence[str]) -> Iterator[str]:
    """A digest of each file's name, size and time. One that has just arrived may be old."""
    for pattern in patterns:
        for name in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            with suppress(FileNotFoundError):
                if (path := root / name).is_file():
                    version = f"{name} {path.stat().st_size} {path.stat().st_mtime_ns}"
                    yield hashlib.sha256(os.fsencode(version)).hexdigest()[:16]
