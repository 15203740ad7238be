"""The newest rows of each stream, by which a load tells that it has only read rows again.

A run that resumes is sent the rows at its bookmark again, and with a lookback a few more. So each
run sums the digests of the rows that the next will repeat, and compares all of its own with the
last such sum. Values are compared as text: a mistake only makes old rows count as new.
"""

from __future__ import annotations

import datetime as dt
import heapq
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec import Struct, field

from meltano_dagster.load.plan.routes import Routes
from meltano_dagster.load.transfer.stages import Bulk, Stage
from meltano_dagster.singer.block import Block, Record
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.lookback import written_like

MOST_ROWS = 20
"""How many rows a receipt names."""

_encode = msgspec.json.Encoder().encode


class Sums(Struct):
    """The sums of the digests of one stream's rows."""

    replication_key: str
    horizon: dt.datetime | None
    """Where the next run will resume, if that is before the newest row."""
    is_resumed: bool
    total: int = 0
    """Of all rows, if the stream is resumed."""
    nulls: int = 0
    """How many rows have null for their replication key."""
    newest: Sequence[bytes] = (b"",)
    """The greatest few of its replication values, as JSON, greatest first."""
    _at_newest: int = 0
    _recent: int = 0

    @property
    def repeated(self) -> int:
        """The sum of the rows that the next run will be sent again."""
        return self._recent or self._at_newest

    def add(self, records: Sequence[Record]) -> None:
        values = [bytes(record.get(self.replication_key, b"")) for record in records]
        self.nulls += values.count(b"null")
        if self.is_resumed:
            self.total += _sum(records)
        known = set(values) - {b"null", b""}
        if not known:
            return
        rows = list(zip(values, records, strict=True))
        is_text = next(iter(known)).startswith(b'"')
        order = None if is_text else _as_number
        before = self.newest[0]
        self.newest = heapq.nlargest(MOST_ROWS, known.union(self.newest), key=order)
        newest = self.newest[0]
        if newest != before:
            self._at_newest = 0
        self._at_newest += _sum(record for value, record in rows if value == newest)
        since = self.horizon and written_like(self.horizon, newest[1:-1].decode(errors="replace"))
        if since and newest >= (lowest := _encode(since)):
            self._recent += _sum(r for value, r in rows if value >= lowest and value in known)


class NewestRows(Stage, Struct, dict=True):
    """A stage that keeps the sums of each stream which resumes by a replication key."""

    routes: Routes
    resumed: Collection[str]
    horizons: Mapping[str, dt.datetime]
    sums: dict[str, Sums] = field(default_factory=dict)
    """By stream ID."""

    def passed(self, block: Block) -> Iterable[Block]:
        if not self._is_needed:
            return [block]
        records = (message for message in block.messages if message.record is not None)
        for name, group in groupby(records, attrgetter("stream")):
            if sums := self._sums_of(name):
                sums.add([message.record or {} for message in group])
        return [block]

    def bypassed(self, bulk: Bulk) -> None:
        if sums := self._sums_of(bulk.stream):
            # A sample cannot show that no row is new.
            sums.total, sums.nulls = 0, bulk.null_keys

    def values_of(self, stream: str) -> list[str]:
        """A stream's newest rows as JSON, each with nothing but its replication value."""
        sums = self.sums.get(stream)
        if sums is None:
            return []
        values = (parse_json(value.decode(errors="replace")) for value in sums.newest if value)
        return [dump_json({sums.replication_key: value}) for value in values]

    def _sums_of(self, name: str) -> Sums | None:
        routes = self.routes.loaded_under(name) or self.routes.sent_under(name)
        if len(routes) != 1 or len(routes[0].loaded_as) != 1:  # A map joins or copies it.
            return None
        stream = routes[0].stream
        if not stream.replication_key or stream.replication_method in ("FULL_TABLE", "LOG_BASED"):
            return None
        empty = Sums(
            stream.replication_key, self.horizons.get(stream.id), stream.id in self.resumed
        )
        return self.sums.setdefault(stream.id, empty)

    @cached_property
    def _is_needed(self) -> bool:
        return any(route.stream.replication_key for route in self.routes)


def _sum(records: Iterable[Record]) -> int:
    return sum(map(zlib.crc32, map(_encode, records)))


def _as_number(value: bytes) -> tuple[int, bytes]:
    return len(value), value
