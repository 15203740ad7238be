"""Separability: which bookmarks of a partial run no stream that it leaves out can lean on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field

from meltano_dagster.errors import Problem
from meltano_dagster.singer.state import Path, Positions, StateLayout, container_of, is_position

_CODE = "progress-aside"
_READ_AGAIN = "The whole pair will read those rows again"
_ASIDE = "This run's progress is kept aside, for the next run of the same streams"


class Lineage(Struct, frozen=True):
    """What is known of which streams are read through which."""

    ancestors: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For each child stream: its parents, their parents, and so on."""
    known: frozenset[str] = frozenset()
    """The streams that lean on no bookmark but their own and their ancestors'."""

    def ancestors_of(self, streams: Collection[str]) -> set[str]:
        return {each for stream in streams for each in self.ancestors.get(stream, ())}

    def families(self, *others: set[str]) -> list[set[str]]:
        """The groups of streams that cannot run apart: relatives, and those of each of `others`."""
        families: list[set[str]] = []
        for tied in (*others, *({child, *line} for child, line in self.ancestors.items())):
            joined = tied.union(*(family for family in families if family & tied))
            families = [*(family for family in families if not family & tied), joined]
        return families


class Verdict(Struct, frozen=True):
    """Which of a partial run's bookmarks the state ID may take, and why not the others."""

    writable: Collection[Path] = ()
    reason: Problem | None = None


class Subset(Struct, frozen=True):
    """The streams of a partial run, and those that it leaves out."""

    layout: StateLayout
    lineage: Lineage
    running: frozenset[str]
    left_out: frozenset[str]

    def verdict(
        self, old: Positions, new: Positions, seen: Iterable[Mapping[Path, object]]
    ) -> Verdict:
        """Judge a move from `old` to `new`. `seen` has bookmarks that streams have kept before."""
        moved, owner = new.moved_since(old), self.layout.owner
        ancestors = self.lineage.ancestors_of(self.running)
        if new.shared != old.shared:
            keys = (k for k in (*new.shared, *old.shared) if new.shared.get(k) != old.shared.get(k))
            return Verdict(reason=_shared_position(next(keys)))
        accounted_for = self.running | ancestors | self.lineage.known
        if strays := [path for path in moved if owner(path) not in accounted_for]:
            return Verdict(reason=_shared_position(strays[0][-1]))

        leaning = self._leaning({container_of(path) for path in moved}, seen)
        child_of = {a: c for c in sorted(self.left_out) for a in self.lineage.ancestors.get(c, ())}
        writable, reason = set(), None
        for path in moved:
            stream = owner(path) or ""
            if stream not in self.running:  # Some taps tidy the bookmarks of all their streams.
                reason = reason or (_parent_left_out(stream) if stream in ancestors else None)
            elif stream in child_of:
                reason = _child_left_out(stream, child_of[stream])
            elif others := leaning[container_of(path)]:
                reason = _may_lean(others)
            else:
                writable.add(path)
        return Verdict(writable, reason)

    def _leaning(
        self, containers: Collection[Path], seen: Iterable[Mapping[Path, object]]
    ) -> dict[Path, list[str]]:
        """By where bookmarks lie, the streams left out that have not shown to keep one there."""
        unknown = self.left_out - self.lineage.known
        with_own: dict[Path, set[str | None]] = defaultdict(set)
        for bookmarks in seen if unknown else ():
            for path, mark in bookmarks.items():
                if is_position(mark):
                    with_own[container_of(path)].add(self.layout.owner(path))
        return {container: sorted(unknown - with_own[container]) for container in containers}


def _shared_position(key: str) -> Problem:
    return Problem(
        f"{_ASIDE}: it moved '{key}' in the state, which may serve the streams that were left out.",
        f"{_READ_AGAIN}. `independent_streams: true` cannot end that while the extractor keeps "
        "one position for several streams: run them together.",
        code=_CODE,
    )


def _may_lean(streams: list[str]) -> Problem:
    more = f" and {len(streams) - 1} more" if len(streams) > 1 else ""
    return Problem(
        f"{_ASIDE}: '{streams[0]}'{more} did not run, and with no bookmark of its own may resume "
        "from one of theirs.",
        f"{_READ_AGAIN}. If no stream does that, annotate the extractor with "
        "`dagster: {independent_streams: true}`.",
        code=_CODE,
    )


def _child_left_out(parent: str, child: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since '{child}' is read through it and is left out. "
        f"{_ASIDE}.",
        f"{_READ_AGAIN}. Run them together, or have `select` exclude '{child}'.",
        code=_CODE,
    )


def _parent_left_out(parent: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since it is left out, though others are read through "
        f"it. {_ASIDE}.",
        f"{_READ_AGAIN}. Run them together to end that.",
        code=_CODE,
    )
