"""Drift in words: the changes that hold a stream back, and those that are only reported."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Change, Outlines
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.refusals import Refusal, Remedy

Changes = Mapping[str, Change]
"""By stream."""

_MOST_LINES = 20
_CHECK_ACCESS = "Check its config and its rights at the source."
_MAY_VARY = "If that is usual, list such streams in its annotation `variable_streams`."


def lost_source(extractor: Plugin, what: str, accept: Remedy) -> Refusal:
    """The refusal of a whole run, which has nothing left to load."""
    reason = f"The catalog of the {extractor} has lost {what}."
    return Refusal("source-lost", reason, {}, [_CHECK_ACCESS, accept], extractor.location)


def lost_streams(extractor: Plugin, streams: Collection[str], accept: Remedy) -> Iterator[Refusal]:
    """The refusal of streams that are gone, although `select` names them outright."""
    for name in sorted(streams):
        reason = (
            f"The catalog of the {extractor} has lost the stream '{name}', "
            "which its `select` names."
        )
        remedies = (_CHECK_ACCESS, accept)
        yield Refusal("stream-lost", reason, {name: ""}, remedies, extractor.location)


def empty_streams(extractor: Plugin, changes: Changes, printed: Sequence[str]) -> Iterator[Refusal]:
    """The refusal of streams with no columns. Accepting them would only load nothing."""
    empty = [name for name, each in changes.items() if each.is_empty and not each.is_variable]
    if not empty:
        return
    output = "".join(f"\n    {line}" for line in printed)
    evidence = [f"Its discovery printed:{output}"] if printed else []
    yield Refusal(
        "no-columns",
        f"The {extractor} has found no columns for some streams:",
        dict.fromkeys(empty, "It has no columns, not even its key."),
        [*evidence, f"{_CHECK_ACCESS} {_MAY_VARY}"],
        extractor.location,
    )


def broken_keys(
    extractor: Plugin, changes: Changes, source: Outlines, accept: Remedy
) -> Iterator[Refusal]:
    """The refusals of streams whose rows could not be merged as before."""
    for name, change in changes.items():
        blocked = change.blocked.intersection(source[name].key if name in source else ())
        if change.lost_key:
            reason = f"The {extractor} has lost the key of '{name}' ({', '.join(change.lost_key)})."
            remedies = (_CHECK_ACCESS, accept)
            yield Refusal("key-lost", reason, {name: ""}, remedies, extractor.location)
        elif blocked:
            reason = (
                f"The {extractor} has a key for '{name}' that needs the blocked column "
                f"'{min(blocked)}'."
            )
            yield Refusal("key-blocked", reason, {name: ""}, [accept], extractor.location)


def unblockable(extractor: Plugin, what: str, accept: Remedy) -> Refusal:
    """The refusal of a run in which something new cannot be left out."""
    return Refusal("cannot-block", f"The {extractor} {what}.", {}, [accept], extractor.location)


def waiting_sentences(changes: Changes) -> dict[str, list[str]]:
    """By stream, what waits for the user to accept it."""
    found = {name: list(change.waiting()) for name, change in changes.items()}
    return {name: sentences for name, sentences in found.items() if sentences}


def changed_source(extractor: Plugin, changes: Changes, accept: Remedy) -> Iterator[Refusal]:
    """The warning that is repeated until the changes are accepted."""
    waiting = waiting_sentences(changes)
    if not waiting:
        return
    remedies: list[Remedy | str] = [accept]
    if any(each.is_blocked or each.blocked.intersection(each.added) for each in changes.values()):
        remedies = [
            replace(accept, purpose="To accept this, and load what is left out"),
            "To leave it out for good, exclude it in the extractor's `select`.",
        ]
    reason = f"The source of the {extractor} has changed:{listed_sentences(waiting)}"
    yield Refusal("source-changed", reason, remedies=remedies)


def grown_source(
    extractor: Plugin, changes: Changes, resuming: Collection[str]
) -> Iterator[Refusal]:
    """The warning, given once, of what is new and is being loaded.

    `resuming` are the streams that go on from a bookmark, whose earlier rows lack a new column.
    """
    policy = extractor.annotations
    found, incomplete = {}, []
    for name, change in changes.items():
        if change.is_variable or change.is_blocked:
            continue
        is_said = change.is_new and policy.new_streams != "allow"
        added = () if policy.new_columns == "allow" else change.added
        columns = [f"`{each}` is new." for each in added if each not in change.blocked]
        if name in resuming and not change.is_new:
            columns += [f"`{each}` is now selected." for each in change.selected]
            incomplete += [name] if columns else []
        if is_said or columns:
            found[name] = ["It is new."] if is_said else columns
    if not found:
        return
    remedies: list[Remedy | str] = []
    if incomplete:
        purpose = "Rows that are already loaded lack the new columns. To fill them in"
        remedies.append(Remedy(purpose, "resync", tuple(incomplete)))
    if "block" not in (policy.new_columns, policy.new_streams):
        remedies.append(
            "To approve such additions in future, annotate it with `new_columns: block` and "
            "`new_streams: block`."
        )
    reason = f"The source of the {extractor} has grown, and all of this is loaded:"
    yield Refusal("source-grown", reason + listed_sentences(found), remedies=remedies)


def all_sentences(changes: Changes) -> dict[str, list[str]]:
    """By stream, everything that has changed, for one who accepts it."""
    found = {}
    for name, change in changes.items():
        sentences = [*change.losses(), *(["It is new."] if change.is_new else [])]
        sentences += [f"`{column}` is new." for column in change.added]
        if sentences:
            found[name] = sentences
    return found


def listed_sentences(sentences: Mapping[str, Sequence[str]]) -> str:
    lines = [f"{name}: {line}" for name, each in sentences.items() for line in each]
    if len(lines) > _MOST_LINES + 1:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more."]
    return "".join(f"\n  {line}" for line in lines)
