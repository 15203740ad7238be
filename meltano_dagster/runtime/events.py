"""The events of a run: what it reports as it goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import Problem
from meltano_dagster.masking.masker import Masker
from meltano_dagster.singer.catalog import Column


class Output(Struct, frozen=True):
    """One or more lines that a plugin printed."""

    plugin: str
    text: str


class Notice(Struct, frozen=True):
    """A message of our own."""

    level: Literal["debug", "info", "warning", "error"]
    text: str
    code: str | None = None

    @classmethod
    def of(cls, level: Literal["warning", "error"], problem: Problem) -> Notice:
        return cls(level, str(problem), problem.code)

    def __str__(self) -> str:
        return f"[{self.code}] {self.text}" if self.code else self.text


class StreamProgress(Struct, frozen=True):
    """How far one stream has come."""

    rows: int
    rate: float
    """Rows a second, since this stream began."""
    expected: int | None = None
    """The rows that the catalog's count or the last run suggests, unless they have been passed."""

    def __str__(self) -> str:
        if self.expected is None:
            return f"{self.rows:,} rows, {self.rate:,.0f} a second"
        text = f"{self.rows:,} of about {self.expected:,} rows, {self.rate:,.0f} a second"
        if not self.rate or self.rows == self.expected:
            return text
        return f"{text}, about {duration((self.expected - self.rows) / self.rate)} left"


class Progress(Struct, frozen=True):
    """What a pair, or one of its shards, has sent so far. It comes several times a second."""

    label: str
    seconds: float
    streams: Mapping[str, StreamProgress]
    """Those of which any row has been sent, with the one that moved last at the end."""
    awaited: str | None = None
    """The plugin that it is waiting for, if no row has moved for a while."""

    @property
    def rows(self) -> dict[str, int]:
        return {name: stream.rows for name, stream in self.streams.items()}


class Verification(Struct, frozen=True):
    """What a look at the destination found of one stream, after the load."""

    is_verified: bool
    reason: str | None = None
    """Why it is not verified."""
    table: str | None = None
    """The table's full name."""
    row_count: int | None = None
    is_estimate: bool = False
    checked: str | None = None
    """What was looked at, such as "all keys and values"."""
    left_out: tuple[str, ...] = ()
    """Each column whose values could not be compared, with the reason."""
    altered: tuple[str, ...] = ()
    """A sentence for each column that the loader alters. These are part of the load's drift."""


class StreamResult(Struct, frozen=True):
    """What a load did to one stream. `rows` is None if they went as batch files, and not by us."""

    name: str
    rows: int | None
    bookmark: Any = None
    columns: tuple[Column, ...] = ()
    table: str | None = None
    verification: Verification | None = None
    is_silent: bool = False
    """Whether the extractor was asked for it, and sent nothing of it, not even a schema."""
    seconds: float | None = None
    """The time in which it was being sent. Streams that are sent together share theirs."""
    bytes: int | None = None
    """The size of its records, as the loader got them."""
    requests: int | None = None
    """The HTTP requests for it, if the extractor logs Singer metrics."""
    has_landed: bool = False
    """Whether, in a load that failed later, all of it had been sent and the loader confirmed so."""
    is_direct: bool = False
    """Whether its bulk was copied directly."""
    why_not_direct: str | None = None
    """Why it went through the plugins, if its extractor is one that can be copied from."""
    is_read_again: bool = False
    """Whether its rows were only those that the last run had loaded."""


class Usage(Struct, frozen=True):
    """What one plugin's process used, with the children that it waited for."""

    cpu_seconds: float
    peak_bytes: int


class Timing(Struct, frozen=True):
    """Where the time of a load went."""

    discovery_seconds: float
    extractor_seconds: float
    """Waiting for the extractor, or a mapper, while the loader could have taken more."""
    loader_seconds: float
    """Waiting for the loader: while its input was full, and then for it to finish."""
    usage: Mapping[str, Usage]
    """By the plugin's name."""
    copy_seconds: float = 0.0
    """Copying the bulk of streams directly, once the plugins had ended."""

    def __str__(self) -> str:
        waits = (
            f"Discovery took {duration(self.discovery_seconds)}, waiting for the extractor "
            f"{duration(self.extractor_seconds)}, and for the loader "
            f"{duration(self.loader_seconds)}."
        )
        used = (
            f"{name} used {duration(each.cpu_seconds)} of CPU and {each.peak_bytes / 1e6:,.0f} MB."
            for name, each in self.usage.items()
        )
        if self.copy_seconds:
            waits += f" The direct copy took {duration(self.copy_seconds)}."
        return " ".join([waits, *used])


