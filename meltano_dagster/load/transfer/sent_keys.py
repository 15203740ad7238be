"""The sample of what a loader is sent: many of each stream's keys, and a few whole records."""

from __future__ import annotations

import re
import sqlite3
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from meltano_dagster.databases.inspector import Expectation
from meltano_dagster.load.transfer.sent_states import SentStates, loosely
from meltano_dagster.singer.block import Block, Message, Record
from meltano_dagster.singer.catalog import properties_of
from meltano_dagster.singer.messages import key_of
from meltano_dagster.singer.stream_maps import StreamMaps

_SAMPLE_SIZE = 10_000
_SAMPLE_BYTES = 32_000_000
_WHOLE_SIZE = 200
_WHOLE_BYTES = 4_000_000
_FIRST = -sys.maxsize - 1
_DELETED_AT = "_sdc_deleted_at"
# A loader writes its own values into these, whatever it is sent.
_OF_THE_LOADER = re.compile(
    "_sdc_(sequence|table_version|(extracted|received|batched|sync_started)_at)"
)
_NOTHING = (None, msgspec.Raw(b"null"), msgspec.Raw(b'""'))

_encode = msgspec.json.Encoder().encode
_stream_of = attrgetter("stream")


class _Limit(Struct):
    """The bound on the hashes of a sample, which falls as the sample is thinned."""

    cutoff: int = sys.maxsize
    added: int = 0


class SentStream(Struct):
    """One stream as the loader gets it. A position counts the records of all streams."""

    name: str
    number: int
    key_properties: tuple[str, ...] = ()
    replication_key: str | None = None
    """Its value is kept beside each key, since the key alone does not show an update."""
    schema: str | None = None
    """As JSON, if the loader's own maps change which keys it stores. Whole records are kept."""
    last_schema: bytes = b"{}"
    is_filtered: bool = False
    may_have_no_key: bool = False
    rows: int = 0
    ends_at: int = 0
    """The position after its last record."""
    deletions: int = 0
    is_versioned: bool = False
    """Whether it had an ACTIVATE_VERSION message, at which a loader may delete older rows."""
    is_batched: bool = False
    is_copied: bool = False
    """Whether most of its rows were copied directly, so that those here are a sample."""
    has_changed_key: bool = False
    """Whether it had records under another key, which cannot be looked up."""
    version: Any = None
    kept: _Limit = field(default_factory=_Limit)
    kept_whole: _Limit = field(default_factory=_Limit)
    first: bytes | None = None
    last: tuple[bytes, int, bytes | None] | None = None
    rows_at: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=1000))
    """How many of its rows had been sent at the position of each state."""

    @property
    def is_sampled(self) -> bool:
        """Whether some of its keys were not kept."""
        return self.is_copied or self.kept.cutoff < sys.maxsize


