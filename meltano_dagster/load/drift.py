"""Drift: how a source's streams and columns differ from those that were last accepted."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from meltano_dagster.project.annotations import Annotations
from meltano_dagster.singer.catalog import (
    Catalog,
    Column,
    Stream,
    column_types,
    columns_left_out,
    own_metadata,
    streams_of,
)
from meltano_dagster.storage.ledger import Ledger, Record, Topic

SOURCES = Topic("sources", 1)
# A loader whose folder has the date in its name has a new destination every day.
_MOST_DESTINATIONS = 8


@dataclass(frozen=True)
class Outline:
    """What is kept of a stream. Of one that has never been selected, only that it exists."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that is sent."""
    unsent: tuple[str, ...] = ()
    """The columns that `select` leaves out."""
    key: tuple[str, ...] = ()
    is_selected: bool = True

    @classmethod
    def of(cls, stream: Stream) -> Outline:
        columns = {column.name: column.type for column in stream.columns}
        return cls(columns, (), stream.key_properties)

    @property
    def is_hollow(self) -> bool:
        """Whether it has a key and no column of the source's, as when a file is missing."""
        names = (*self.columns, *self.unsent)
        return bool(self.key and names) and all(name.startswith("_sdc_") for name in names)

    def beyond(self, accepted: Outline) -> frozenset[str]:
        """Its columns, sent or not, that an earlier outline lacks. One with none lacks none."""
        known = {*accepted.columns, *accepted.unsent}
        return frozenset({*self.columns, *self.unsent} - known if accepted.columns else ())

    def as_stream(self, name: str) -> Stream:
        columns = tuple(Column(*column) for column in self.columns.items())
        return Stream(name, name, columns=columns, key_properties=self.key)


Source = Mapping[str, Outline]
"""A source's streams, by their IDs."""


@dataclass(frozen=True)
class Change:
    """How one stream differs from its accepted outline."""

    is_new: bool = False
    is_gone: bool = False
    vanished: tuple[str, ...] = ()
    retyped: tuple[tuple[str, str, str], ...] = ()
    """Each column with its accepted type and its present one."""
    added: tuple[str, ...] = ()
    lost_key: tuple[str, ...] = ()
    """The accepted key, if the stream has it no more."""

    def losses(self) -> Iterator[str]:
        if self.is_gone:
            yield "The extractor no longer has this stream."
        if self.lost_key:
            yield f"It has lost its key ({', '.join(self.lost_key)})."
        yield from (f"`{name}` has vanished." for name in self.vanished)
        yield from (f"`{name}` has changed from {old} to {new}." for name, old, new in self.retyped)


_NO_CHANGE = Change()


def source_of(catalog: Catalog) -> dict[str, Outline]:
    """What a tap calls `unsupported` is never sent, and so counts as absent."""
    source = {}
    for entry in catalog["streams"]:
        if own_metadata(entry).get("inclusion") == "unsupported":
            continue
        [stream] = streams_of({"streams": [entry]}, with_columns=False)
        if not stream.selected:
            source[stream.id] = Outline(is_selected=False)
            continue
        types, left_out = column_types(entry.get("schema")), columns_left_out(entry)
        unsent = (
            tuple(name for name in types if left_out.get(name) == "excluded") if left_out else ()
        )
        sent = {n: t for n, t in types.items() if n not in left_out} if left_out else types
        source[stream.id] = Outline(sent, unsent, stream.key_properties)
    return source


def compare(accepted: Source | None, now: Source) -> dict[str, Change]:
    """The selected streams that have changed. With nothing accepted, all is as it should be."""
    if accepted is None:
        return {}
    changes = {name: change_of(accepted.get(name), outline) for name, outline in now.items()}
    gone = (name for name, outline in accepted.items() if outline.is_selected and name not in now)
    changes |= dict.fromkeys(gone, Change(is_gone=True))
    return {name: change for name, change in changes.items() if change != _NO_CHANGE}


