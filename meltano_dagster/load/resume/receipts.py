"""Receipts of rows: each bookmark is saved with a few rows that its table must go on holding.

This is their check before a load. `issuing.py` writes them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from msgspec.structs import replace

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.errors import Problem
from meltano_dagster.load.guards import earlier_rows
from meltano_dagster.load.guards.earlier_rows import Finding
from meltano_dagster.load.plan.lineage import tables_of_a_database
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.stored.memory import LoadMemory, Receipt, remember
from meltano_dagster.refusals import Refusal, listed
from meltano_dagster.singer.state import State, bookmark_of, is_position
from meltano_dagster.singer.state_policy import StatePolicy

_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def bookmark_digest(route: StreamRoute, state: State) -> str | None:
    """What ties a receipt to a stream's bookmark. None if the stream has none of its own."""
    bookmark = bookmark_of(state, route.id, route.stream.name, route.sent_as)
    if not is_position(bookmark):
        return None
    return hashlib.sha256(_encode(bookmark).encode()).hexdigest()[:16]


def check_receipts(
    resumption: Resumption, inspector: Inspector
) -> tuple[list[Finding], list[Refusal]]:
    """What was found of the streams that rest on their earlier rows, and the refusals."""
    policy, counts = resumption.policy, resumption.context.reports_assets
    state = policy.resumed_next(policy.stored)
    wanted = [
        (route, name, _receipt_for(resumption.memory, route, name, state))
        for route in _routes_to_check(resumption)
        for name in route.loaded_as
    ]
    if wanted:
        inspector.prepare_for(earlier_rows.keyed_rows(name, each) for _, name, each in wanted)
    findings = [earlier_rows.find(inspector, *each, counts=counts) for each in wanted]
    _note_doubts(resumption, findings)
    doubling = earlier_rows.doubling_refusals(findings, policy.resync)
    findings = _of_resuming(resumption, findings)
    return findings, [*doubling, *earlier_rows.gap_refusals(resumption.plan, findings)]


def _routes_to_check(resumption: Resumption) -> list[StreamRoute]:
    """Those that may resume or be doubled, and any whose new rows could hide that old ones went."""
    plan, routes, receipts = resumption.plan, resumption.part.routes, resumption.memory.receipts
    relying = resumption.resuming(resumption.policy) | resumption.policy.resync
    may_hide = bool(receipts) and not plan.moves_bookmarks
    if not (relying or may_hide):
        return []
    if plan.selection is None:
        return list(map(routes.uncatalogued, sorted({*relying, *receipts} - {ALL_STREAMS})))
    if may_hide or relying >= routes.by_id.keys():
        return list(routes)
    # Any other stream may be a child, which resumes from its parent's bookmark.
    read_in_full = tables_of_a_database(plan.selection) - relying
    return [route for route in routes if route.id not in read_in_full]


def _receipt_for(memory: LoadMemory, route: StreamRoute, name: str, state: State) -> Receipt | None:
    """The receipt of the bookmark that a stream has in a state, for one of its loaded names."""
    is_first = name == route.loaded_as[0]  # A new alias is a move, and a new copy is not.
    receipts = memory.receipts.get(name, memory.receipts.get(route.sent_as) if is_first else None)
    if not receipts:
        return None
    digest = bookmark_digest(route, state)
    own = [receipt for receipt in receipts if digest and receipt.bookmark == digest]
    if own:
        return min(own, key=lambda receipt: receipt.place.is_other_than(route.place(name)))
    return next((receipt for receipt in receipts if receipt.bookmark is None), None)


def _note_doubts(resumption: Resumption, findings: Sequence[Finding]) -> None:
    """Remember the tables that have lost their rows, before any load can put a few of them back."""
    broken = [each.receipt for each in findings if each.gap and not each.has_moved]

    def doubted(receipt: Receipt) -> Receipt:
        return replace(receipt, is_in_doubt=True) if receipt in broken else receipt

    def with_doubts(memory: LoadMemory) -> LoadMemory:
        receipts = {name: tuple(map(doubted, its)) for name, its in memory.receipts.items()}
        return replace(memory, receipts=receipts)

    if any(broken):
        remember(resumption.context.workspace.storage.ledger, resumption.plan.state_id, with_doubts)


def _of_resuming(resumption: Resumption, findings: list[Finding]) -> list[Finding]:
    request, policy = resumption.plan.request, resumption.policy
    if request.options.accept_destination:
        return []
    if request.pair.loader.annotations.emptied_tables:
        findings = [each for each in findings if not each.route.is_emptied_on_purpose(each.name)]
    resuming = resumption.resuming(policy)
    if ALL_STREAMS in resuming:
        return findings
    doubted = {each.route.id for each in findings if each.gap or each.has_moved}
    if resuming and doubted - resuming:
        # It may resume from its parent's bookmark, which takes time to find out.
        resuming = resumption.resuming(resumption.with_lineage(policy))
    return [each for each in findings if each.route.id in resuming]


def refilling_missing_tables(resumption: Resumption, findings: Sequence[Finding]) -> StatePolicy:
    """The policy with a resync of each stream that has a bookmark, no receipt and no rows.

    It may never have had any, so stopping could be a false alarm. But no row may be loaded twice.
    """
    context, plan, policy = resumption.context, resumption.plan, resumption.policy
    gaps = {each.route.id: each.gap for each in findings if each.gap}
    if gaps and _are_surely_missing(plan, findings):
        policy = resumption.with_lineage(policy)
        refilled = {id_: gaps.pop(id_) for id_ in sorted(policy.resyncable_apart(frozenset(gaps)))}
        if refilled:
            message = "These streams have a bookmark, but have no table, so this run resyncs them:"
            context.warn(Problem(message + listed(refilled), code="table-refilled"))
            policy = replace(policy, resync=policy.resync.union(refilled))
    if gaps:
        reason = (
            "These streams resume from a bookmark, but seem to have no table. If they had rows "
            "before it, those are not loaded again:"
        )
        warning = Refusal("table-missing", reason, gaps, [earlier_rows.reloading(plan, gaps)])
        context.warn(worded(warning, plan.request, context.workspace))
    return policy


def _are_surely_missing(plan: LoadPlan, findings: Sequence[Finding]) -> bool:
    """Whether tables that seem to be missing cannot be there, with rows, under other names."""
    if not (plan.takes_catalog and plan.pipeline.knows_names):
        return False
    lacking = [each for each in findings if each.gap]
    # A tap that lists `db-public-users` as `users` may send it as `public_users`.
    is_plain = all(each.route.stream.name == each.route.id for each in lacking)
    has_found_any = any(table.exists for each in findings for table in each.tables)
    is_certain = all(table.is_certain for each in lacking for table in each.tables)
    has_log = any(each.route.stream.is_log_based for each in findings)
    return (is_plain or has_found_any) and is_certain and not has_log
