"""Drift: how a source's streams and columns differ from those that were last accepted."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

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

# The type of a column that was null in every row that its schema was inferred from.
_UNKNOWN = "any"


class Outline(Struct, frozen=True, omit_defaults=True):
    """What is kept of a stream. Of one that has never been selected, only that it exists."""

    columns: dict[str, str] = {}
    """The type of each column that is sent, and of each property inside one: `profile.phone`."""
    unsent: tuple[str, ...] = ()
    """The columns that `select` left out. If that was for one run, `columns` has them too."""
    key: tuple[str, ...] = ()
    is_selected: bool = field(default=True, name="selected")
    unlisted: tuple[str, ...] | None = None
    """The columns that it is sent with although its catalog lacks them. None if never watched."""

    @property
    def known(self) -> frozenset[str]:
        return frozenset((*self.columns, *self.unsent, *(self.unlisted or ())))

    @property
    def has_columns(self) -> bool:
        """Whether it has any of the source's. A tap adds those that start with `_sdc_`."""
        return any(not name.startswith("_sdc_") for name in (*self.columns, *self.unsent))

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


class Accepted(Struct, frozen=True):
    """The streams and columns that every state ID of an extractor may load."""

    streams: tuple[str, ...] = ()
    columns: dict[str, tuple[str, ...]] = {}
    """By stream. One that is not here has never shown any, so none of its columns is new."""


class Expected(Struct, frozen=True, dict=True):
    """What one state ID's source is compared with."""

    outlines: Outlines | None
    """As this state ID last accepted them. None before its first load."""
    accepted: Accepted | None
    """None before the extractor's first load."""
    policy: Annotations
    is_partial: bool = False
    """Whether the catalog is for one run, so that what it lacks has not left the source."""

    def outline(self, stream: str) -> Outline:
        return (self.outlines or {}).get(stream, _UNSEEN)

    def blocks(self, stream: str) -> bool:
        if self.policy.new_streams != "block" or self.accepted is None:
            return False
        return stream not in self.accepted_streams and stream not in (self.outlines or {})

    @cached_property
    def accepted_streams(self) -> frozenset[str]:
        return frozenset(self.accepted.streams if self.accepted else ())

    def accepted_columns(self, stream: str) -> frozenset[str]:
        """Those that any state ID may load."""
        return frozenset(self.accepted.columns.get(stream, ()) if self.accepted else ())

    def blocked(self, stream: str, columns: Iterable[str]) -> frozenset[str]:
        """Those of a stream's columns that must be accepted first."""
        if self.policy.new_columns != "block":
            return frozenset()
        accepted = self.outline(stream).known | self.accepted_columns(stream)
        return frozenset(columns) - accepted if accepted else frozenset()


class Change(Struct, frozen=True):
    """How one stream differs from what was expected."""

    is_new: bool = False
    is_gone: bool = False
    is_empty: bool = False
    """Whether it has no columns, as when a file is missing."""
    vanished: tuple[str, ...] = ()
    retyped: tuple[tuple[str, str, str], ...] = ()
    """Each column with its accepted type and its present one."""
    lost_key: tuple[str, ...] = ()
    """The accepted key, if the stream has it no more."""
    added: tuple[str, ...] = ()
    """The columns that are new at the source, blocked or not."""
    selected: tuple[str, ...] = ()
    """The columns that `select` used to leave out."""
    is_blocked: bool = False
    blocked: frozenset[str] = frozenset()
    """The new columns to leave out, unselected ones too: a tap may send those."""
    is_variable: bool = False

    def waiting(self) -> Iterator[str]:
        """A sentence for each part of it that waits to be accepted."""
        yield from self.losses()
        if self.is_blocked:
            yield "It is new, and is left out."
        left_out = (name for name in self.added if name in self.blocked)
        yield from (f"`{name}` is new, and is left out." for name in left_out)

    def losses(self) -> Iterator[str]:
        if self.is_gone and not self.is_variable:
            yield "The extractor no longer has this stream."
        if self.is_empty and not self.is_variable:
            yield "It has no columns."
        if self.lost_key:
            yield f"It has lost its key ({', '.join(self.lost_key)})."
        yield from (f"`{name}` has vanished." for name in self.vanished)
        yield from (f"`{name}` has changed from {old} to {new}." for name, old, new in self.retyped)


_UNSEEN = Outline(is_selected=False)
_NO_CHANGE = Change()


def outlines_of(catalog: Catalog) -> dict[str, Outline]:
    """The outline of each stream of a catalog. An `unsupported` one counts as absent."""
    source = {}
    for entry in catalog["streams"]:
        if own_metadata(entry).get("inclusion") == "unsupported":
            continue
        [stream] = streams_of({"streams": [entry]}, with_columns=False)
        if not stream.selected:
            source[stream.id] = _UNSEEN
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


def compare(expected: Expected, now: Outlines) -> dict[str, Change]:
    """The selected streams that have changed."""
    changes = {name: change_of(expected, name, outline) for name, outline in now.items()}
    changed = {name: change for name, change in changes.items() if change != _NO_CHANGE}
    return changed | gone_streams(expected, now)


def gone_streams(expected: Expected, present: Collection[str]) -> dict[str, Change]:
    return {
        name: Change(is_gone=True, is_variable=expected.policy.varies(name))
        for name, outline in (expected.outlines or {}).items()
        if outline.is_selected and name not in present and not expected.is_partial
    }


