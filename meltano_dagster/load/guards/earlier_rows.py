"""The guard of earlier rows: a stream resumes only if its table has the rows of its receipt."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from meltano_dagster.databases.inspector import (
    CannotLookError,
    Expectation,
    Inspector,
    TableStatus,
)
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.stored.memory import Receipt
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.singer.exact_json import dump_json, parse_json

_GO_ON = Remedy("To go on without those rows", "run", options={"accept_destination": True})
_MOVED_TOO = Remedy("If the tables have moved too", "run", options=_GO_ON.options)


class Finding(Struct, frozen=True):
    """What was found before a load, for one of the names under which the loader gets a stream."""

    route: StreamRoute
    name: str
    receipt: Receipt | None
    has_moved: bool
    """Whether the loader's settings put it in another place than the receipt's."""
    tables: Sequence[TableStatus] = ()
    missing: int = 0
    """How many of the receipt's rows are not there, or are older than they were."""
    gap: str | None = None
    """What shows that the table lacks rows which were loaded, or may have been."""
    unseen: str | None = None
    """Why no look could be made."""


def find(
    inspector: Inspector, route: StreamRoute, name: str, receipt: Receipt | None, *, counts: bool
) -> Finding:
    """Look at a name's tables, and for its receipt's rows. With `counts`, count their rows."""
    has_moved = receipt is not None and receipt.place.is_other_than(route.place(name))
    is_counted = receipt is not None and not keyed_rows(name, receipt).records
    try:
        tables = inspector.look(name, counts=counts or is_counted)
        is_filled = any(table.has_rows for table in tables)
        missing = count_missing(inspector, name, receipt) if receipt and is_filled else 0
    except CannotLookError as error:
        return Finding(route, name, receipt, has_moved, unseen=str(error))
    gap = _emptiness(tables, receipt.filled if receipt else None)
    if receipt and tables and not gap:
        gap = _shortfall(tables, receipt, missing, has_moved=has_moved)
    return Finding(route, name, receipt, has_moved, tables, missing, gap)


def _emptiness(tables: Sequence[TableStatus], filled: Collection[str] | None) -> str | None:
    """Which table has no rows, in words, unless the stream is known to have had none."""
    expected = [table for table in tables if table.output in (filled or ())]
    may_have_had_rows = filled is None or bool(filled)
    if may_have_had_rows and not (expected or any(table.has_rows for table in tables)):
        expected = list(tables)
    for table in expected:
        if not table.has_rows:
            return f"{table.table} {'is empty' if table.exists else 'does not exist'}"
    return None


def _shortfall(
    tables: Sequence[TableStatus], receipt: Receipt, missing: int, *, has_moved: bool
) -> str | None:
    # Any row may be erased from the table that was loaded. Any other must prove itself.
    needs_all = has_moved or receipt.is_in_doubt
    may_lack = receipt.erased if needs_all else max(len(receipt.rows) - 1, 1)
    keyed = keyed_rows(tables[0].output, receipt)
    if missing > may_lack:
        lacks = f"lacks {missing} of the {len(receipt.rows)} rows that were last loaded"
        older = ", or has older versions of them" if keyed.replication_key else ""
        return f"{tables[0].table} {lacks}{older}"
    # Rows that are named without their keys find a stale copy, but not a few newer rows alone.
    is_proven = keyed.records if receipt.is_in_doubt else receipt.key and receipt.rows
    if is_proven or not needs_all:
        return None
    for table in tables:
        had = (receipt.filled or {}).get(table.output, 0)
        if table.row_count is not None and not table.is_estimate and table.row_count < had:
            return f"{table.table} has {table.row_count:,} of at least {had:,} rows"
    return None


def count_missing(inspector: Inspector, name: str, receipt: Receipt) -> int:
    """How many of a receipt's rows a name's tables lack, or have only as they were before."""
    column, keyed = receipt.replication_key, keyed_rows(name, receipt)
    others = [parse_json(text) for text in receipt.rows if text not in keyed.records]
    missing = 0
    if column and others:
        missing += inspector.count_beyond(name, column, [dump_json(row[column]) for row in others])
    if keyed.records:
        missing += max((each.missing + each.outdated for each in inspector.check(keyed)), default=0)
    return missing


