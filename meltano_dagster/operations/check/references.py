"""Whether jobs, schedules and annotations name things that the project has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from meltano_dagster.dbt.commands import transformer_of
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.operations.check.findings import Finding, Level
from meltano_dagster.project import intervals
from meltano_dagster.project.blocks import scan_blocks
from meltano_dagster.project.entries import Job, Schedule, endless_circle
from meltano_dagster.project.pairs import plan_pairs
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject, find_mapping


def check_references(project: MeltanoProject) -> Iterator[Finding]:
    for job in project.jobs.values():
        yield from _check_job(project, job)
    for schedule in project.schedules.values():
        yield from _check_schedule(project, schedule)
    for extractor in project.plugins_of(PluginType.EXTRACTORS):
        look = partial(
            _look_up, f"annotations of the {extractor}", extractor.location, "annotation"
        )
        for name in extractor.annotations.loaders or ():
            yield from look(partial(project.plugin, name, PluginType.LOADERS), "warning")
        for name in extractor.annotations.mappings or ():
            yield from look(partial(find_mapping, project, name))
    yield from _unsettled_mappings(project)


def _check_job(project: MeltanoProject, job: Job) -> Iterator[Finding]:
    subject = f"job '{job.name}'"
    if not job.words:
        yield Finding("warning", "job", Problem(f"The {subject} has no tasks.", None, job.location))
    for block in scan_blocks(project, [job.name]):
        if isinstance(block, ConfigurationError):
            yield Finding("error", "job", _within(subject, job.location, block.problem))
    if circle := endless_circle(job, project.jobs):
        yield Finding("warning", "annotation", circle)
    for name in job.annotations.after:
        look = partial(project.job, name)
        yield from _look_up(
            f"`after` of the {subject}", job.location, "annotation", look, "warning"
        )


def _check_schedule(project: MeltanoProject, schedule: Schedule) -> Iterator[Finding]:
    subject = f"schedule '{schedule.name}'"
    if not intervals.is_interval(schedule.interval):
        message = f"'{schedule.interval}' of the {subject} is not an interval."
        yield Finding("error", "interval", Problem(message, intervals.HINT, schedule.location))
    look = partial(_look_up, subject, schedule.location, "schedule")
    if schedule.job:
        yield from look(partial(project.job, schedule.job))
        return
    yield from look(partial(project.plugin, schedule.extractor or "", PluginType.EXTRACTORS))
    yield from look(partial(project.plugin, schedule.loader or "", PluginType.LOADERS))
    if schedule.transform != "skip":
        yield from look(partial(transformer_of, project))


def _unsettled_mappings(project: MeltanoProject) -> Iterator[Finding]:
    loaders: dict[str, list[str]] = {}
    for pair in plan_pairs(project):
        if pair.mappings is None and project.mappings:
            loaders.setdefault(pair.extractor.name, []).append(f"'{pair.loader.name}'")
    for name, unsettled in loaders.items():
        problem = Problem(
            f"The project does not say which mappings go between '{name}' and "
            f"{' or '.join(unsettled)}, so Dagster will not launch the pair without a choice.",
            "List them under the extractor's `annotations: {dagster: {mappings: [...]}}`. "
            "An empty list means none.",
            project.plugin(name, PluginType.EXTRACTORS).location,
        )
        yield Finding("warning", "unsettled-mappings", problem)


def _look_up(
    subject: str,
    location: Location | None,
    code: str,
    find: Callable[[], object],
    level: Level = "error",
) -> Iterator[Finding]:
    try:
        find()
    except ConfigurationError as error:
        yield Finding(level, code, _within(subject, location, error.problem))


def _within(subject: str, location: Location | None, problem: Problem) -> Problem:
    message = f"In the {subject}: {problem.message[0].lower()}{problem.message[1:]}"
    return replace(problem, message=message, location=location)
