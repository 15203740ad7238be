"""The start of one part of a load: which streams may run, and from where, now that it is locked."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.load.capture.capture import log_refusals
from meltano_dagster.load.guards import earlier_rows, shared_tables
from meltano_dagster.load.guards.earlier_rows import Finding
from meltano_dagster.load.guards.stored_values import emptied_refusals
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part, unheld
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.resume.receipts import receipt_for
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.resume.settings_turn import limit_refusals, say_what_changed
from meltano_dagster.load.stored.memory import LoadMemory, recall, remember
from meltano_dagster.project.annotations import lists_table
from meltano_dagster.refusals import Refusal, listed
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.singer.state import State
from meltano_dagster.singer.state_policy import StatePolicy


@dataclass(frozen=True)
class Start:
    """A part that is ready to run, less the streams that its guards hold back."""

    part: Part
    resumption: Resumption
    policy: StatePolicy
    findings: Mapping[str, Finding]
    """By the loader's name for it, what was found of each stream that rests on earlier rows."""
    held: Sequence[Refusal]
    memory: LoadMemory


def checked_start(
    context: RunContext,
    plan: LoadPlan,
    resumption: Resumption,
    policy: StatePolicy,
    inspector: Inspector,
    source: SourceConnection,
) -> Start:
    """Put a part through the guards that need its state. This raises if no stream is left."""
    part = resumption.part
    memory = recall(context.workspace.storage.ledger, plan.state_id)
    held = log_refusals(context, plan, part, policy, source)
    with inspector.visit():
        findings = _findings(context, plan, resumption, policy, memory, inspector)
        held += _table_refusals(context, plan, part, memory, inspector)
    _note_doubts(context, plan, findings)
    held += earlier_rows.doubling_refusals(findings, policy.resync)
    findings = _of_resuming(plan, resumption, policy, findings)
    held += earlier_rows.gap_refusals(plan, findings)
    held += limit_refusals(plan, part, resumption.memory, _resuming(plan, resumption, policy))
    held += emptied_refusals(context.workspace, plan.pipeline, _resuming(plan, resumption, policy))

    if held:
        part = unheld(context, plan, part, held)
        resumption = replace(resumption, part=part)
        policy = resumption.policy(policy.stored)
        findings = [each for each in findings if each.route.id in part.routes.by_id]
    policy = _refilling_missing_tables(context, plan, resumption, policy, findings)
    policy = _reading_all_for_overwritten_tables(context, plan, resumption, policy)
    resumed = _resuming(plan, resumption, policy)
    say_what_changed(context, plan, resumption.turn, resumed)
    findings = [each for each in findings if each.route.id not in policy.resync]
    by_name = {each.name: each for each in findings if not policy.full_refresh}
    return Start(replace(part, resumed=resumed), resumption, policy, by_name, held, memory)


def given_state(context: RunContext, plan: LoadPlan, policy: StatePolicy) -> State:
    """The state for the extractor."""
    extractor, state = plan.request.pair.extractor, policy.given()
    if not policy.is_refresh:
        state = starting_state(context, plan.pipeline, state)
    if not state or "state" in extractor.capabilities:
        return state
    context.warn(
        Problem(
            f"There is state for the {extractor}, but it does not declare the `state` "
            "capability, so it starts from scratch.",
            "If it can resume, add `state` to its capabilities.",
            extractor.location,
            code="state-ignored",
        )
    )
    return {}


def starting_state(context: RunContext, pipeline: Pipeline, stored: State) -> State:
    """The file that the `state` extra names, or else what is stored."""
    name = pipeline.extractor.settings["_state"]
    if not name:
        return stored
    path = context.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))


def _resuming(plan: LoadPlan, resumption: Resumption, policy: StatePolicy) -> frozenset[str]:
    """The streams that are not read in full. An extractor that takes no state reads every row."""
    takes_state = "state" in plan.request.pair.extractor.capabilities
    return resumption.resuming(policy) if takes_state else frozenset()


def _findings(
    context: RunContext,
    plan: LoadPlan,
    resumption: Resumption,
    policy: StatePolicy,
    memory: LoadMemory,
    inspector: Inspector,
) -> list[Finding]:
    """Look at the part's tables, if a stream resumes or this run could hide that rows are gone."""
    part, resuming = resumption.part, _resuming(plan, resumption, policy)
    is_needed = resuming or policy.resync or (memory.receipts and not plan.moves_bookmarks)
    if not is_needed:
        return []
    routes = list(part.routes)
    if part.streams is None:
        names = {*resuming, *memory.receipts} - {ALL_STREAMS}
        routes = list(map(part.routes.uncatalogued, sorted(names)))
    state = policy.resumed_next(policy.stored)
    wanted = [
        (route, name, receipt_for(memory, route, name, state))
        for route in routes
        for name in route.loaded_as
    ]
    inspector.prepare_for(earlier_rows.keyed_rows(name, receipt) for _, name, receipt in wanted)
    return [earlier_rows.find(inspector, *each, counts=context.reports_assets) for each in wanted]