def keyed_rows(name: str, receipt: Receipt | None) -> Expectation:
    """Those of a receipt's rows that are named by their keys."""
    if not (receipt and receipt.key):
        return Expectation(name, (), 0, ())
    rows = [text for text in receipt.rows if parse_json(text).keys() >= set(receipt.key)]
    column = None if receipt.replication_key in receipt.key else receipt.replication_key
    return Expectation(name, receipt.key, len(rows), rows, replication_key=column)


def rows_found_before(
    routes: Iterable[StreamRoute], findings: Mapping[str, Finding]
) -> Iterator[Expectation]:
    """The tables that are looked at after a load, with the rows that must still be in them."""
    for route in routes:
        for name in route.loaded_as:
            yield keyed_rows(name, findings[name].receipt if name in findings else None)


def gap_refusals(plan: LoadPlan, findings: Sequence[Finding]) -> Iterator[Refusal]:
    """The refusals of streams that would resume without their earlier rows."""
    moved = [each for each in findings if each.has_moved]
    loaded = (each for each in findings if each.receipt and each.receipt.filled)
    if gone := {each.route.id: each.gap for each in loaded if each.gap and not each.has_moved}:
        yield rows_gone(plan, gone)
    if gaps := {each.route.id: each.gap for each in moved if each.gap}:
        reason = "These streams would resume there without their earlier rows:"
        remedies = reloading(plan, gaps), "If the change was a slip, undo it.", _GO_ON
        yield Refusal("destination-moved", f"{_move(plan, moved[0])} {reason}", gaps, remedies)
    if unseen := {each.route.id: each.unseen for each in moved if each.unseen}:
        reason = (
            f"{_move(plan, moved[0])} Whether these streams' earlier rows are there is not known:"
        )
        yield Refusal("destination-unseen", reason, unseen, [reloading(plan, unseen), _MOVED_TOO])


def _move(plan: LoadPlan, finding: Finding) -> str:
    assert finding.receipt
    old, new = finding.receipt.place, finding.route.place(finding.name)
    was, now = old.address, new.address
    if was == now:
        was, now = old.tables[0], new.tables[0]
    loader = plan.request.pair.loader
    return f"The {loader} last loaded into {was}, and is now set to load into {now}."


def rows_gone(plan: LoadPlan, gaps: dict[str, str]) -> Refusal:
    reason = "These streams would resume from a bookmark, but their earlier rows are gone:"
    if_meant = (
        "If such a table is emptied often, list it in the Dagster annotation `emptied_tables` "
        f"of the {plan.request.pair.loader}."
    )
    return Refusal("rows-gone", reason, gaps, [reloading(plan, gaps), _GO_ON, if_meant])


def doubling_refusals(findings: Iterable[Finding], resynced: Collection[str]) -> list[Refusal]:
    """The refusal of a resync that would add a second copy of rows which no key can merge."""
    doubled = {
        each.route.id: table.table
        for each in findings
        if each.route.id in resynced and not each.route.has_key
        if not (each.receipt and each.receipt.key)
        if not each.route.pipeline.destination.family.overwrites(each.name)
        for table in each.tables
        if table.has_rows
    }
    reason = "These streams have no key, so a resync would double the rows in their tables:"
    remedy = "Empty those tables, and resync again."
    return [Refusal("would-double", reason, doubled, [remedy])] if doubled else []


def reloading(plan: LoadPlan, streams: Iterable[str]) -> Remedy:
    """The run that loads some streams from scratch: with no catalog, that of all streams."""
    purpose = "To load them from scratch"
    if plan.takes_catalog:
        return Remedy(purpose, "resync", tuple(sorted(streams)))
    return Remedy(purpose, "run", options={"full_refresh": True})
