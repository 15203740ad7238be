"""Keeping a run of some streams from changing where the others resume."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meltano_dagster.errors import Problem, Warn
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.load.subsets import own_names
from meltano_dagster.singer.state import (
    BOOKMARKS,
    CURRENTLY_SYNCING,
    State,
    bookmark_of,
    bookmarks_in,
)


@dataclass(frozen=True)
class StatePolicy:
    """Which state an extractor is given, and what a confirmed state may change."""

    stored: Mapping[str, Any]
    held: frozenset[str] = frozenset()
    """The names of the streams whose bookmarks stay as they are stored."""
    sent: frozenset[str] = frozenset()
    """The names of the streams that run, if others that share their state do not."""

    def saved(self, state: State) -> State:
        """The checkpoint as it may be saved."""
        if not (self.held or self.sent):
            return state
        kept = _restored(state, self.stored, self.held.union(self.shared_keys(state)))
        if bookmarks := bookmarks_in(state):
            kept[BOOKMARKS] = _restored(bookmarks, bookmarks_in(self.stored), self.held)
        return kept

    def shared_keys(self, state: Mapping[str, Any]) -> list[str]:
        """In a state with no bookmark for any stream that runs, the positions that have moved.

        One such as `last_synced` serves every stream, unless its key names one.
        """
        if not self.sent or bookmark_of(state, *self.sent) is not None:
            return []
        return [
            key
            for key, value in state.items()
            if isinstance(value, str | int | float)
            and value != self.stored.get(key)
            and key != CURRENTLY_SYNCING
            and not any(name in key for name in self.sent | self.held)
        ]

    def given(self, state: State) -> State:
        """The state to start from. Some taps skip each stream until the one that is named here."""
        if self.sent and state.get(CURRENTLY_SYNCING) not in (None, *self.sent):
            return {key: value for key, value in state.items() if key != CURRENTLY_SYNCING}
        return state


def policy_for(plan: LoadPlan, part: Part, stored: State, warn: Warn) -> StatePolicy:
    """Keep the bookmarks of the streams that are left out, and of those that they resume from."""
    selection, sent = plan.selection, part.streams or ()
    if selection is None or selection.is_all(sent):
        return StatePolicy({})
    sent_ids = {stream.id for stream in sent}
    unsent = {stream.id for stream in selection.streams if stream.selected} - sent_ids
    left_out = {stream.id for stream in selection.usual} - sent_ids
    held = set(left_out)
    # What the project's own filter leaves out is loaded under another state ID, or has a bookmark.
    for child in sorted(left_out | unsent.intersection(bookmarks_in(stored))):
        for ancestor in plan.ancestors.get(child, ()):
            if ancestor in sent_ids and ancestor not in held:
                warn(_keeps_its_bookmark(ancestor, child))
            held.add(ancestor)
    return StatePolicy(
        stored,
        own_names([stream for stream in selection.streams if stream.id in held], selection.streams),
        # A shard must see a position that streams share, in order to refuse it.
        own_names(sent if left_out and part.shard is None else (), selection.streams),
    )


def _keeps_its_bookmark(parent: str, child: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since '{child}' is read through it and is left out.",
        f"Its rows are read again until they run together, or `select` excludes '{child}'.",
    )


def _restored(entries: Mapping[str, Any], stored: Mapping[str, Any], keys: frozenset[str]) -> State:
    return {
        key: stored[key] if key in keys else value
        for key, value in entries.items()
        if key in stored or key not in keys
    }