class SentKeys:
    """The keys in the blocks of messages that a loader is sent, kept in a file.

    The sample is the keys with the lowest hashes, so a key that is repeated or deleted is always
    the same one to it. The very lowest have their whole records too. `replication_keys` has the
    catalog's, by stream, for a schema that names none. Without it, neither a replication key nor
    any other value is kept.
    """

    def __init__(
        self,
        path: Path,
        loader_maps: StreamMaps | None,
        size: int = _SAMPLE_SIZE,
        replication_keys: Mapping[str, str | None] | None = None,
    ) -> None:
        self.streams: dict[str, SentStream] = {}
        self.states = SentStates()
        self._maps = loader_maps or StreamMaps({})
        self._size = size
        self._replication_keys = replication_keys
        self._position = 0
        self._moved: dict[str, SentStream] = {}
        self._file = sqlite3.connect(path, check_same_thread=False)
        self._file.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; "
            "CREATE TABLE sent (stream, key, hash, position, last_position, record, whole, "
            "PRIMARY KEY (stream, key)) WITHOUT ROWID"
        )

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._file.commit()
        self._file.close()

    def observe(self, block: Block) -> list[SentStream]:
        """Take in some messages, and give their streams. A full disk raises `sqlite3.Error`."""
        heard = {}
        for kind, group in groupby(block.messages, attrgetter("type")):
            if kind.upper() == "RECORD":
                for name, records in groupby(sorted(group, key=_stream_of), _stream_of):
                    heard[name] = self._stream(name)
                    self._add(heard[name], list(records))
            elif kind.upper() == "STATE":
                for message in group:
                    self._note_state(message)
            elif kind.upper() in ("SCHEMA", "BATCH", "ACTIVATE_VERSION"):
                for message in group:
                    heard[message.stream] = self._stream(message.stream)
                    self._note(heard[message.stream], message)
        return list(heard.values())

    def expectation(self, stream: SentStream, *, before: int | None = None) -> Expectation:
        """What the stream's tables must hold of the records sent `before` a position, or of all."""
        rows, size = stream.rows, self._size
        if before is not None:
            rows = max((rows for position, rows in stream.rows_at if position <= before), default=0)
        limit = self._position if before is None else before
        records = {}
        if stream.last and stream.last[1] < limit:
            records[stream.last[0]] = stream.last[2] or stream.last[0]
        kept = self._file.execute(
            "SELECT key, coalesce(record, key), last_position FROM sent "
            "WHERE stream = ? AND position < ? ORDER BY hash LIMIT ?",
            (stream.number, limit, size + 1),
        )
        room, is_sample = _SAMPLE_BYTES, stream.is_sampled
        for key, record, last_position in kept:
            if key in records or (len(records) < size and (room := room - len(record)) > 0):
                # The loader has not vouched for an update that came later.
                records[key] = record if last_position < limit or stream.schema else key
            else:
                is_sample = True
        return Expectation(
            stream.name,
            list(stream.key_properties),
            max(rows - stream.deletions, 0),
            [record.decode(errors="replace") for record in records.values()],
            stream.schema,
            stream.is_filtered,
            is_sample,
            stream.replication_key,
        )

    def whole_records(self, stream: SentStream) -> Expectation | None:
        """The records whose rows must equal them in every column, if there are any."""
        sql = "SELECT whole FROM sent WHERE stream = ? ORDER BY whole IS NULL, hash LIMIT ?"
        records: list[str] = []
        room, is_sample = _WHOLE_BYTES, stream.is_sampled
        for (record,) in self._file.execute(sql, (stream.number, _WHOLE_SIZE + 1)):
            if record is None or room < 0 or len(records) == _WHOLE_SIZE:
                is_sample = True
                break
            room -= len(record)
            records.append(record.decode(errors="replace"))
        if not records:
            return None
        sent = (stream.name, stream.key_properties, stream.rows, records)
        schema = stream.last_schema.decode(errors="replace")
        return Expectation(*sent, schema, is_sample=is_sample, with_values=True)

    def latest(self, stream: SentStream, before: int | None) -> list[str]:
        """The sampled records that were last sent before a position, if given, last first."""
        sql = (
            "SELECT coalesce(record, key) FROM sent WHERE stream = ? AND last_position < ? "
            "ORDER BY last_position DESC"
        )
        limit = self._position if before is None else before
        rows = self._file.execute(sql, (stream.number, limit))
        return [record.decode(errors="replace") for (record,) in rows]

    def not_sent(self, stream: SentStream, records: Sequence[str]) -> tuple[str, ...]:
        """Those of some earlier records whose keys are not in the sample."""
        keys = self._keys(stream, [msgspec.json.decode(each, type=Record) for each in records])
        sql = "SELECT 1 FROM sent WHERE stream = ? AND key = ?"
        return tuple(
            record
            for record, key in zip(records, keys, strict=False)
            if not self._file.execute(sql, (stream.number, key)).fetchone()
        )

    def _stream(self, name: str) -> SentStream:
        if name not in self.streams:
            self.streams[name] = SentStream(name, len(self.streams))
        return self.streams[name]

    def _note_state(self, message: Message) -> None:
        for stream in self._moved.values():
            stream.rows_at.append((self._position, stream.rows))
        self._moved.clear()
        self.states.add(bytes(message.value), self._position)

    def _note(self, stream: SentStream, message: Message) -> None:
        if message.kind == "SCHEMA":
            self._describe(stream, message)
        elif message.kind == "BATCH":
            stream.is_batched = True
        else:
            stream.is_versioned = True
            if stream.version not in (None, message.version):
                self._start_again(stream, message.version)

    def _describe(self, stream: SentStream, message: Message) -> None:
        keys = tuple(dict.fromkeys(key_of(message.key_properties)))
        if set(keys) == set(stream.key_properties):
            keys = stream.key_properties
        elif stream.rows:
            stream.has_changed_key = True
            self._start_again(stream, stream.version)
        applied = [entry for entry in self._maps.matching(stream.name) if not entry.drops_stream]
        named = {name for entry in applied for name in (*entry.directives, *entry.rules)}
        stream.key_properties = keys
        if bytes(message.schema) != stream.last_schema:
            if stream.rows and _listed(message.schema) != _listed(stream.last_schema):
                # They were stored with other columns.
                self._file.execute("UPDATE sent SET whole = NULL WHERE stream = ?", [stream.number])
                stream.kept_whole = _Limit()
            stream.last_schema = bytes(message.schema)
        stream.is_filtered = "__filter__" in named
        stream.may_have_no_key = not keys or "__key_properties__" in named
        is_reshaped = named & {"__filter__", "__key_properties__", *keys}
        stream.schema = bytes(message.schema).decode(errors="replace") if is_reshaped else None
        stream.replication_key = None if applied else self._replication_key(stream, message)

    def _replication_key(self, stream: SentStream, message: Message) -> str | None:
        if self._replication_keys is None or not stream.key_properties:
            return None
        named = key_of(message.bookmark_properties)
        name = named[0] if len(named) == 1 else self._replication_keys.get(stream.name)
        if name is None or name in stream.key_properties or _OF_THE_LOADER.fullmatch(name):
            return None
        # A loader leaves a column as it was if the schema does not list it.
        return name if name in _listed(message.schema) else None

    def _start_again(self, stream: SentStream, version: Any) -> None:
        """Forget what was sent: it has another key, or a version that the loader may delete."""
        self._file.execute("DELETE FROM sent WHERE stream = ?", (stream.number,))
        stream.rows = stream.deletions = 0
        stream.version, stream.last = version, None
        stream.kept, stream.kept_whole = _Limit(), _Limit()
        stream.rows_at.clear()

    def _add(self, stream: SentStream, messages: Sequence[Message]) -> None:
        if stream.is_versioned and stream.version not in (None, messages[-1].version):
            self._start_again(stream, None)
        stream.version = messages[-1].version
        records = [message.record for message in messages if message.record is not None]
        self._moved[stream.name] = stream
        for is_kept, group in groupby(records, _is_kept):
            some = list(group)
            keys = self._keys(stream, some)
            if is_kept:
                self._keep(stream, keys, some)
            else:
                stream.deletions += len(some)
                gone = ((stream.number, key) for key in keys)
                self._file.executemany("DELETE FROM sent WHERE stream = ? AND key = ?", gone)
                stream.last = None if stream.last and stream.last[0] in keys else stream.last
            stream.rows += len(some)
            stream.ends_at = self._position = self._position + len(some)

    def _keys(self, stream: SentStream, records: Sequence[Record]) -> list[bytes]:
        """Each key as a JSON object. A record with no key is told apart by its position."""
        names, start = stream.key_properties, self._position
        if len(names) == 1:
            name = names[0]
            return [_encode({name: record.get(name)}) for record in records]
        if names:
            return [_encode({name: record.get(name) for name in names}) for record in records]
        if stream.schema is None:  # Its count is all that will be needed.
            return []
        return [b'{"":%d}' % position for position in range(start, start + len(records))]

    def _keep(self, stream: SentStream, keys: Sequence[bytes], records: Sequence[Record]) -> None:
        if not keys:
            return
        start, cutoff, hashes = self._position, stream.kept.cutoff, list(map(hash, keys))
        if stream.rows == stream.deletions:
            stream.first = keys[0]
        if stream.first in keys:
            hashes = [_FIRST if key == stream.first else hash(key) for key in keys]
        places = [place for place, each in enumerate(hashes) if each <= cutoff]
        whole = {}
        if self._replication_keys is not None and stream.key_properties:
            lowest = stream.kept_whole.cutoff
            whole = {i: _encode(records[i]) for i in places if hashes[i] <= lowest}
        chosen = [
            (keys[i], hashes[i], start + i, _beyond_key(stream, records[i]), whole.get(i))
            for i in places
        ]
        self._file.executemany(
            f"INSERT INTO sent VALUES ({stream.number:d}, ?1, ?2, ?3, ?3, ?4, ?5) "
            "ON CONFLICT (stream, key) DO UPDATE SET record = ?4, whole = ?5, "
            "last_position = CASE WHEN record IS ?4 THEN last_position ELSE ?3 END",
            chosen,
        )
        stream.last = (keys[-1], start + len(keys) - 1, _beyond_key(stream, records[-1]))
        stream.kept.added += len(places)
        stream.kept_whole.added += len(whole)
        if stream.kept_whole.added > 2 * _WHOLE_SIZE:
            self._lower(stream, stream.kept_whole, "whole", _WHOLE_SIZE)
        if stream.kept.added > 2 * self._size:
            self._lower(stream, stream.kept, "key", self._size)
            sql = "DELETE FROM sent WHERE stream = ? AND hash > ?"
            self._file.execute(sql, (stream.number, stream.kept.cutoff))

    def _lower(self, stream: SentStream, limit: _Limit, column: str, size: int) -> None:
        """Lower a cutoff to where just over `size` of the stream's rows have a column's value."""
        limit.added = size
        rows = f"sent WHERE stream = ? AND {column} IS NOT NULL"
        sql = f"SELECT hash FROM {rows} ORDER BY hash LIMIT 1 OFFSET ?"
        if beyond := self._file.execute(sql, (stream.number, size)).fetchone():
            limit.cutoff = min(limit.cutoff, beyond[0])


def _beyond_key(stream: SentStream, record: Record) -> bytes | None:
    """What is kept of a record, if that is more than its key."""
    if stream.schema is not None:
        return _encode(record)
    if stream.replication_key is None or record.get(stream.replication_key) in _NOTHING:
        return None
    return _encode({n: record.get(n) for n in (*stream.key_properties, stream.replication_key)})


def _is_kept(record: Record) -> bool:
    return _DELETED_AT not in record or record[_DELETED_AT] in _NOTHING


def _listed(schema: bytes | msgspec.Raw) -> set[str]:
    return {name for name, _ in properties_of(loosely(bytes(schema)))}