def change_of(accepted: Outline | None, now: Outline) -> Change:
    if not now.is_selected:
        return _NO_CHANGE
    if accepted is None:
        return Change(is_new=True)
    if not accepted.columns:
        return _NO_CHANGE
    known, present = {*accepted.columns, *accepted.unsent}, {*now.columns, *now.unsent}
    is_key_lost = set(accepted.key) != set(now.key) or bool(known & set(accepted.key) - present)
    return Change(
        vanished=tuple(name for name in accepted.columns if name not in present),
        retyped=tuple(
            (name, old, now.columns[name])
            for name, old in accepted.columns.items()
            if now.columns.get(name, old) != old
        ),
        added=tuple(name for name in now.columns if name not in known),
        lost_key=accepted.key if is_key_lost else (),
    )


def after_load(
    accepted: Source | None,
    now: Source,
    scope: Collection[str],
    policy: Annotations,
    *,
    is_narrowed: bool,
) -> Source:
    """What counts as accepted once the streams in `scope` have loaded, with no word from the user.

    What is new and was loaded is taken in. What has vanished or changed its type stays as it was.
    A `select` that `is_narrowed` for one run does not make anything less expected in the next.
    """
    if accepted is None:
        return now
    result = {name: old for name, old in accepted.items() if old.is_selected or name in now}
    for name, outline in now.items():
        old = accepted.get(name)
        if old is None and policy.new_streams == "block":
            continue
        if not outline.is_selected:
            # Its columns are kept, or leaving it out once would let blocked ones in.
            result[name] = (
                old if old and is_narrowed else replace(old or outline, is_selected=False)
            )
        elif name not in scope:
            continue
        elif old is None or not old.columns or old == outline:
            result[name] = outline
        else:
            unsent = set(outline.unsent) - (old.columns.keys() if is_narrowed else set())
            blocked = outline.beyond(old) if policy.new_columns == "block" else frozenset()
            columns = {n: kind for n, kind in outline.columns.items() if n not in blocked}
            columns |= {n: kind for n, kind in old.columns.items() if n not in unsent}
            kept = tuple(n for n in outline.unsent if n in unsent and n not in blocked)
            result[name] = Outline(columns, kept, old.key or outline.key)
    return result


@dataclass(frozen=True)
class Memory:
    """The ledger's record for one state ID and extractor, as one destination sees it."""

    ledger: Ledger
    key: str
    destination: str

    @classmethod
    def of(cls, ledger: Ledger, state_id: str, extractor: str, location: Any) -> Memory:
        destination = hashlib.sha256(json.dumps(location).encode()).hexdigest()[:32]
        return cls(ledger, f"{state_id} {extractor}", destination)

    def read(self) -> tuple[Source | None, dict[str, Any], bool]:
        """The accepted streams, what each stage's maps matched, and whether it was loaded last."""
        record = self.ledger.read(SOURCES, self.key) or {}
        is_last = any(d["id"] == self.destination for d in record.get("destinations", [])[:1])
        return self._accepted(record), record.get("stages", {}), is_last

    def update(self, change: Callable[[Source | None], Source], stages: Mapping[str, Any]) -> None:
        """`change` is given the accepted streams as they stand, since shards end together."""

        def changed(record: Record | None) -> Record:
            record = record or {}
            others = [d for d in record.get("destinations", ()) if d["id"] != self.destination]
            streams = {name: _dumped(each) for name, each in change(self._accepted(record)).items()}
            own = {"id": self.destination, "streams": streams}
            return {
                "destinations": [own, *others][:_MOST_DESTINATIONS],
                "stages": {**record.get("stages", {}), **stages},
            }

        self.ledger.update(SOURCES, self.key, changed)

    def _accepted(self, record: Record) -> Source | None:
        """A new destination starts from the last one's, or moving would accept every change."""
        known = record.get("destinations") or []
        own = next((d for d in known if d["id"] == self.destination), known[0] if known else None)
        return None if own is None else {n: _loaded(each) for n, each in own["streams"].items()}


def _dumped(outline: Outline) -> dict[str, Any]:
    fields = {"columns": dict(outline.columns), "unsent": outline.unsent, "key": outline.key}
    return {name: value for name, value in fields.items() if value} | (
        {} if outline.is_selected else {"selected": False}
    )


def _loaded(data: Mapping[str, Any]) -> Outline:
    return Outline(
        data.get("columns", {}),
        tuple(data.get("unsent", ())),
        tuple(data.get("key", ())),
        data.get("selected", True),
    )
