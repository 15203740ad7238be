"""The tables before a load: whose they are, what they hold, and which must be filled again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.errors import Problem
from meltano_dagster.load.guards import earlier_rows, shared_tables
from meltano_dagster.load.guards.earlier_rows import Finding
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.resume.receipts import receipt_for
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.stored.memory import LoadMemory, remember
from meltano_dagster.refusals import Refusal, listed
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state_policy import StatePolicy


def look_before(resumption: Resumption, inspector: Inspector) -> list[Finding]:
    """Look at the part's tables, if a stream resumes or this run could hide that rows are gone."""
    plan, part, memory = resumption.plan, resumption.part, resumption.memory
    policy, counts = resumption.policy, resumption.context.reports_assets
    resuming = resumption.resuming(policy)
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
    return [earlier_rows.find(inspector, *each, counts=counts) for each in wanted]


def of_resuming(resumption: Resumption, findings: Sequence[Finding]) -> list[Finding]:
    """The findings of the streams that rest on their earlier rows."""
    plan, policy = resumption.plan, resumption.policy
    if plan.request.options.accept_destination:
        return []
    findings = [each for each in findings if not each.route.is_emptied_on_purpose(each.name)]
    resuming = resumption.resuming(policy)
    if ALL_STREAMS in resuming:
        return findings
    doubted = (each for each in findings if each.gap or each.has_moved)
    if resuming and any(each.route.id not in resuming for each in doubted):
        # It may resume from its parent's bookmark, which takes time to find out.
        resuming = resumption.resuming(resumption.with_lineage(policy))
    return [each for each in findings if each.route.id in resuming]


def note_doubts(context: RunContext, plan: LoadPlan, findings: Sequence[Finding]) -> None:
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


def take_tables(resumption: Resumption, inspector: Inspector) -> list[Refusal]:
    """The refusals of tables with two sources. The tables that are free become this state ID's."""
    context, plan, part = resumption.context, resumption.plan, resumption.part
    pipeline, running = plan.pipeline, part.routes.by_id
    if not pipeline.destination.family.is_known:  # The plan could not name the tables.
        with suppress(CannotLookError):
            return shared_tables.shared_by_streams(plan.routes, running, inspector.tables)
    tables = shared_tables.merged_tables(pipeline, plan.routes)
    known = set(resumption.memory.merged_tables)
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


def refilling_missing_tables(resumption: Resumption, findings: Sequence[Finding]) -> StatePolicy:
    """The policy with a resync of each stream that has a bookmark, no receipt and no rows.

    It may never have had any, so stopping could be a false alarm. But no row may be loaded twice.
    """
    context, plan, policy = resumption.context, resumption.plan, resumption.policy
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
