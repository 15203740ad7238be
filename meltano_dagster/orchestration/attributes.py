"""The attributes of Dagster's definitions that annotations give: owners, tags, policies and pools.

An annotation that Dagster would refuse is reported as a warning and left out, so that one slip
does not stop a whole code location loading.
"""

from __future__ import annotations

import datetime as dt
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import dagster as dg
from msgspec.structs import replace

from meltano_dagster.errors import Location, Problem
from meltano_dagster.masking.secrets import hide_url_secrets
from meltano_dagster.orchestration.internals import ran_with_target
from meltano_dagster.project.annotations import Annotations
from meltano_dagster.project.intervals import PRESETS
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import Notice

# Such as `dagster-k8s/config` and `dagster-celery/queue`, which mean nothing on an asset.
_EXECUTOR_TAG = "dagster-"
# The name of the definitions on which Dagster is asked whether it takes an annotation.
_TRIAL = "annotated"


class MeltanoProjectWarning(UserWarning):
    """A fault in the project, in spite of which its definitions load."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(str(Notice.of("warning", problem)))
        self.problem = problem


def report(problem: Problem) -> None:
    """Warn of a fault in the project while its definitions load."""
    warnings.warn(MeltanoProjectWarning(problem), stacklevel=1)


def report_fault(message: str, location: Location | None, hint: str | None = None) -> None:
    """The same, for a fault that only Dagster has with the project."""
    report(Problem(message, hint, location, code="definitions"))


def with_cause(heading: str, cause: object) -> str:
    """Markdown for a description, which shows the cause as it is."""
    lines = hide_url_secrets(str(cause)).splitlines()
    return "\n".join([f"**{heading}:**", "", *(f"    {line}" for line in lines)])


@contextmanager
def without_beta_warnings() -> Iterator[None]:
    """Silence Dagster's warnings about the beta features that we use, and the user did not."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)
        yield


def owners_and_tags(annotations: Annotations, location: Location | None) -> dict[str, Any]:
    """An asset's owners and tags. Dagster limits its kinds, and two are taken already."""
    tags = {k: v for k, v in annotations.tags.items() if not k.startswith(_EXECUTOR_TAG)}
    define = partial(dg.AssetSpec, kinds={"_tool", "_storage"})
    return _accepted(replace(annotations, tags=tags), location, define)


def job_owners_and_tags(annotations: Annotations, location: Location | None) -> dict[str, Any]:
    """The owners and tags of a job or a run, whose tags may hold any text, such as JSON."""
    return _accepted(
        annotations, location, lambda name, **given: dg.GraphDefinition(name).to_job(**given)
    )


def _accepted(
    annotations: Annotations, location: Location | None, define: Callable[..., object]
) -> dict[str, Any]:
    """The owners and tags that `define` takes. Each of the others is reported and left out."""
    is_accepted = partial(_is_accepted, location, define)
    kinds: dict[str, str] = {}
    tags: dict[str, str] = {}
    for key, value in annotations.tags.items():
        if is_accepted(tags={**kinds, key: value}):
            (kinds if key.startswith("dagster/kind/") else tags)[key] = value
    owners = [owner for owner in annotations.owners if is_accepted(owners=[owner])]
    return {"owners": owners or None, "tags": {**tags, **kinds}}


def _is_accepted(
    location: Location | None, define: Callable[..., object], **attributes: object
) -> bool:
    """Whether Dagster makes a definition with these attributes. If not, its reason is reported."""
    try:
        define(_TRIAL, **attributes)
    except dg.DagsterInvalidDefinitionError as error:
        reason = re.sub(rf" for \w+ '\S*{_TRIAL}\S*'", "", str(error))
        report_fault(f"Dagster refuses an annotation: {reason}", location)
        return False
    return True


def automation_condition(
    plugin: Plugin, annotations: Annotations | None = None
) -> dg.AutomationCondition[Any] | None:
    """The condition that a plugin's `automation` names, or that of one stream's `annotations`."""
    annotations = annotations or plugin.annotations
    if (automation := annotations.automation) is None:
        return None
    if automation in _CONDITIONS:
        return _CONDITIONS[automation]()
    if cron := dagster_cron(automation):
        return dg.AutomationCondition.on_cron(cron, annotations.timezone or "UTC")
    message = f"Dagster cannot keep the interval '{automation}' of the {plugin}."
    report_fault(message, plugin.location)
    return None


