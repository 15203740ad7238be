"""Recording a run: from what it reports and raises, to the result that is stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

from msgspec.structs import replace

from meltano_dagster.dbt.commands import TransformBlock, runs_dbt
from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    Problem,
    StateLockedError,
)
from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.project.blocks import CommandBlock, Pair
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import OnResult, RunContext
from meltano_dagster.runtime.events import Event, LoadEnded, Notice
from meltano_dagster.runtime.installing import installed_version
from meltano_dagster.runtime.results import (
    Finding,
    LoadResult,
    Origin,
    Result,
    record,
    store,
    under_way,
)
from meltano_dagster.runtime.workspace import Workspace

_MOST_WARNINGS = 20


@contextmanager
def recorded_load(context: RunContext, request: LoadRequest) -> Iterator[RunContext]:
    """A context for a load, whose result is recorded when the block ends, well or not."""
    parts: list[LoadEnded] = []
    warnings: list[Notice] = []

    def overhear(event: Event) -> None:
        if isinstance(event, LoadEnded):
            parts.append(event)
        elif isinstance(event, Notice) and event.level in ("warning", "error"):
            warnings.append(event)

    # Only Dagster shows columns and versions, which may take longer than all of an empty run.
    has_assets = context.reports_assets or context.workspace.prepared_directory.is_dir()
    context = replace(context, overhearer=overhear, reports_assets=has_assets)
    try:
        yield context
    except StateLockedError:
        raise  # The run that holds the lock has the last word.
    except MeltanoDagsterError as error:
        errors = findings_of(context, request, error)
        record(context, _load_result(context, request, parts, errors, warnings))
        raise
    record(context, _load_result(context, request, parts, (), warnings))


@contextmanager
def results_held_for_dbt(blocks: Sequence[object]) -> Iterator[OnResult | None]:
    """What stores the results of a command with dbt, and has the sensor wait for the last of them.

    If Dagster heard of a load while dbt was still building on it, automation would build too.
    """
    is_held = False

    def hold(context: RunContext, result: Result) -> None:
        nonlocal is_held
        if not (is_held or (isinstance(result, LoadResult) and result.errors)):
            with suppress(MeltanoDagsterError):  # `store` tells of it.
                lock = under_way(context.workspace.storage, result.origin.run_id)
                is_held = locks.enter_context(lock)
        store(context, result)

    with ExitStack() as locks:
        yield hold if len(blocks) > 1 and any(map(_is_dbt, blocks)) else None


def _is_dbt(block: object) -> bool:
    if isinstance(block, CommandBlock):
        return runs_dbt(block.plugin, block.command)
    return isinstance(block, TransformBlock)


def findings_of(
    context: RunContext, request: LoadRequest, error: MeltanoDagsterError
) -> tuple[Finding, ...]:
    if isinstance(error, RefusedError):
        return tuple(finding_of(context, request, refusal) for refusal in error.refusals)
    return (_masked(context, error.problem),)


def finding_of(context: RunContext, request: LoadRequest, refusal: Refusal) -> Finding:
    problem = worded(refusal, replace(request, launchpad=None), context.workspace)
    return _masked(context, problem, tuple(refusal.streams))


def _masked(context: RunContext, problem: Problem, streams: tuple[str, ...] = ()) -> Finding:
    mask = context.masker.mask
    message = mask(str(replace(problem, hint=None)))
    return Finding(problem.code or "failed", message, problem.hint and mask(problem.hint), streams)


def _load_result(
    context: RunContext,
    request: LoadRequest,
    parts: Sequence[LoadEnded],
    errors: tuple[Finding, ...],
    warnings: Sequence[Notice],
) -> LoadResult:
    pair = request.pair
    return LoadResult(
        Origin.of(context),
        pair.extractor.name,
        pair.loader.name,
        request.state_id,
        kind=_kind_of(context.workspace, request),
        subset=_subset_of(request, parts),
        shard=request.shard.index if request.shard else None,
        is_refresh=request.options.full_refresh,
        resynced=tuple(sorted(request.resync)),
        versions=_versions(context, pair) if context.reports_assets else {},
        parts=tuple(parts),
        errors=errors,
        drift=tuple(finding_of(context, request, each) for each in _drift(pair, parts)),
        warnings=tuple(warnings[:_MOST_WARNINGS]),
    )


def _subset_of(request: LoadRequest, parts: Sequence[LoadEnded]) -> tuple[str, ...] | None:
    if request.streams is not None:
        return tuple(sorted(request.streams))
    sent = sorted(name for part in parts for name in part.streams)
    return tuple(sent) if request.is_narrowed and sent else None


def _versions(context: RunContext, pair: Pair) -> dict[str, str | None]:
    plugins = {"extractor": pair.extractor, "loader": pair.loader}
    return {role: installed_version(context.workspace, each) for role, each in plugins.items()}


def _kind_of(workspace: Workspace, request: LoadRequest) -> Literal["usual", "one-off", "window"]:
    if request.window is not None:
        return "window"
    if request.kind != "one-off":
        return "usual"
    with suppress(ConfigurationError):
        pipeline = Pipeline.resolve(workspace.resolver, request.pair)
        # A branch deployment has assets of its own.
        if one_off_of(workspace, replace(request, branch=None), pipeline) is None:
            return "usual"
    return "one-off"


def _drift(pair: Pair, parts: Sequence[LoadEnded]) -> Iterator[Refusal]:
    accept = [Remedy("To accept them", "accept")]
    if "discover" not in pair.extractor.capabilities:  # Only a load shows what it now sends.
        accept = [Remedy("To accept them", "run", options={"accept_changes": True})]
    if changed := _changes(parts, by_loader=False):
        yield Refusal("source-changed", "These changes have not been accepted:", changed, accept)
    if altered := _changes(parts, by_loader=True):
        reason = "The loader does not store these columns as it is sent them:"
        yield Refusal("column-altered", reason, altered, accept)


def _changes(parts: Sequence[LoadEnded], *, by_loader: bool) -> dict[str, str]:
    changes = (part.changes(by_loader=by_loader) for part in parts)
    return {name: " ".join(found) for each in changes for name, found in each.items()}
