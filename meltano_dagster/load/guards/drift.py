"""Drift: how a source's streams and columns differ from those that were last accepted."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
    properties_of,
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
    """The type of each column that is sent, and of each property inside one: `profile.phone`."""
    unsent: tuple[str, ...] = ()
    """The columns that `select` leaves out."""
    key: tuple[str, ...] = ()
    is_selected: bool = True
    unlisted: tuple[str, ...] | None = None
    """The columns that it is sent with although its catalog lacks them. None if never watched."""

    @property
    def known(self) -> set[str]:
        return {*self.columns, *self.unsent, *(self.unlisted or ())}

    @property
    def is_hollow(self) -> bool:
        """Whether it has a key and no column of the source's, as when a file is missing."""
        names = (*self.columns, *self.unsent)
        return bool(self.key and names) and all(name.startswith("_sdc_") for name in names)

    def beyond(self, accepted: Outline) -> frozenset[str]:
        """Its columns, sent or not, that an earlier outline lacks. One with none lacks none."""
        return frozenset(self.known - accepted.known if accepted.columns else ())

    def outermost(self, names: Iterable[str]) -> tuple[str, ...]:
        """These columns, less the properties inside others of them."""
        names = list(names)
        inner = tuple(f"{name}." for name in names if _may_nest(self.columns[name]))
        return tuple(name for name in names if not name.startswith(inner))

    def as_stream(self, name: str) -> Stream:
        columns = tuple(Column(each, self.columns[each]) for each in self.outermost(self.columns))
        return Stream(name, name, columns=columns, key_properties=self.key)


Outlines = Mapping[str, Outline]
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


def outlines_of(catalog: Catalog) -> dict[str, Outline]:
    """The outline of each stream of a catalog. An `unsupported` one counts as absent."""
    source = {}
    for entry in catalog["streams"]:
        if own_metadata(entry).get("inclusion") == "unsupported":
            continue
        [stream] = streams_of({"streams": [entry]}, with_columns=False)
        if not stream.selected:
            source[stream.id] = Outline(is_selected=False)
            continue
        left_out = columns_left_out(entry)
        sent = types_in(entry.get("schema"), skipped=left_out)
        unsent: Iterable[str] = ()
        if left_out:
            unsupported = {name for name, why in left_out.items() if why == "unsupported"}
            unsent = types_in(entry.get("schema"), skipped=unsupported).keys() - sent.keys()
        source[stream.id] = Outline(sent, tuple(sorted(unsent)), stream.key_properties)
    return source


def types_in(schema: Any, skipped: Collection[str] = ()) -> dict[str, str]:
    """The type of each column but the `skipped`, and of each property inside them."""
    types = column_types(schema)
    for name in skipped:
        types.pop(name, None)
    if any(map(_may_nest, set(types.values()))):  # Most tables have no such column.
        for name, child in properties_of(schema):
            if name not in skipped and _may_nest(types[name]):
                inner = types_in(child.get("items", child))
                types |= {f"{name}.{each}": kind for each, kind in inner.items()}
    return types


def _may_nest(kind: str) -> bool:
    return "object" in kind or "array" in kind


def compare(accepted: Outlines | None, now: Outlines) -> dict[str, Change]:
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
    if not accepted.columns or (accepted.columns, accepted.key) == (now.columns, now.key):
        return _NO_CHANGE
    known, present = accepted.known, now.known
    is_key_lost = set(accepted.key) != set(now.key) or bool(known & set(accepted.key) - present)
    return Change(
        vanished=accepted.outermost(name for name in accepted.columns if name not in present),
        retyped=tuple(
            (name, old, now.columns[name])
            for name, old in accepted.columns.items()
            if now.columns.get(name, old) != old
        ),
        added=now.outermost(name for name in now.columns if name not in known),
        lost_key=accepted.key if is_key_lost else (),
    )


def after_load(
    accepted: Outlines | None,
    now: Outlines,
    loaded: Collection[str],
    policy: Annotations,
    *,
    is_narrowed: bool,
) -> Outlines:
    """What counts as accepted once some streams are `loaded`, with no word from the user.

    What is new and was loaded is taken in. What has vanished or changed its type stays as it was.
    What one run leaves out, by a `select` that `is_narrowed`, is as new or as expected in the next.
    """
    if accepted is None:
        return now
    result = {name: old for name, old in accepted.items() if old.is_selected or name in now}
    for name, outline in now.items():
        old = accepted.get(name)
        is_unseen = is_narrowed and not outline.is_selected
        if old is None and (is_unseen or policy.new_streams == "block"):
            continue
        if not outline.is_selected:
            # Its columns are kept, or leaving it out once would let blocked ones in.
            result[name] = (
                old if old and is_narrowed else replace(old or outline, is_selected=False)
            )
        elif name not in loaded:
            continue
        elif old is None or not old.columns or old == outline:
            result[name] = outline
        else:
            unsent = set(outline.unsent).intersection(old.unsent if is_narrowed else outline.unsent)
            blocked = outline.beyond(old) if policy.new_columns == "block" else frozenset()
            columns = {n: kind for n, kind in outline.columns.items() if n not in blocked}
            columns |= {n: kind for n, kind in old.columns.items() if n not in unsent}
            kept = tuple(n for n in outline.unsent if n in unsent and n not in blocked)
            unlisted = old.unlisted if outline.unlisted is None else outline.unlisted
            result[name] = Outline(columns, kept, old.key or outline.key, unlisted=unlisted)
    return result


@dataclass(frozen=True)
class SourceRecord:
    """The ledger's record for one state ID and extractor, as one destination sees it."""

    ledger: Ledger
    key: str
    destination: str

    @classmethod
    def of(cls, ledger: Ledger, state_id: str, extractor: str, location: Any) -> SourceRecord:
        destination = hashlib.sha256(json.dumps(location).encode()).hexdigest()[:32]
        return cls(ledger, source_key(state_id, extractor), destination)

    def read(self) -> tuple[Outlines | None, dict[str, Any], bool]:
        """The accepted streams, what each stage's maps matched, and whether it was loaded last."""
        record = self.ledger.read(SOURCES, self.key) or {}
        is_last = any(d["id"] == self.destination for d in record.get("destinations", [])[:1])
        return self._accepted(record), record.get("stages", {}), is_last

    def update(
        self, change: Callable[[Outlines | None], Outlines], stages: Mapping[str, Any]
    ) -> None:
        """Store the accepted streams as `change` makes them, from what other shards have left."""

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

    def _accepted(self, record: Record) -> Outlines | None:
        """The accepted streams. A new destination has the last one's, so moving accepts nothing."""
        known = record.get("destinations") or []
        own = next((d for d in known if d["id"] == self.destination), known[0] if known else None)
        return None if own is None else {n: _loaded(each) for n, each in own["streams"].items()}


def source_key(state_id: str, extractor: str) -> str:
    return f"{state_id} {extractor}"


def _dumped(outline: Outline) -> dict[str, Any]:
    fields = {"columns": dict(outline.columns), "unsent": outline.unsent, "key": outline.key}
    data: dict[str, Any] = {name: value for name, value in fields.items() if value}
    if outline.unlisted is not None:
        data["unlisted"] = outline.unlisted
    return data if outline.is_selected else {**data, "selected": False}


def _loaded(data: Mapping[str, Any]) -> Outline:
    return Outline(
        data.get("columns", {}),
        tuple(data.get("unsent", ())),
        tuple(data.get("key", ())),
        data.get("selected", True),
        tuple(data["unlisted"]) if "unlisted" in data else None,
    )
