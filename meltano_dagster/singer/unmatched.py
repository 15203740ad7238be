"""The rules of masking, for maps and exclusions alike: what misses its aim is refused.

A mask misses if it has never matched anything, if its name differs only in spelling from one that
passes, or if what it matched has gone while something new passes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct, field

from meltano_dagster.errors import Location
from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.likeness import Twins, letters, nearest

Matches = dict[str, set[str]]
"""By a mask's ID, the source's streams in which it has matched."""

IN_CLEAR = "As it stands, the data that it should change would be loaded unchanged."
_MOST_NAMED = 5


class Mask(Struct, frozen=True, eq=False):
    """Something written that looks for a stream or a column: a key, a rule or an exclusion."""

    id: str
    entry: str
    """How the annotation `unmatched` lists it."""
    name: str
    """That of the stream or the column."""
    title: str
    location: Location | None = None
    hides: frozenset[str] = frozenset()
    """The columns that it would hide in the stream that it looks for."""
    is_optional: bool = False
    """Whether it may match nothing without being listed."""
    is_key: bool = False
    hint: str | None = None


class Exposed(Struct, frozen=True):
    """A stream on its way to be loaded, with what passes of it unchanged."""

    origin: str
    """Its ID at the source."""
    name: str
    columns: Sequence[str]
    """Those that pass although nothing names them."""
    rules: Sequence[Mask] = ()
    """The masks that look for its columns."""
    kept: Collection[str] = ()
    """The columns that it names to have them pass."""
    has_own_key: bool = False
    is_limited: bool = False
    """Whether an allow-list lets nothing through but what is `kept`."""
    is_new: bool = False
    new_columns: Collection[str] = ()

    def shows(self, columns: frozenset[str] | set[str]) -> bool:
        """Whether one of these would pass. An allow-list may have meant to hide what it keeps."""
        return not columns.isdisjoint(self.kept if self.is_limited else self.columns)


class Evidence(Struct, frozen=True):
    """What is known of one plugin's masks, beside the streams at hand."""

    listed: Collection[str] = ()
    """The annotation `unmatched`."""
    before: Matches = field(default_factory=dict)
    """What has matched in earlier loads."""
    now: Matches = field(default_factory=dict)
    """What has matched in this one so far."""
    is_whole: bool = True
    """Whether all of the source's streams are at hand, as they are with a catalog."""

    def note(self, id_: str, streams: Iterable[str] = ()) -> None:
        self.now.setdefault(id_, set()).update(streams)

    def is_stray(self, mask: Mask) -> bool:
        """Whether it has never matched, and nothing says that it need not."""
        has_matched = mask.id in self.now or mask.id in self.before
        return not (has_matched or mask.is_optional or mask.entry in self.listed)

    def finds(self, mask: Mask, stream: Exposed) -> bool:
        return stream.origin in self.now.get(mask.id, ())

    def has_lost(self, mask: Mask, stream: Exposed) -> bool:
        return stream.origin in self.before.get(mask.id, ()) and not self.finds(mask, stream)


class Unmatched(Refusal, frozen=True):
    """A refusal that ends once its `entries` are listed. With no streams, it is only a warning."""

    entries: Sequence[str] = ()


def entry_for(stream: str, column: str = "") -> str:
    """How `unmatched` lists a key or a stream, and a rule or a column."""
    return f"{stream}.{column}" if column else stream


def missed_streams(
    masks: Sequence[Mask], streams: Sequence[Exposed], evidence: Evidence
) -> Iterator[Unmatched]:
    """The masks that miss the stream which they look for."""
    strays = dict.fromkeys(filter(evidence.is_stray, masks))
    unnamed = [s for s in streams if not (s.has_own_key or s.name in evidence.listed)]
    twins = Twins((mask.name, mask) for mask in masks if unnamed)
    lost = [m for m in masks if not m.is_optional and _has_lost_a_stream(m, evidence)]
    for stream in unnamed:
        misspelt = (mask for mask in twins.of(stream.name) if _may_be_for(mask, stream, evidence))
        renamed = (mask for mask in lost if _succeeds(mask, stream, evidence))
        if mask := next(misspelt, None):
            strays.pop(mask, None)
            yield _missed("misspelt-name", "matches no stream", mask, stream, [""], evidence)
        elif mask := next(renamed, None):
            how = "is new" if stream.is_new else "is the name that it now comes under"
            what = f"has lost a stream, and '{stream.name}' {how}"
            yield _missed("renamed", what, mask, stream, [""], evidence)
    if strays:
        hidden = {column for mask in strays for column in mask.hides}
        are_keys = any(mask.is_key for mask in strays)
        unlimited = [stream for stream in streams if not stream.is_limited]
        # A stream that arrives alone passes on its own key, since the others may yet come.
        doubtful = [stream for stream in streams if evidence.is_whole or not stream.has_own_key]
        suspects = [stream for stream in doubtful if stream.shows(hidden)]
        suspects += [stream for stream in unlimited if are_keys and not stream.has_own_key]
        what = "matches no stream" if evidence.is_whole else "matches no stream so far"
        held = suspects or (unlimited if evidence.is_whole else [])
        yield _stray(what, list(strays), held, [stream.name for stream in streams])