def change_of(expected: Expected, stream: str, now: Outline) -> Change:
    """What has vanished is judged by the state ID, and what is blocked by the extractor too."""
    if not now.is_selected:
        return _NO_CHANGE
    old, is_variable = expected.outline(stream), expected.policy.varies(stream)
    if not now.has_columns and (is_variable or _should_have_columns(old, now)):
        return Change(is_empty=not expected.is_partial, is_variable=is_variable)
    is_same = not now.unlisted and replace(old, unlisted=now.unlisted) == now
    if expected.accepted is None or is_same:
        return _NO_CHANGE
    known_streams = expected.accepted_streams if expected.outlines is None else expected.outlines
    known = old.known or expected.accepted_columns(stream) or now.known
    # The first load that is watched takes the unlisted columns as they are.
    taken = frozenset(now.unlisted or ()) if old.known and old.unlisted is None else frozenset()
    added = now.outermost(name for name in now.columns if name not in known)
    added += tuple(name for name in now.unlisted or () if name not in known and name not in taken)
    is_blocked = expected.blocks(stream)
    if expected.is_partial:
        old = now
    is_key_lost = set(old.key) != set(now.key) or bool(set(old.key) & old.known - now.known)
    return Change(
        is_new=stream not in known_streams,
        vanished=() if is_variable else _vanished(old, now),
        retyped=() if is_variable else _retyped(old, now),
        lost_key=old.key if old.columns and is_key_lost else (),
        added=added,
        selected=now.outermost(name for name in old.unsent if name in now.columns),
        is_blocked=is_blocked,
        blocked=frozenset() if is_blocked else expected.blocked(stream, now.known - taken),
        is_variable=is_variable,
    )


def _should_have_columns(old: Outline, now: Outline) -> bool:
    """Whether a stream that lists none of the source's columns is broken.

    A schema that has always been empty takes any column, unlike one that lists `_sdc_` columns.
    """
    return old.has_columns or bool(now.key and (now.columns or now.unsent) and not old.known)


def _vanished(old: Outline, now: Outline) -> tuple[str, ...]:
    present = now.known
    inside_nulls = tuple(f"{name}." for name, kind in now.columns.items() if kind == _UNKNOWN)
    absent = (name for name in old.columns if name not in present)
    return old.outermost(name for name in absent if not name.startswith(inside_nulls))


def _retyped(old: Outline, now: Outline) -> tuple[tuple[str, str, str], ...]:
    types = ((name, kind, now.columns.get(name, kind)) for name, kind in old.columns.items())
    return tuple(
        (name, was, new) for name, was, new in types if new != was and _UNKNOWN not in (was, new)
    )


def after_load(
    expected: Expected, now: Outlines, loaded: Collection[str], *, is_narrowed: bool
) -> dict[str, Outline]:
    """A state ID's outlines once some streams are `loaded`, with no word from the user.

    What is new and was loaded is taken in. What has vanished or changed its type stays as it was.
    What one run leaves out, by a `select` that `is_narrowed`, is as new or as expected in the next.
    """
    is_first = expected.outlines is None
    before = expected.outlines or {}
    missed = {
        name for name, change in gone_streams(expected, now).items() if not change.is_variable
    }
    result = {name: old for name, old in before.items() if name in now or name in missed}
    for name, outline in now.items():
        old, change = expected.outline(name), change_of(expected, name, outline)
        if expected.blocks(name):
            continue
        if change.is_empty:
            result[name] = old
        elif not outline.is_selected:
            if is_first or not is_narrowed:
                # Its columns are kept, or leaving it out once would let blocked ones in.
                result[name] = replace(old, is_selected=False)
        elif is_first or name in loaded:
            result[name] = _grown(old, outline, change.blocked, is_narrowed=is_narrowed)
    return result


def _grown(old: Outline, now: Outline, blocked: Collection[str], *, is_narrowed: bool) -> Outline:
    """An outline with what it has gained, and with nothing lost."""
    unlisted = old.unlisted
    if now.unlisted is not None:
        unlisted = tuple(name for name in now.unlisted if name not in blocked)
    if replace(now, unlisted=unlisted) == old:
        return old
    unsent = set(now.unsent).difference(blocked)
    if is_narrowed and old.columns:
        unsent.intersection_update(old.known)
    columns = {name: kind for name, kind in now.columns.items() if name not in blocked}
    for name, kind in old.columns.items():
        is_expected = is_narrowed or name not in unsent
        if is_expected and not (kind == _UNKNOWN and name in columns):
            columns[name] = kind
    key = (old.key if old.columns else ()) or now.key
    return Outline(columns, tuple(sorted(unsent)), key, unlisted=unlisted)


def after_accepting(
    expected: Expected, now: Outlines, streams: Collection[str], *, is_narrowed: bool
) -> dict[str, Outline]:
    """A state ID's outlines once the user has accepted some `streams` as they are."""
    others = after_load(expected, now, (), is_narrowed=is_narrowed)
    kept = {name: outline for name, outline in others.items() if name not in streams}
    for name in now.keys() & streams:
        is_skipped = expected.policy.varies(name) and not now[name].has_columns
        kept[name] = expected.outline(name) if is_skipped else now[name]
    return kept


def holding_back(
    expected: Expected, now: Outlines, after: Outlines, held: Collection[str]
) -> dict[str, Outline]:
    """The outlines `after` a load, with nothing taken in of the streams that it `held` back."""
    result = {name: outline for name, outline in after.items() if name not in held}
    for name in held:
        if name in (expected.outlines or {}):
            result[name] = expected.outline(name)
        elif name not in now:  # Only its bookmark told of it, and it is still to be missed.
            result[name] = Outline()
        elif expected.accepted is None or name in expected.accepted_streams:
            result[name] = _UNSEEN
    return result
