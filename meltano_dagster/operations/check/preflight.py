"""The whole of `check`, with its checks of jobs, schedules, annotations and pairs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from msgspec.structs import replace

from meltano_dagster.dbt.commands import transformer_of
from meltano_dagster.errors import ConfigurationError, Location, Problem, StorageError
from meltano_dagster.operations.check.catalogs import check_catalogs
from meltano_dagster.operations.check.dbt_sources import check_dbt_sources
from meltano_dagster.operations.check.findings import LEVELS, Finding, Level, Usage
from meltano_dagster.operations.check.plugins import check_pins, check_plugin, obstacle_in
from meltano_dagster.operations.check.settings import unset_variables
from meltano_dagster.operations.check.slots import check_slots
from meltano_dagster.operations.check.written_secrets import check_written_secrets
from meltano_dagster.operations.options import run_options
from meltano_dagster.operations.prepare import pairs_with_state
from meltano_dagster.operations.prepared import read_prepared
from meltano_dagster.project import intervals
from meltano_dagster.project.annotations import AUTOMATIONS
from meltano_dagster.project.blocks import scan_blocks
from meltano_dagster.project.entries import Job, Schedule, endless_circle
from meltano_dagster.project.pairs import PlannedPair, missing_loaders, plan_pairs
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject, find_mapping
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace


def check_project(
    context: RunContext, is_cron: intervals.IsCron, *, discover: bool = True
) -> list[Finding]:
    """Check the project in the active environment. Errors come first, in the order of the files."""
    workspace, project = context.workspace, context.workspace.project
    pairs, usage = _planned_pairs(workspace, reads_state=discover), Usage(project)
    by_plugin = {each: list(check_plugin(workspace, usage, each)) for each in project.plugins}
    obstacles = {each: why for each, own in by_plugin.items() if (why := obstacle_in(own))}
    incomplete = {
        p for p, own in by_plugin.items() if any(f.code == "missing-setting" for f in own)
    }
    findings = [
        *(Finding("warning", "project", problem) for problem in project.warnings),
        *_look_up("project's settings", None, "setting", workspace.retention),
        *_check_references(project, is_cron),
        *_unsettled_mappings(project, pairs),
        *(Finding("warning", "no-loader", problem) for problem in missing_loaders(project, pairs)),
        *check_written_secrets(project),
        *chain.from_iterable(by_plugin.values()),
        *unset_variables(workspace.resolver),
        *check_pins(project),
        *check_catalogs(context, obstacles, incomplete, discover=discover),
        *check_dbt_sources(context),
    ]
    if discover:
        findings += check_slots(context, {*obstacles, *incomplete})
    # Of a dollar sign in a password, one finding says enough.
    in_secrets = {f.problem.location for f in findings if f.code == "dollar-in-secret"}
    kept = {
        finding.problem: finding
        for finding in sorted(findings, key=lambda each: LEVELS.index(each.level), reverse=True)
        if not (_is_unset_variable(finding) and finding.problem.location in in_secrets)
    }
    return sorted(kept.values(), key=_place)


def _planned_pairs(workspace: Workspace, *, reads_state: bool) -> list[PlannedPair]:
    """The project's pairs, with those that have state: as stored, or as `prepare` found them."""
    project = workspace.project
    if reads_state and missing_loaders(project, plan_pairs(project)):
        with suppress(ConfigurationError, StorageError):
            return plan_pairs(project, pairs_with_state(workspace))
    return plan_pairs(project, read_prepared(workspace).with_state)


def _is_unset_variable(finding: Finding) -> bool:
    return (finding.level, finding.code) == ("warning", "unset-variable")


def _place(finding: Finding) -> tuple[int, bool, str, int]:
    location = finding.problem.location
    path, line = (str(location.path), location.line or 0) if location else ("", 0)
    return LEVELS.index(finding.level), location is None, path, line


def _check_references(project: MeltanoProject, is_cron: intervals.IsCron) -> Iterator[Finding]:
    """Whether jobs, schedules and annotations name things that the project has."""
    for job in project.jobs.values():
        yield from _check_job(project, job)
    for schedule in project.schedules.values():
        yield from _check_schedule(project, schedule, is_cron)
    for extractor in project.plugins_of(PluginType.EXTRACTORS):
        look = partial(
            _look_up, f"annotations of the {extractor}", extractor.location, "annotation"
        )
        for name in extractor.annotations.loaders or ():
            yield from look(partial(project.plugin, name, PluginType.LOADERS), "warning")
        for name in extractor.annotations.mappings or ():
            yield from look(partial(find_mapping, project, name))
        verify = extractor.annotations.verify
        if verify and not is_cron(intervals.cron_of(verify.cron) or verify.cron):
            message = f"The `verify` of the {extractor} has no cron that Dagster can keep."
            yield Finding("warning", "interval", Problem(message, None, extractor.location))
    for plugin in project.plugins:
        cron = plugin.annotations.automation
        if cron and cron not in AUTOMATIONS and not is_cron(cron):
            message = f"The automation '{cron}' of the {plugin} is no cron that Dagster can keep."
            yield Finding("warning", "interval", Problem(message, None, plugin.location))


def _check_job(project: MeltanoProject, job: Job) -> Iterator[Finding]:
    subject = f"job '{job.name}'"
    if not job.words:
        yield Finding("warning", "job", Problem(f"The {subject} has no tasks.", None, job.location))
    for block in scan_blocks(project, [job.name]):
        if isinstance(block, ConfigurationError):
            yield Finding("error", "job", _within(subject, job.location, block.problem))
    yield from _look_up(f"`env` of the {subject}", None, "job", partial(run_options, {}, job.env))
    if circle := endless_circle(job, project.jobs):
        yield Finding("warning", "annotation", circle)
    for name in job.annotations.after:
        look = partial(project.job, name)
        yield from _look_up(
            f"`after` of the {subject}", job.location, "annotation", look, "warning"
        )


def _check_schedule(
    project: MeltanoProject, schedule: Schedule, is_cron: intervals.IsCron
) -> Iterator[Finding]:
    subject = f"schedule '{schedule.name}'"
    if not intervals.is_interval(schedule.interval, is_cron):
        message = (
            f"'{schedule.interval}' of the {subject} is not an interval that Dagster can keep."
        )
        yield Finding("error", "interval", Problem(message, intervals.HINT, schedule.location))
    look = partial(_look_up, subject, schedule.location, "schedule")
    read_options = partial(run_options, {}, schedule.env, is_elt=not schedule.job)
    yield from _look_up(f"`env` of the {subject}", None, "schedule", read_options)
    if schedule.job:
        yield from look(partial(project.job, schedule.job))
        return
    yield from look(partial(project.plugin, schedule.extractor or "", PluginType.EXTRACTORS))
    yield from look(partial(project.plugin, schedule.loader or "", PluginType.LOADERS))
    if schedule.transform != "skip":
        yield from look(partial(transformer_of, project))


def _unsettled_mappings(project: MeltanoProject, pairs: Sequence[PlannedPair]) -> Iterator[Finding]:
    loaders: dict[str, list[str]] = {}
    for pair in pairs:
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
    text = problem.message
    is_name = text[:2].isupper() and text[:2].isalpha()
    message = f"In the {subject}: {text if is_name else text[0].lower() + text[1:]}"
    return replace(problem, message=message, location=location or problem.location)
