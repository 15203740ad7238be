"""Which of an extractor's streams a run sends, and what protects those that it leaves out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.discovery import Selection
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.parents import ancestors_of
from meltano_dagster.singer.subsets import log_based_left_out, refuse_log_based_shards, shard_of


@dataclass(frozen=True)
class ShardChoice:
    """One of an extractor's shards, for a caller that runs each as a step of its own."""

    index: int
    known_streams: Sequence[str]


def chosen_streams(
    extractor: Plugin, selection: Selection | None, only: frozenset[str] | None
) -> list[Stream] | None:
    """None for an extractor that has no catalog."""
    if only is None:
        return selection.chosen if selection else None
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot send some streams alone.",
            "Run all of its streams.",
        )
    if left_out := log_based_left_out(selection.chosen, only):
        raise ConfigurationError.of(_splits_the_log(left_out))
    if gone := sorted(only - {stream.id for stream in selection.chosen}):
        raise ConfigurationError(
            f"The {extractor} has no selected stream {', '.join(map(repr, gone))}.",
            "Run `meltano-dagster prepare` to bring its list of streams up to date.",
        )
    return [stream for stream in selection.chosen if stream.id in only]


def dealt_to_shards(
    extractor: Plugin,
    selection: Selection | None,
    streams: list[Stream] | None,
    choice: ShardChoice | None,
) -> dict[int, list[Stream]]:
    if streams is None or not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} cannot run in shards, since it takes no catalog.",
            "Remove `shards` from its annotations.",
            extractor.location,
        )
    refuse_log_based_shards(selection.chosen, extractor.name)
    known = sorted(choice.known_streams if choice else [s.id for s in selection.chosen])
    parts: dict[int, list[Stream]] = {}
    for stream in streams:
        index = shard_of(stream.id, known, extractor.annotations.shards)
        if choice is None or choice.index == index:
            parts.setdefault(index, []).append(stream)
    return parts


def guard_the_log(selection: Selection, stored: Mapping[str, Any], warn: Warn) -> None:
    """A filter may split log-based streams only if those left out never share this state."""
    left_out = log_based_left_out(selection.streams, {stream.id for stream in selection.chosen})
    if at_risk := _with_bookmarks(left_out, stored):
        raise ConfigurationError.of(_splits_the_log(at_risk))
    if left_out:
        warn(replace(_splits_the_log(left_out), hint=None))


def held_bookmarks(
    selection: Selection, sent: Collection[Stream], stored: Mapping[str, Any], warn: Warn
) -> set[str]:
    """The bookmarks that must not move: those of streams that feed one which is left out."""
    sent_ids = {stream.id for stream in sent}
    selected = [stream.id for stream in selection.streams if stream.selected]
    # One that a filter leaves out, and that has no bookmark here, is loaded under another state ID.
    sharing = {*(stream.id for stream in selection.chosen), *_with_bookmarks(selected, stored)}
    if not (left_out := sharing - sent_ids):
        return set()
    children = ancestors_of(left_out, selection.catalog, stored)
    held = [stream for stream in selection.streams if stream.id in children and stream.resumes]
    for stream in held:
        if stream.id in sent_ids:
            message = (
                f"'{stream.id}' keeps its old bookmark, since '{children[stream.id]}' is read "
                "through it and does not run with it."
            )
            warn(Problem(message, "Until they run together, these rows are read again each time."))
    return {name for stream in held for name in (stream.id, stream.name)}


def _with_bookmarks(names: Sequence[str], stored: Mapping[str, Any]) -> list[str]:
    bookmarks = stored.get("bookmarks")
    return [name for name in names if isinstance(bookmarks, dict) and name in bookmarks]


def _splits_the_log(left_out: Sequence[str]) -> Problem:
    return Problem(
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        "Run all of the log-based streams together, or none of them.",
    )