def _on_new_rows() -> dg.AutomationCondition[Any]:
    """`eager`, but a parent counts as updated only when its data version has changed.

    Unlike in `eager`, neither a build nor a request for one settles a change that comes after it,
    even if one tick sees both. Dagster keeps only the time of a parent's last update, so in such a
    tick the change is taken to have come with that.
    """
    condition = dg.AutomationCondition
    changed = condition.any_deps_match(condition.data_version_changed() & ~ran_with_target())
    # `since` orders two events of one tick only if no `&` or `|` has dropped their times.
    overtaken = condition.any_deps_match(condition.newly_updated()).since(condition.newly_updated())
    settled = (
        (condition.newly_updated() & ~overtaken)
        | (condition.newly_requested() & ~changed)
        | condition.initial_evaluation()
    )
    # Whether a stream has new rows is known only once it has loaded.
    streams = dg.AssetSelection.tag("dagster/kind/meltano", "")
    about_to_change = condition.any_deps_match(condition.will_be_requested()).ignore(streams)
    due = (condition.newly_missing() | changed).since(settled) | about_to_change
    return condition.eager().replace("SINCE", due).with_label("on_new_rows")


_CONDITIONS: Mapping[str, Callable[[], dg.AutomationCondition[Any]]] = {
    "eager": dg.AutomationCondition.eager,
    "on_missing": dg.AutomationCondition.on_missing,
    "on_new_rows": _on_new_rows,
}


def freshness_policy(annotations: Annotations) -> dg.FreshnessPolicy | None:
    if freshness := annotations.freshness:
        return dg.FreshnessPolicy.time_window(freshness.fail_after, freshness.warn_after)
    return None


def annotated_deps(annotations: Annotations) -> list[dg.AssetKey]:
    return [dg.AssetKey(parts) for parts in annotations.deps]


def step_options(*plugins: Plugin) -> dict[str, Any]:
    """The `pool` and `tags` of a step that runs these plugins. The first to say wins."""
    pooled = [plugin for plugin in plugins if plugin.annotations.pool]
    pool = pooled[0].annotations.pool if pooled else None
    for other in pooled:
        if other.annotations.pool != pool:
            message = (
                f"A step has one pool, so with the {pooled[0]} the {other} runs in '{pool}', "
                f"and not in '{other.annotations.pool}'."
            )
            report_fault(message, other.location, "Give both the same pool, or only one.")
    tags = {k: v for plugin in reversed(plugins) for k, v in _op_tags(plugin, pool).items()}
    return {"pool": pool, "tags": tags}


def executor_tags(*plugins: Plugin) -> dict[str, str]:
    """Those of these plugins' `tags` that say where to run, unless they disagree on one."""
    values: dict[str, set[str]] = defaultdict(set)
    for plugin in plugins:
        for key, value in plugin.annotations.tags.items():
            if key.startswith(_EXECUTOR_TAG):
                values[key].add(value)
    return {key: min(each) for key, each in values.items() if len(each) == 1}


def _op_tags(plugin: Plugin, pool: str | None) -> dict[str, Any]:
    def define(name: str, tags: Mapping[str, Any]) -> object:
        return dg.op(name=name, pool=pool, tags=tags)(lambda: None)

    tags = {**executor_tags(plugin), **plugin.annotations.op_tags}
    return {k: v for k, v in tags.items() if _is_accepted(plugin.location, define, tags={k: v})}


def stream_partitions(annotations: Annotations) -> dg.TimeWindowPartitionsDefinition | None:
    if (backfill := annotations.backfill) and backfill.partitioned:
        return time_partitions(backfill.cadence, backfill.start, annotations.timezone)
    return None


@cache
def time_partitions(
    cadence: str, start: dt.datetime, timezone: str | None
) -> dg.TimeWindowPartitionsDefinition:
    """Windows of one cadence, of which the first holds `start`."""
    timezone = timezone or "UTC"
    if start.tzinfo:
        start = start.astimezone(ZoneInfo(timezone)).replace(tzinfo=None)
    # Dagster leaves out a window that is under way at the start, and with it the first rows.
    start = start.replace(
        day=1 if cadence == "monthly" else start.day,
        hour=start.hour if cadence == "hourly" else 0,
        minute=0,
        second=0,
        microsecond=0,
    )
    return dg.TimeWindowPartitionsDefinition(
        start=start,
        cron_schedule=(f"0 0 * * {start:%w}" if cadence == "weekly" else PRESETS[f"@{cadence}"]),
        fmt="%Y-%m-%d-%H:%M" if cadence == "hourly" else "%Y-%m-%d",
        timezone=timezone,
    )


def retry_policy(annotations: Annotations) -> dg.RetryPolicy | None:
    if not annotations.retries:
        return None
    return dg.RetryPolicy(max_retries=annotations.retries, delay=annotations.retry_seconds or None)


@cache
def dagster_cron(cron: str) -> str | None:
    """The expression as Dagster takes it, or None if it takes no such thing."""
    cron = cron.lower().replace("?", "*")
    try:
        dg.ScheduleDefinition(name="trial", job_name="trial", cron_schedule=cron)
    except dg.DagsterInvalidDefinitionError:
        return None
    return cron


@cache
@without_beta_warnings()
def code_reference(location: Location | None) -> dict[str, Any]:
    if location is None:
        return {}
    reference = dg.LocalFileCodeReference(file_path=str(location.path), line_number=location.line)
    return {"dagster/code_references": dg.CodeReferencesMetadataValue(code_references=[reference])}
