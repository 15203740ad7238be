"""The check after a load: what the loader was sent, set against what the destination has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from meltano_dagster.databases.inspector import (
    CannotLookError,
    Expectation,
    Inspector,
    Shortfall,
    TableStatus,
)
from meltano_dagster.destinations.pipelinewise import DuckDb, Pipelinewise
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.guards.earlier_rows import Finding
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.transfer.sent_keys import SentStream
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.refusals import listed
from meltano_dagster.runtime.events import Verification
from meltano_dagster.singer.exact_json import parse_json


class Landing(Struct, frozen=True):
    """What the look after a load found of one stream."""

    route: StreamRoute
    tables: Mapping[str, Sequence[TableStatus]] = field(default_factory=dict)
    """By each name under which the loader got it, where those could be looked at."""
    loss: str | None = None
    """What is missing. The stream's bookmark must then go back to where it started."""
    doubt: str | None = None
    """Why it is not verified, although nothing is known to be missing."""
    keys: Literal["none", "counted", "sample", "all"] = "none"
    """How many of the keys that were sent have been looked up. Rows with none are counted."""
    has_alike_keys: bool = False
    """Whether the loader is known to take two of those keys for one."""
    values: Literal["none", "sample", "all"] = "none"
    left_out: tuple[str, ...] = ()
    altered: tuple[str, ...] = ()

    @property
    def checked(self) -> str:
        """What was looked at, in words."""
        if self.keys in ("none", "counted"):
            return (
                "the number of rows" if self.keys == "counted" else "the table, as no row was sent"
            )
        keys = "all keys" if self.keys == "all" else "a sample of the keys"
        if self.values == self.keys:
            return f"{keys} and values of the rows sent"
        values = "no values" if self.values == "none" else "a sample of the values"
        return f"{keys}, and {values}, of the rows sent"

    @property
    def verification(self) -> Verification:
        reason = self.loss or self.doubt
        found = [table for tables in self.tables.values() for table in tables]
        if found:
            table = (found[0].table, found[0].row_count, found[0].is_estimate)
            checked = None if reason else self.checked
            return Verification(not reason, reason, *table, checked, self.left_out, self.altered)
        is_named = self.route.tables and self.route.pipeline.destination.family.is_known
        return Verification(not reason, reason, str(self.route.tables[0]) if is_named else None)


def check_landing(
    inspector: Inspector,
    route: StreamRoute,
    sent: SentRows,
    before: Mapping[str, Finding],
    *,
    is_complete: bool,
    counts: bool,
) -> Landing:
    """Look for what was sent of a stream or, unless the load `is_complete`, what was confirmed."""
    if sent.unseen:
        return Landing(route, doubt=sent.unseen)
    losses: list[str] = []
    doubts: list[str | None] = []
    tables, expectations = {}, []
    for name in route.loaded_as:
        stream, finding = sent.streams.get(name), before.get(name)
        doubts += [_doubt_of(stream), finding.unseen if finding else None]
        try:
            if stream:
                expectations.append(sent.expectation(name, is_complete=is_complete))
                losses += _losses(inspector, expectations[-1])
        except CannotLookError as error:
            doubts.append(str(error))
        try:
            if finding and _is_as_found(finding, stream):
                tables[name] = finding.tables
            else:
                tables[name] = inspector.look(name, counts=counts or bool(stream and stream.rows))
        except CannotLookError as error:
            doubts.append(str(error))
    if not (is_complete or _is_confirmed(route, sent)):
        doubts.append("the load failed before the loader had confirmed it")
    doubt = next(filter(None, doubts), None)
    joins_keys = bool(losses) and isinstance(route.pipeline.destination.family, Pipelinewise)
    is_alike = joins_keys and any(map(_are_alike_when_joined, expectations))
    return Landing(route, tables, "; ".join(losses) or None, doubt, _extent(expectations), is_alike)