def _of_resuming(
    plan: LoadPlan, resumption: Resumption, policy: StatePolicy, findings: Sequence[Finding]
) -> list[Finding]:
    """The findings of the streams that rest on their earlier rows."""
    if plan.request.options.accept_destination:
        return []
    findings = [each for each in findings if not _is_emptied_on_purpose(each.route, each.name)]
    resuming = _resuming(plan, resumption, policy)
    if ALL_STREAMS in resuming:
        return findings
    doubted = (each for each in findings if each.gap or each.has_moved)
    if resuming and any(each.route.id not in resuming for each in doubted):
        # It may resume from its parent's bookmark, which takes time to find out.
        resuming = _resuming(plan, resumption, resumption.with_lineage(policy))
    return [each for each in findings if each.route.id in resuming]


def _is_emptied_on_purpose(route: StreamRoute, name: str) -> bool:
    globs = route.pipeline.pair.loader.annotations.emptied_tables
    return any(lists_table(globs, table) for table in (*route.place(name).tables, name))


def _note_doubts(context: RunContext, plan: LoadPlan, findings: Sequence[Finding]) -> None:
    """Remember the tables that have lost their rows, before any load can put a few of them back."""
    broken = [each.receipt for each in findings if each.gap and not each.has_moved]

    def with_doubts(memory: LoadMemory) -> LoadMemory:
        doubt = partial(msgspec.structs.replace, is_in_doubt=True)
        receipts = {
            name: tuple(doubt(each) if each in broken else each for each in its)
            for name, its in memory.receipts.items()
        }
        return msgspec.structs.replace(memory, receipts=receipts)

    if any(broken):
        remember(context.workspace.storage.ledger, plan.state_id, with_doubts)


def _table_refusals(
    context: RunContext, plan: LoadPlan, part: Part, memory: LoadMemory, inspector: Inspector
) -> list[Refusal]:
    """The refusals of tables with two sources. The tables that are free become this state ID's."""
    pipeline, running = plan.pipeline, part.routes.by_id
    if not pipeline.destination.family.is_known:  # The plan could not name the tables.
        with suppress(CannotLookError):
            return shared_tables.shared_by_streams(plan.routes, running, inspector.tables)
    tables = shared_tables.merged_tables(pipeline, plan.routes)
    known = set(memory.merged_tables)
    new = {table: id_ for table, id_ in tables.items() if table not in known and id_ in running}
    refusals = shared_tables.shared_by_extractors(context.workspace, pipeline, new)
    refused = {id_ for refusal in refusals for id_ in refusal.streams}
    taken = {table for table, id_ in new.items() if id_ not in refused}

    def with_tables(now: LoadMemory) -> LoadMemory:
        kept = tuple(sorted(taken | (tables.keys() & set(now.merged_tables))))
        return msgspec.structs.replace(
            now, extractor=pipeline.pair.extractor.name, merged_tables=kept
        )

    if plan.moves_bookmarks and (taken or known - tables.keys()):
        remember(context.workspace.storage.ledger, plan.state_id, with_tables)
    return refusals


def _refilling_missing_tables(
    context: RunContext,
    plan: LoadPlan,
    resumption: Resumption,
    policy: StatePolicy,
    findings: Sequence[Finding],
) -> StatePolicy:
    """The policy with a resync of each stream that has a bookmark, no receipt and no rows.

    It may never have had any, so stopping could be a false alarm. But no row may be loaded twice.
    """
    gaps = {each.route.id: each.gap for each in findings if each.gap}
    again: frozenset[str] = frozenset()
    if gaps and earlier_rows.can_reload_unasked(plan, findings):
        policy = resumption.with_lineage(policy)
        again = policy.resyncable_apart(frozenset(gaps))
    if again:
        lines = listed({id_: gap for id_, gap in gaps.items() if id_ in again})
        message = "These streams have a bookmark, but have no table, so this run resyncs them:"
        context.warn(Problem(message + lines, code="table-refilled"))
    others = {id_: gap for id_, gap in gaps.items() if id_ not in again}
    if others:
        reason = (
            "These streams resume from a bookmark, but seem to have no table. If they had rows "
            "before it, those are not loaded again:"
        )
        warning = Refusal("table-missing", reason, others, [earlier_rows.reloading(plan, others)])
        context.warn(worded(warning, plan.request, context.workspace))
    return replace(policy, resync=policy.resync | again)


def _reading_all_for_overwritten_tables(
    context: RunContext, plan: LoadPlan, resumption: Resumption, policy: StatePolicy
) -> StatePolicy:
    """The policy with a resync of each stream whose table the loader would replace."""
    resuming = _resuming(plan, resumption, policy)
    if not (resuming and plan.pipeline.destination.overwrites):
        return policy
    routes = resumption.part.routes
    replaced = _overwritten(list(routes) or list(map(routes.uncatalogued, resuming)))
    if not replaced:
        return policy
    context.inform(f"The {plan.request.pair.loader} replaces its tables, so it is sent every row.")
    if replaced >= policy.running:
        return replace(policy, full_refresh=True)
    return replace(resumption.with_lineage(policy), resync=policy.resync | replaced)


def _overwritten(routes: Collection[StreamRoute]) -> frozenset[str]:
    return frozenset(
        route.id
        for route in routes
        for name in route.loaded_as
        if route.pipeline.destination.family.overwrites(name)
        if not _is_emptied_on_purpose(route, name)
    )