def _has_lost_a_stream(mask: Mask, evidence: Evidence) -> bool:
    return not evidence.before.get(mask.id, set()) <= evidence.now.get(mask.id, set())


def _may_be_for(mask: Mask, stream: Exposed, evidence: Evidence) -> bool:
    return not evidence.finds(mask, stream) and (not stream.is_limited or stream.shows(mask.hides))


def _succeeds(mask: Mask, stream: Exposed, evidence: Evidence) -> bool:
    """Whether a stream may be the one that a mask has lost."""
    if evidence.has_lost(mask, stream):
        return _may_be_for(mask, stream, evidence)
    # A glob's streams come and go, so only a column can show that one of them was renamed.
    is_borne_out = mask.id not in evidence.now or not mask.hides or stream.shows(mask.hides)
    return stream.is_new and is_borne_out and _may_be_for(mask, stream, evidence)


def missed_columns(streams: Sequence[Exposed], evidence: Evidence) -> Iterator[Unmatched]:
    """The masks that miss the column which they look for."""
    strays: dict[Mask, None] = {}
    explained: set[Mask] = set()
    suspects: list[Exposed] = []
    for stream in streams:
        missing = [mask for mask in stream.rules if not evidence.finds(mask, stream)]
        if stream.is_limited or not missing:
            continue
        unnamed = [c for c in stream.columns if entry_for(stream.name, c) not in evidence.listed]
        by_letters = {letters(column): column for column in unnamed}
        new = [column for column in unnamed if column in stream.new_columns]
        for mask in missing:
            twin = by_letters.get(letters(mask.name), mask.name)
            if twin != mask.name:
                explained.add(mask)
                yield _missed("misspelt-name", "matches no column", mask, stream, [twin], evidence)
            elif new and evidence.has_lost(mask, stream):
                what = f"has lost its column, and '{stream.name}.{new[0]}' is new"
                yield _missed("renamed", what, mask, stream, new, evidence)
                new = []  # One refusal lists them all.
        if own := dict.fromkeys(filter(evidence.is_stray, missing)):
            strays |= own
            suspects.append(stream)
    if masks := [mask for mask in strays if mask not in explained]:
        columns = dict.fromkeys(column for stream in suspects for column in stream.columns)
        yield _stray("matches no column", masks, suspects, columns)


def _missed(
    code: str, what: str, mask: Mask, stream: Exposed, columns: Sequence[str], evidence: Evidence
) -> Unmatched:
    """The refusal of a mask that seems meant for a stream, or for one of its `columns`."""
    entries = [mask.entry] if evidence.is_stray(mask) else []
    entries += [entry_for(stream.name, column) for column in columns]
    remedy = f"Did you mean '{columns[0] or stream.name}'? {IN_CLEAR}"
    held = {stream.origin: ""}
    return Unmatched(code, f"{mask.title} {what}.", held, [remedy], mask.location, entries)


def _stray(
    what: str, masks: Sequence[Mask], streams: Iterable[Exposed], names: Collection[str]
) -> Unmatched:
    first, *others = masks[:_MOST_NAMED]
    lines = [f"{first.title} {what}.", *(f"  Nor does {mask.title}." for mask in others)]
    if len(masks) > _MOST_NAMED:
        lines.append(f"  Nor do {len(masks) - _MOST_NAMED:,} more.")
    hints = []
    for mask in (first, *others):
        guess = nearest(mask.name, names)
        hints.append(mask.hint or (guess and f"Did you mean '{guess}'?"))
    return Unmatched(
        "unmatched",
        "\n".join(lines),
        {stream.origin: "" for stream in streams},
        list(dict.fromkeys(filter(None, hints))),
        first.location,
        [mask.entry for mask in masks],
    )
