"""Which of an extractor's streams a run sends, and what protects those that it leaves out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.discovery import Selection
from meltano_dagster.runtime.families import Families, heads_of
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.holds import Hold
from meltano_dagster.singer.state import bookmarks_in
from meltano_dagster.singer.subsets import (
    dealer,
    log_based_left_out,
    own_names,
    refuse_log_based_shards,
)


@dataclass(frozen=True)
class ShardChoice:
    """One of an extractor's shards, for a caller that runs each as a step of its own."""

    index: int
    known_streams: Sequence[str]
    heads: Mapping[str, str]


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
    families: Families,
) -> dict[int, list[Stream]]:
    if streams is None or not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} cannot run in shards, since it takes no catalog.",
            "Remove `shards` from its annotations.",
            extractor.location,
        )
    refuse_log_based_shards(selection.chosen, extractor.name)
    known = choice.known_streams if choice else [stream.id for stream in selection.chosen]
    heads = choice.heads if choice else heads_of(families)
    shard_of = dealer(known, heads, extractor.annotations.shards)
    parts: dict[int, list[Stream]] = {}
    for stream in streams:
        index = shard_of(stream.id)
        if choice is None or choice.index == index:
            parts.setdefault(index, []).append(stream)
    return parts


def guard_the_log(selection: Selection, stored: Mapping[str, Any], warn: Warn) -> None:
    """A filter may split log-based streams only if those left out never share this state."""
    left_out = log_based_left_out(selection.streams, {stream.id for stream in selection.chosen})
    if at_risk := [name for name in left_out if name in bookmarks_in(stored)]:
        raise ConfigurationError.of(_splits_the_log(at_risk))
    if left_out:
        warn(replace(_splits_the_log(left_out), hint=None))


def hold_for(
    selection: Selection,
    sent: Collection[Stream],
    families: Families,
    stored: Mapping[str, Any],
    warn: Warn,
) -> Hold:
    """Hold the bookmarks of the streams that are left out, and of those that they resume from."""
    sent_ids = {stream.id for stream in sent}
    unsent = {stream.id for stream in selection.streams if stream.selected} - sent_ids
    left_out = {stream.id for stream in selection.usual} - sent_ids
    held = set(left_out)
    # What the project's own filter leaves out is loaded under another state ID, or has a bookmark.
    for child in sorted(left_out | unsent.intersection(bookmarks_in(stored))):
        for ancestor in families.get(child, ()):
            if ancestor in sent_ids and ancestor not in held:
                warn(_keeps_its_bookmark(ancestor, child))
            held.add(ancestor)
    return Hold(
        stored,
        own_names([stream for stream in selection.streams if stream.id in held], selection.streams),
        own_names(sent if left_out else (), selection.streams),
    )


def _keeps_its_bookmark(parent: str, child: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since '{child}' is read through it and is left out.",
        f"Its rows are read again until they run together, or `select` excludes '{child}'.",
    )


def _splits_the_log(left_out: Sequence[str]) -> Problem:
    return Problem(
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        "Run all of the log-based streams together, or none of them.",
    )