def _are_alike_when_joined(expectation: Expectation) -> bool:
    """Whether two keys are one text once their parts are joined, as PipelineWise's loaders do."""
    records = map(parse_json, expectation.records)
    keys = {tuple(str(each.get(n)) for n in expectation.key_properties) for each in records}
    return len({",".join(key) for key in keys}) < len(keys)


def _extent(expectations: Sequence[Expectation]) -> Literal["none", "counted", "sample", "all"]:
    sent = [each for each in expectations if each.rows or each.records]
    if not sent:
        return "none"
    if not all(each.key_properties for each in sent):
        return "counted"
    return "sample" if any(each.is_sample for each in sent) else "all"


def _doubt_of(stream: SentStream | None) -> str | None:
    if stream and stream.is_batched:
        return "it was sent as batch files"
    if stream and stream.has_changed_key:
        return "its key changed, so its first records were not looked up"
    return None


def _is_as_found(finding: Finding, stream: SentStream | None) -> bool:
    """Whether the load has left some tables alone, so that they need no second look."""
    if finding.unseen or stream is None:
        return not finding.unseen
    is_replaced = stream.is_versioned or finding.route.pipeline.destination.overwrites
    is_created = not all(table.exists for table in finding.tables)
    return not (stream.rows or stream.is_batched or is_replaced or is_created)


def _is_confirmed(route: StreamRoute, sent: SentRows) -> bool:
    if route.id in sent.awaiting_bulk:
        return False
    streams = [sent.streams[name] for name in route.loaded_as if name in sent.streams]
    return bool(streams) and all(each.ends_at <= sent.vouched_for(each.name) for each in streams)


def _losses(inspector: Inspector, expectation: Expectation) -> list[str]:
    if not (expectation.rows or expectation.records):
        return []
    return [text for each in inspector.check(expectation) for text in _in_words(each, expectation)]


def _in_words(shortfall: Shortfall, expectation: Expectation) -> Iterable[str]:
    sample = ""
    if expectation.is_sample and shortfall.by_key:
        sample = f", in a sample of the {expectation.rows:,} rows sent"
    if shortfall.missing:
        unit = "keys" if shortfall.by_key else "rows"
        verb = "is" if shortfall.missing == 1 else "are"
        text = f"{shortfall.missing:,} of {shortfall.checked:,} {unit} {verb} missing"
        text += f" from {shortfall.table}{sample}"
        coarse = "as its key's column is too coarse to tell them from others"
        yield f"{text} ({shortfall.merged:,} {coarse})" if shortfall.merged else text
    if shortfall.outdated:
        verb = "has" if shortfall.outdated == 1 else "have"
        yield (
            f"{shortfall.outdated:,} of {shortfall.checked:,} rows in {shortfall.table} {verb} an "
            f"older `{expectation.replication_key}` than was sent{sample}"
        )


def rows_lost(plan: LoadPlan, landings: Sequence[Landing]) -> MeltanoDagsterError:
    """The failure of a load whose loader lost rows. Another try may succeed."""
    loader, lost = plan.request.pair.loader, [each for each in landings if each.loss]
    losses = {each.route.id: str(each.loss) for each in lost}
    advice = "Look in its output for rows that it skipped, and at the versions in its pip_url."
    if any(each.has_alike_keys for each in lost):
        advice = (
            "It joins the parts of a key with commas, and so takes some of these keys for one. "
            "Give the stream a key of one column, with a mapping's `__key_properties__`."
        )
    elif isinstance(plan.pipeline.destination.family, DuckDb):
        advice = (
            "target-duckdb 0.8 may take the first row of a batch for a header: from duckdb 1.3 "
            "on, or if all columns are text. Have `duckdb==1.2.2` in its pip_url, and set "
            "`add_metadata_columns: true`."
        )
    if loader.annotations.emptied_tables:
        advice += " If its tables are emptied during a load, annotate it `look_seconds: 0`."
    if plan.request.state_key:
        advice += " Their bookmarks are back where this run started."
    message = f"The {loader} did not store all the rows that it was sent:{listed(losses)}"
    return MeltanoDagsterError(message, advice, loader.location, code="rows-lost")
