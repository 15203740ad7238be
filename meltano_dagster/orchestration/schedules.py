"""Meltano's schedules, stopped until someone switches them on."""

import dagster as dg

from meltano_dagster.errors import Problem
from meltano_dagster.orchestration.attributes import dagster_cron, job_owners_and_tags
from meltano_dagster.orchestration.faults import report
from meltano_dagster.orchestration.jobs import SCHEDULE_TAG
from meltano_dagster.project import intervals
from meltano_dagster.project.entries import Schedule

_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]


def usable_cron(schedule: Schedule) -> str | None:
    """None for a schedule that is run by hand, or whose interval is reported as unsupported."""
    cron = schedule.cron and dagster_cron(schedule.cron)
    if schedule.cron and not cron:
        message = (
            f"Dagster cannot keep the interval '{schedule.interval}' of the schedule "
            f"'{schedule.name}', so that is only a job."
        )
        report(Problem(message, intervals.HINT, schedule.location))
    return cron


def build_schedule(
    name: str, schedule: Schedule, cron: str, job: dg.JobDefinition
) -> dg.ScheduleDefinition:
    tags = job_owners_and_tags(schedule.annotations, schedule.location)["tags"]

    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        for run in unfinished_runs(context.instance, job.name):
            # Another schedule of the same job has its own `env`, and so its own work to do.
            if run.tags.get(SCHEDULE_TAG, schedule.name) == schedule.name:
                return dg.SkipReason(f"The last run, {run.run_id}, is still going.")
        return dg.RunRequest(tags={**tags, SCHEDULE_TAG: schedule.name})

    return dg.ScheduleDefinition(
        name=name,
        job=job,
        cron_schedule=cron,
        execution_timezone=schedule.annotations.timezone or "UTC",
        execution_fn=tick,
        description=f"The Meltano schedule `{schedule.name}`.",
        metadata={SCHEDULE_TAG: schedule.name},
    )


def unfinished_runs(instance: dg.DagsterInstance, job_name: str) -> list[dg.DagsterRun]:
    return list(instance.get_runs(dg.RunsFilter(job_name=job_name, statuses=_UNFINISHED)))
