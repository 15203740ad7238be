"""The state policy: which state an extractor is given, and what its progress may change.

An ordinary run writes to its state ID. A partial one writes only the bookmarks that no stream
which it leaves out can lean on. All other progress is kept aside, for the next run of the same
kind. In doubt, rows are read again rather than skipped. Nothing here reads or writes anything.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.separability import Lineage, Subset, Verdict
from meltano_dagster.singer.state import (
    Checkpoints,
    Path,
    Positions,
    State,
    StateLayout,
    StateStrategy,
    is_position,
    without_markers,
)

# Each subset of a pair's streams is a kind of run. The ones that ran longest ago give way.
MOST_KINDS_ASIDE = 200


class OneOff(Struct, frozen=True):
    """A run that differs from the usual one in its settings, and so never moves its bookmarks."""

    digest: str
    """The same for each run that differs in the same way."""
    description: str
    is_elsewhere: bool = False
    """Whether its rows go to another place, which has none of the usual ones."""
    is_branch: bool = False
    """Whether it starts from the usual state once, and from then on goes its own way."""


class Aside(Struct, frozen=True):
    """The progress of one kind of run that the state ID could not take."""

    description: str
    streams: list[str]
    """Empty if it is for all of them."""
    state: State
    base: str | None
    """A digest of what it started from, without which it is void. None if nothing can void it."""
    run_id: str
    place: str | None = None
    """A digest of the destination, if a refresh there is all that can outdate it."""
    earlier: Any = None
    """For the state of earlier settings: those, and what was remembered of it."""


class StoredState(Struct, frozen=True):
    """All that is stored for a state ID: its state, and the progress aside by kind of run."""

    state: State = field(default_factory=dict)
    aside: Mapping[str, Aside] = field(default_factory=dict)


class StatePolicy(Struct, frozen=True, dict=True):
    """The rules for one run, or one shard of it. Streams are named by their IDs.

    A run hands the extractor `given`, and follows what the loader confirms from `progress`. It
    stores `before_sending`, then `in_progress` at each checkpoint, and at last `after_success`.
    Those three take what is stored at that moment, which other shards may have changed.
    """

    stored: StoredState = field(default_factory=StoredState)
    """As it was when the run took its lock."""
    layout: StateLayout = field(default_factory=lambda: StateLayout({}))
    running: frozenset[str] = frozenset()
    """Empty for an extractor that has no catalog."""
    left_out: frozenset[str] = frozenset()
    """The other streams that the state ID serves."""
    lineage: Lineage = field(default_factory=Lineage)
    full_refresh: bool = False
    resync: frozenset[str] = frozenset()
    one_off: OneOff | None = None
    is_shard: bool = False
    run_id: str = ""
    strategy: StateStrategy = StateStrategy.REPLACE
    saves_early: bool = True
    """False if a confirmed state means nothing until the run has succeeded."""
    keeps_other_keys: bool = False
    """Whether keys beside the bookmarks stay too, if the run never mentions them."""
    place: str = ""
    """A digest of where its rows go."""

    # What kind of run it is.

    @property
    def is_ordinary(self) -> bool:
        return not (self.left_out or self.one_off or self.is_shard)

    @property
    def is_refresh(self) -> bool:
        return self.full_refresh or bool(self.resync)

    @cached_property
    def served(self) -> frozenset[str]:
        return self.running | self.left_out

    @cached_property
    def _refreshed(self) -> frozenset[str]:
        return self.running | self.resync if self.full_refresh else self.resync

    @cached_property
    def _kind(self) -> str:
        """The key of its progress aside."""
        return _digest([self.one_off and self.one_off.digest, sorted(self.running)])

    @property
    def _is_detached(self) -> bool:
        """Whether its rows go elsewhere, so that what the usual runs do is nothing to it."""
        return bool(self.one_off and (self.one_off.is_elsewhere or self.one_off.is_branch))

    @cached_property
    def _old(self) -> Positions:
        return self.layout.split(self.stored.state)

    def knowing(self, streams: Collection[str]) -> StatePolicy:
        """The same for an extractor without a catalog, once it has shown which streams it has."""
        policy = replace(self, layout=StateLayout({name: name for name in streams}))
        return replace(policy, resync=frozenset(streams)) if self.full_refresh else policy

    # Where it starts.

    @cached_property
    def start(self) -> State:
        """What the run resumes from: without, in a refresh, all that its streams resumed from."""
        return self._forgetting(self._resumed) if self.is_refresh else self._resumed

    def progress(self) -> Checkpoints:
        start = self.layout.split(self.start)
        carried = frozenset(start.shared if self.keeps_other_keys else ())
        return Checkpoints(self.layout, start, carried=carried)

    def given(self) -> State:
        """The state for the extractor."""
        if self.is_refresh and self._refreshed >= self.running:
            return {}
        # Some taps skip each stream until the one that a marker names.
        if self.is_shard or self.resync:
            return without_markers(self.start)
        own = (None, *self.running)
        return without_markers(self.start, lambda v: v not in own) if self.left_out else self.start

    @cached_property
    def _given(self) -> Positions:
        return self.layout.split(self.given())

    def resumed_next(self, stored: StoredState) -> State:
        """What the next run of this kind would resume from."""
        return replace(self, stored=stored)._resumed

    @cached_property
    def _resumed(self) -> State:
        """Its progress aside if that still holds, and else the state ID's."""
        aside = None if self.is_ordinary else self.stored.aside.get(self._kind)
        if aside is None or not self._holds(aside, self._old):
            return {} if self.one_off and self.one_off.is_elsewhere else self.stored.state
        return aside.state if aside.base is None else self._with_others(aside, self._old).joined()

    # What is known before it starts.

    def resuming(self, full_table: Collection[str] = ()) -> frozenset[str]:
        """The running streams that would not be read from their first row."""
        bookmarked = self.layout.bookmarked(self._given)
        children = {child for child, line in self.lineage.ancestors.items() if bookmarked & line}
        is_shared = self.layout.has_shared_position(self._given)
        sharing = self.running.difference(full_table) if is_shared else ()
        return self.running & {*bookmarked, *children, *sharing}

    def resyncable_apart(self, streams: frozenset[str]) -> frozenset[str]:
        """Those of the streams that can start from scratch while every other one resumes."""
        resuming, own = self.resuming(), streams & self.layout.bookmarked(self._given)
        unaided = frozenset(s for s in own if self.lineage.ancestors_of([s]) <= own)
        for some in (streams, unaided):
            resynced = replace(self, resync=self.resync | some)
            gone = self._given.bookmarks.keys() - resynced._given.bookmarks.keys()
            # A bookmark with no owner may be that of any other stream.
            is_theirs = some >= self.running or all(map(self.layout.owner, gone))
            if is_theirs and resuming - some <= resynced.resuming():
                return some
        return frozenset()

    def would_skip_rows(self, newcomers: frozenset[str]) -> frozenset[str]:
        """Of streams that the ID has not been serving, those for which its state is ahead."""
        old, lineage = self.layout.split(self._resumed), self.lineage
        bookmarked, is_shared = self.layout.bookmarked(old), self.layout.has_shared_position(old)
        others = self.served - newcomers
        moved_by_others = bookmarked & (others | lineage.ancestors_of(others))

        def is_late(stream: str) -> bool:
            ancestors = lineage.ancestors_of([stream])
            if is_shared and not (bookmarked and stream in lineage.known):
                return True
            if stream in bookmarked:
                return not moved_by_others.isdisjoint({stream, *ancestors})
            return not bookmarked.isdisjoint(ancestors)

        return frozenset(filter(is_late, newcomers))

    def is_sure_to_go_aside(self, streams: Collection[str]) -> bool:
        """Whether it is known before the run that the state ID cannot take their progress."""
        has_children_left_out = not self.lineage.ancestors_of(self.left_out).isdisjoint(streams)
        may_lean = self.left_out - self.lineage.known - self.layout.bookmarked(self._old)
        return bool(self.one_off or may_lean or has_children_left_out)

    def forgotten_too(self) -> set[str]:
        """The streams that a refresh does not cover, but whose positions it must forget."""
        if self._is_detached or not self.is_refresh:
            return set()
        others, bookmarked = self.served - self._refreshed, self.layout.bookmarked
        if self.layout.has_shared_position(self._old):
            return set(others)
        return (bookmarked(self._old) - bookmarked(self._usual)) & others

    def require_bookmarks_for_shards(self, state: State) -> None:
        """Refuse a position that streams share, since shards could never move it."""
        new = self.layout.split(state)
        if shared := list(new.shared):
            reason = f"it has the key '{shared[0]}' outside its streams' bookmarks"
        elif loose := [path for path in new.moved_since(self._old) if not self.layout.owner(path)]:
            reason = f"the bookmark '{loose[0][-1]}' is not named after a stream"
        else:
            return
        raise ConfigurationError(
            f"The extractor cannot run in shards, because its state is not per stream: {reason}.",
            "Remove `shards` from the extractor's annotations.",
            code="shards-unsafe",
        )

    # What is stored as it goes on.

    def before_sending(self, current: StoredState) -> StoredState:
        """What a refresh stores before the loader gets anything, and may empty its tables."""
        asides = {
            kind: kept
            for kind, aside in current.aside.items()
            if (kept := self._left_by_refresh(aside))
        }
        state = current.state
        if not self._is_detached:
            state = self._forgetting(state)
        return self.in_progress(StoredState(state, asides), self.start)

    def in_progress(self, current: StoredState, reached: State) -> StoredState:
        """What to store at a checkpoint, and if the run fails."""
        if self.is_ordinary:
            return StoredState(reached, current.aside)
        return self._separated(current, self.layout.split(reached))

    def after_success(self, current: StoredState, reached: State, last: State) -> StoredState:
        """What to store at the end. `last` is the last state that the loader confirmed, if any."""
        if self._is_whole(last):
            reached = last
        elif self.is_ordinary and self.is_refresh and last:
            reached = self._with_strangers(reached)
        stored = self.in_progress(current, reached)
        usual = self.layout.split(stored.state if stored.aside else {})
        asides = {kind: aside for kind, aside in stored.aside.items() if self._holds(aside, usual)}
        return StoredState(stored.state, asides)

    def reverted(self, reached: State, streams: Collection[str]) -> State:
        """What the run has reached, less all that would make these streams skip its rows."""
        new, start, owner = self.layout.split(reached), self.progress().positions, self.layout.owner
        owners = self._resumed_through(streams, new)
        if (
            owners is None
            or new.shared != start.shared
            or not all(map(owner, new.moved_since(start)))
        ):
            return self.start
        marks = {p: m for p, m in new.bookmarks.items() if owner(p) not in owners}
        marks |= {p: m for p, m in start.bookmarks.items() if owner(p) in owners}
        return Positions(marks, new.rest).joined()

    def why_aside(self, stored: StoredState, reached: State) -> Problem | None:
        """Why an ordinary run will read rows again, once `after_success` has given `stored`."""
        if self.is_ordinary or self.one_off or self._kind not in stored.aside:
            return None
        return self._verdict(self.layout.split(reached), stored).reason

    def _is_whole(self, last: State) -> bool:
        """Whether a last state stands by itself, so that what it lacks was dropped on purpose."""
        if not last or self.strategy is StateStrategy.REPLACE:
            return bool(last)
        if self.is_ordinary:
            return False
        # A tap that repeats the bookmark of a stream that it did not run repeats all that it keeps.
        read = self.running | self.lineage.ancestors_of(self.running)
        repeated = self.layout.of_others(self.layout.split(last), read)
        return any(is_position(m) and m == self._old.bookmarks.get(p) for p, m in repeated.items())

    # Partial and one-off runs.

    def _verdict(self, new: Positions, current: StoredState) -> Verdict:
        if self.one_off:
            return Verdict(reason=Problem(self.one_off.description, code="progress-aside"))
        subset = Subset(self.layout, self.lineage, self.running, self.left_out)
        return subset.verdict(self._usual, new, self._bookmarks_seen(current))

    def _bookmarks_seen(self, current: StoredState) -> Iterator[Mapping[Path, Any]]:
        yield self._old.bookmarks
        yield self.layout.split(current.state).bookmarks
        for aside in current.aside.values():
            marks, streams = self.layout.split(aside.state).bookmarks, set(aside.streams)
            yield {path: mark for path, mark in marks.items() if self.layout.owner(path) in streams}

    def _separated(self, current: StoredState, new: Positions) -> StoredState:
        """Lay over the stored state what is separable of `new`, and put the rest aside."""
        now, verdict = self.layout.split(current.state), self._verdict(new, current)
        marks = dict(now.bookmarks)
        for path in {**now.bookmarks, **self._usual.bookmarks, **new.bookmarks}:
            if self.layout.owner(path) in self.running:
                source = new if path in verdict.writable or not verdict.reason else self._usual
                marks.pop(path, None)
                marks.update({path: source.bookmarks[path]} if path in source.bookmarks else {})
        ended = () if self.one_off else tuple(self.running)
        written = Positions(marks, without_markers(now.rest, ended.__contains__))
        state = current.state if written == now else written.joined()

        asides = {kind: aside for kind, aside in current.aside.items() if kind != self._kind}
        if verdict.reason:
            asides[self._kind] = self._aside(new, written)
        return StoredState(state, dict(list(asides.items())[-MOST_KINDS_ASIDE:]))

    # Progress aside.

    def _aside(self, held: Positions, usual: Positions) -> Aside:
        streams = sorted(self.running)
        description = self.one_off.description if self.one_off else "some streams alone"
        if self._is_detached:
            return Aside(description, streams, held.joined(), None, self.run_id, self.place)
        # The bookmarks that it only repeated are taken from the state ID each time.
        repeated = self.layout.of_others(held, self.running).keys() - held.moved_since(self._usual)
        marks = {path: mark for path, mark in held.bookmarks.items() if path not in repeated}
        state = Positions(marks, held.rest).joined()
        return Aside(description, streams, state, self._base(usual, streams, state), self.run_id)

    def _with_others(self, aside: Aside, usual: Positions) -> Positions:
        """Its state, with the bookmarks of other streams, which it does not keep."""
        own = self.layout.split(aside.state)
        others = self.layout.of_others(usual, set(aside.streams))
        return Positions({**others, **own.bookmarks}, own.rest)

    def _base(self, usual: Positions, streams: Collection[str], state: State) -> str:
        """A digest of the positions that progress aside rests on.

        Other streams may go on meanwhile, unless this progress moved their bookmarks too.
        """
        moved, streams = self.layout.split(state).bookmarks, set(streams)
        relevant = [
            (path, mark)
            for path, mark in usual.resumable.items()
            if path in moved or not self.layout.is_of_another(path, streams)
        ]
        return _digest([usual.shared, sorted(relevant, key=lambda item: item[0])])

    def _holds(self, aside: Aside, usual: Positions) -> bool:
        return aside.base is None or aside.base == self._base(usual, aside.streams, aside.state)

    # Refreshes. Should one fail, only what it has forgotten makes the next run finish it.

    @cached_property
    def _usual(self) -> Positions:
        """The state ID's positions, less those that a refresh forgets. It gives none back."""
        forgets = self.is_refresh and not self._is_detached
        return self.layout.split(self._forgetting(self.stored.state)) if forgets else self._old

    def _forgetting(self, state: State) -> State:
        """A state less each position that the refreshed streams may resume from."""
        old, streams, owner = self.layout.split(state), self._refreshed, self.layout.owner
        owners = self._resumed_through(streams, old)
        if owners is None or streams >= self.served or self.layout.has_shared_position(old):
            return Positions(self.layout.of_others(old, self.served), {}).joined()
        # A bookmark with no owner may be theirs under another name.
        is_all_theirs = streams <= self.lineage.known & self.layout.bookmarked(old)
        gone = owners if is_all_theirs else {*owners, None}
        marks = {path: mark for path, mark in old.bookmarks.items() if owner(path) not in gone}
        return Positions(marks, old.rest).joined()

    def _resumed_through(self, streams: Collection[str], positions: Positions) -> set[str] | None:
        """The streams whose bookmarks these resume from, or None if it may be any stream's."""
        if set(streams) - self.lineage.known - self.layout.bookmarked(positions):
            return None
        return {*streams, *self.lineage.ancestors_of(streams)}

    def _left_by_refresh(self, aside: Aside) -> Aside | None:
        """What a refresh leaves of some progress aside.

        Other kinds of run that load into the same tables must forget their positions too.
        """
        if self.running and aside.streams and self._refreshed.isdisjoint(aside.streams):
            return aside
        if aside.base is not None:
            return aside if self._is_detached else None
        # 0.2.0 named no place, and had such progress only for other places than the usual one.
        is_here = self._is_detached if aside.place is None else aside.place == self.place
        return replace(aside, state=self._forgetting(aside.state)) if is_here else aside

    def _with_strangers(self, reached: State) -> State:
        """A state with the old bookmarks of streams that have gone, as Meltano keeps them."""
        owner = self.layout.owner
        if not all(map(owner, self.layout.split(reached).bookmarks)):
            return reached  # The tap keeps positions under other names, so those may be stale.
        strangers = {path: mark for path, mark in self._old.bookmarks.items() if not owner(path)}
        return self.layout.merge(Positions(strangers, {}).joined(), reached)


def _digest(value: Any) -> str:
    return hashlib.sha256(dump_json(value).encode()).hexdigest()[:16]
