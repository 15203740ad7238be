"""Sensors that start a job when another succeeds, or when files arrive."""

import glob
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import dagster as dg

from meltano_dagster.errors import Problem, suggest
from meltano_dagster.orchestration.faults import report
from meltano_dagster.orchestration.schedules import unfinished_runs
from meltano_dagster.project.entries import Job
from meltano_dagster.project.job_order import endless_circle


def after_sensor(
    name: str, job: Job, jobs: Mapping[str, Job], built: Mapping[str, Sequence[dg.JobDefinition]]
) -> dg.SensorDefinition | None:
    """`built` has, for each Meltano job, its own definition and then those of its schedules."""
    for other in job.annotations.after:
        if other not in jobs:
            message = f"The job '{job.name}' is to run after '{other}', which is no job."
            report(Problem(message, suggest(other, jobs), job.location))
    if circle := endless_circle(job, jobs):
        report(circle)
        return None
    watched = [each for other in job.annotations.after for each in built.get(other, ())]
    if not watched:
        return None

    @dg.run_status_sensor(
        name=name,
        run_status=dg.DagsterRunStatus.SUCCESS,
        monitored_jobs=watched,
        request_job=built[job.name][0],
        description=f"Starts `{job.name}` when `{'` or `'.join(job.annotations.after)}` succeeds.",
    )
    def sensor(context: dg.RunStatusSensorContext) -> dg.RunRequest:
        return dg.RunRequest(run_key=context.dagster_run.run_id)

    return sensor


def files_sensor(name: str, job: Job, target: dg.JobDefinition, root: Path) -> dg.SensorDefinition:
    patterns = job.annotations.on_files
    listed = "` or `".join(patterns)

    @dg.sensor(
        name=name,
        job=target,
        description=f"Starts `{job.name}` when a file in `{listed}` is new or changed.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        present = set(_versions(root, patterns))
        arrived = present - set((context.cursor or "").split())
        if arrived and unfinished_runs(context.instance, target.name):
            return dg.SkipReason("Files have arrived, and wait for the last run to end.")
        context.update_cursor(" ".join(sorted(present)))
        return dg.RunRequest() if arrived else dg.SkipReason("No file is new or changed.")

    return sensor


def _versions(root: Path, patterns: Sequence[str]) -> Iterator[str]:
    """A digest for each file, since one that is moved into place may be older than the last."""
    for pattern in patterns:
        for name in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            with suppress(FileNotFoundError):
                if (path := root / name).is_file():
                    version = f"{name} {path.stat().st_size} {path.stat().st_mtime_ns}"
                    yield hashlib.sha256(os.fsencode(version)).hexdigest()[:16]