class LoadEnded(Struct, frozen=True):
    """A pair, or one of its shards, has ended. Unless it `succeeded`, see `has_landed`."""

    label: str
    extractor: str
    loader: str
    state_id: str | None
    succeeded: bool
    seconds: float
    streams: Mapping[str, StreamResult] = field(default_factory=dict)
    drift: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By stream, a sentence for each change at the source that has not been accepted."""
    timing: Timing | None = None

    def changes(self, *, by_loader: bool) -> dict[str, list[str]]:
        """One part of the `drift`: what the loader alters, or what has changed at the source."""
        changes: dict[str, list[str]] = {}
        for name, sentences in self.drift.items():
            found = self.streams[name].verification if name in self.streams else None
            altered = found.altered if found else ()
            if own := [each for each in sentences if (each in altered) == by_loader]:
                changes[name] = own
        return changes


class DbtNodeEnded(Struct, frozen=True):
    """One of dbt's nodes has ended: a model, seed, snapshot or test, or a source's freshness."""

    unique_id: str
    status: str
    """In dbt's own words, such as `success`, `warn` or `partial success`."""
    message: str = ""
    invocation_id: str | None = None
    seconds: float | None = None
    relation: str | None = None
    """The full name of the table or view that it built."""
    failures: int | None = None
    query: str | None = None
    """For a test that failed, the SQL that lists the failing rows."""
    max_loaded_at: str | None = None
    row_count: int | None = None
    columns: Sequence[Sequence[str]] = ()
    """Each column's name and type."""
    lineage: Mapping[str, Sequence[Sequence[str]]] | None = None
    """By column, the unique ID and the column of each node that it is made from."""

    @property
    def has_failed(self) -> bool:
        return self.status in ("error", "fail", "partial success", "runtime error")

    @property
    def has_passed(self) -> bool:
        """A model that warns has been built, but a test or a source that warns has not passed."""
        is_check = self.unique_id.startswith(("test.", "source."))
        return not (self.has_failed or (is_check and self.status == "warn"))

    @property
    def was_built(self) -> bool:
        """With `no-op` and `reused`, dbt found the table as it should be."""
        is_table = self.unique_id.startswith(("model.", "seed.", "snapshot."))
        return is_table and self.status in ("success", "warn", "no-op", "reused")

    def masked(self, mask: Callable[[str], str]) -> DbtNodeEnded:
        query, relation = (text and mask(text) for text in (self.query, self.relation))
        return replace(self, message=mask(self.message), query=query, relation=relation)


Event = Output | Notice | Progress | LoadEnded | DbtNodeEnded
Listener = Callable[[Event], None]


def duration(seconds: float) -> str:
    """A length of time, as a person would say it."""
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def masked(event: Event, masker: Masker) -> Event:
    """The event without its secrets. The names of streams and nodes are keys, and stay."""
    match event:
        case Output() | Notice():
            return replace(event, text=masker.mask(event.text))
        case LoadEnded():
            mask = cache(masker.mask)  # Many streams have the same words.
            bookmarks = masker.mask_values([each.bookmark for each in event.streams.values()])
            streams = {
                name: _masked_result(each, bookmark, mask)
                for (name, each), bookmark in zip(event.streams.items(), bookmarks, strict=True)
            }
            drift = {name: list(map(mask, changes)) for name, changes in event.drift.items()}
            return replace(event, streams=streams, drift=drift)
        case DbtNodeEnded():
            return event.masked(masker.mask)
    return event


def _masked_result(
    result: StreamResult, masked_bookmark: Any, mask: Callable[[str], str]
) -> StreamResult:
    columns = tuple(
        replace(column, description=mask(column.description)) if column.description else column
        for column in result.columns
    )
    found = result.verification
    if found:
        reason = found.reason and mask(found.reason)
        left_out, altered = tuple(map(mask, found.left_out)), tuple(map(mask, found.altered))
        found = replace(found, reason=reason, left_out=left_out, altered=altered)
    return replace(
        result,
        bookmark=masked_bookmark,
        columns=columns,
        verification=found,
        why_not_direct=result.why_not_direct and mask(result.why_not_direct),
    )
