"""The guard of earlier rows: a stream resumes only if its table has the rows of its receipt."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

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

_ACCEPT = {"accept_destination": True}


class Finding(Struct, frozen=True):
    """What was found before a load, for one of the names under which the loader gets a stream."""

    route: StreamRoute
    name: str
    receipt: Receipt | None
    tables: Sequence[TableStatus] = ()
    missing: int = 0
    """How many of the receipt's rows are not there, or are older than they were."""
    unseen: str | None = None
    """Why no look could be made."""

    @property
    def has_moved(self) -> bool:
        place = self.route.place(self.name)
        return self.receipt is not None and self.receipt.place.is_other_than(place)

    @property
    def is_unknown(self) -> bool:
        """Whether nothing says if the table has ever had rows."""
        return self.receipt is None or (self.receipt.filled is None and not self.has_moved)

    @property
    def gap(self) -> str | None:
        """What shows that the table lacks rows which were loaded, or may have been."""
        receipt = self.receipt
        if self.unseen or not self.tables or (receipt and receipt.filled == {}):
            return None
        filled = (receipt and receipt.filled) or {}
        expected = [table for table in self.tables if table.output in filled]
        if not expected and not any(table.has_rows for table in self.tables):
            expected = [self.tables[0]]
        for table in expected:
            if not table.has_rows:
                return f"{table.table} {'is empty' if table.exists else 'does not exist'}"
        return self._shortfall(receipt) if receipt else None

    def _shortfall(self, receipt: Receipt) -> str | None:
        # Any row may be erased from the table that was loaded. Any other must prove itself.
        needs_all = self.has_moved or receipt.is_in_doubt
        if receipt.rows:
            may_lack = receipt.erased if needs_all else len(receipt.rows) - 1
            lacks = f"lacks {self.missing} of the {len(receipt.rows)} rows that were last loaded"
            older = ", or has older versions of them" if receipt.replication_key else ""
            return f"{self.tables[0].table} {lacks}{older}" if self.missing > may_lack else None
        for table in self.tables:
            had = (receipt.filled or {}).get(table.output, 0)
            is_counted = table.row_count is not None and not table.is_estimate
            if needs_all and is_counted and (table.row_count or 0) < had:
                return f"{table.table} has {table.row_count:,} of the {had:,} rows"
        return None


def find(
    inspector: Inspector, route: StreamRoute, name: str, receipt: Receipt | None, *, counts: bool
) -> Finding:
    """Look at a name's tables, and for its receipt's rows. With `counts`, count their rows."""
    finding = Finding(route, name, receipt)
    counts = counts or finding.has_moved or bool(receipt and receipt.is_in_doubt)
    try:
        tables = inspector.look(name, counts=counts)
        is_filled = any(table.has_rows for table in tables)
        missing = count_missing(inspector, name, receipt) if receipt and is_filled else 0
    except CannotLookError as error:
        return replace(finding, unseen=str(error))
    return replace(finding, tables=tables, missing=missing)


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
    if receipt is None:
        return Expectation(name, (), 0, ())
    rows = [text for text in receipt.rows if parse_json(text).keys() >= set(receipt.key)]
    return Expectation(name, receipt.key, len(rows), rows, replication_key=receipt.replication_key)


def rows_found_before(
    routes: Iterable[StreamRoute], findings: Mapping[str, Finding]
) -> Iterator[Expectation]:
    """The tables that are looked at after a load, with the rows that must still be in them."""
    for route in routes:
        for name in route.loaded_as:
            yield keyed_rows(name, findings[name].receipt if name in findings else None)


def gap_refusals(plan: LoadPlan, findings: Sequence[Finding]) -> list[Refusal]:
    """The refusals of streams that would resume without their earlier rows."""
    known = [each for each in findings if not each.is_unknown]
    gone = {each.route.id: each.gap for each in known if each.gap and not each.has_moved}
    moved = {each.route.id: each.gap for each in known if each.gap and each.has_moved}
    unseen = {each.route.id: each.unseen for each in known if each.unseen and each.has_moved}
    refusals = [rows_gone(plan, gone)] if gone else []
    if moved:
        reason = "These streams would resume there without their earlier rows:"
        remedies = (
            reloading(plan, moved),
            "If the change was a slip, undo it.",
            Remedy("To go on without those rows", "run", options=_ACCEPT),
        )
        move = _move(plan, next(each for each in known if each.route.id in moved))
        refusals.append(Refusal("destination-moved", f"{move} {reason}", moved, remedies))
    if unseen:
        reason = "Whether these streams' earlier rows are there is not known:"
        accept = Remedy("If the tables have moved too", "run", options=_ACCEPT)
        move = _move(plan, next(each for each in known if each.route.id in unseen))
        refusals.append(
            Refusal(
                "destination-unseen", f"{move} {reason}", unseen, (reloading(plan, unseen), accept)
            )
        )
    return refusals


def rows_gone(plan: LoadPlan, gaps: dict[str, str]) -> Refusal:
    return Refusal(
        "rows-gone",
        "These streams would resume from a bookmark, but their earlier rows are gone:",
        gaps,
        (
            reloading(plan, gaps),
            Remedy("To go on without those rows", "run", options=_ACCEPT),
            f"If such a table is emptied often, list it in the Dagster annotation `emptied_tables` "
            f"of the {plan.request.pair.loader}.",
        ),
    )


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


def can_reload_unasked(plan: LoadPlan, findings: Sequence[Finding]) -> bool:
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


def _move(plan: LoadPlan, finding: Finding) -> str:
    assert finding.receipt
    old, new = finding.receipt.place, finding.route.place(finding.name)
    was, now = old.address, new.address
    if was == now:
        was, now = old.tables[0], new.tables[0]
    loader = plan.request.pair.loader
    return f"The {loader} last loaded into {was}, and is now set to load into {now}."
