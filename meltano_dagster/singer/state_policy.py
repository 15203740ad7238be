"""The state policy: which state an extractor is given, and what its progress may change.

An ordinary run writes to its state ID. A partial one writes only the bookmarks that no stream
which it leaves out can lean on. All other progress is kept aside, for the next run of the same
kind. In doubt, rows are read again rather than skipped. Nothing here reads or writes anything.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import (
    CURRENTLY_SYNCING,
    Path,
    Positions,
    State,
    StateLayout,
    StateStrategy,
    container_of,
    is_position,
)

# Each subset of a pair's streams is a kind of run. The ones that ran longest ago give way.
MOST_KINDS_ASIDE = 200


@dataclass(frozen=True)
class Lineage:
    """What is known of which streams are read through which."""

    ancestors: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For each child stream: its parents, their parents, and so on."""
    known: frozenset[str] = frozenset()
    """The streams that lean on no bookmark but their own and their ancestors'."""

    def ancestors_of(self, streams: Collection[str]) -> set[str]:
        return {each for stream in streams for each in self.ancestors.get(stream, ())}


@dataclass(frozen=True)
class OneOff:
    """A run that differs from the usual one in its settings, and so never moves its bookmarks."""

    digest: str
    """The same for each run that differs in the same way."""
    description: str
    is_elsewhere: bool = False
    """Whether its rows go to another place, which has none of the usual ones."""
    is_branch: bool = False
    """Whether it starts from the usual state once, and from then on goes its own way."""


@dataclass(frozen=True)
class Aside:
    """The progress of one kind of run that the state ID could not take."""

    description: str
    streams: list[str]
    state: State | None
    """None for a shard that has only to say that it ran."""
    base: str | None
    """A digest of what it started from, without which it is void. None if nothing can void it."""
    run_id: str
    is_shard: bool = False
    has_succeeded: bool = False


@dataclass(frozen=True)
class StoredState:
    """All that is stored for a state ID: its state, and the progress aside by kind of run."""

    state: State = field(default_factory=dict)
    aside: Mapping[str, Aside] = field(default_factory=dict)


@dataclass(frozen=True)
class _Verdict:
    """Which of a partial run's bookmarks the state ID may take, and why not the others."""

    writable: Collection[Path]
    reason: Problem | None


@dataclass(frozen=True)
class StatePolicy:
    """The rules for one run, or one shard of it. Streams are named by their IDs.

    What the run has `reached` begins as `start`, and grows by `layout.merge` with each state that
    the loader confirms. The methods that store it take what is stored at that moment.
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

    # Where the run starts.

    @property
    def is_ordinary(self) -> bool:
        return not (self.left_out or self.one_off or self.is_shard)

    @property
    def is_refresh(self) -> bool:
        return self.full_refresh or bool(self.resync)

    @cached_property
    def start(self) -> State:
        """What the run resumes from: without, in a refresh, all that its streams resumed from."""
        return (
            self._forgetting(self._resumed, self._refreshed) if self.is_refresh else self._resumed
        )

    def given(self) -> State:
        """The state for the extractor."""
        if self.is_refresh and self._refreshed >= self.running:
            return {}
        # Some taps skip each stream until the one that is named here.
        is_foreign = self.start.get(CURRENTLY_SYNCING) not in (None, *self.running)
        if self.is_shard or (self.left_out and is_foreign):
            return {key: value for key, value in self.start.items() if key != CURRENTLY_SYNCING}
        return self.start

    def knowing(self, streams: Collection[str]) -> StatePolicy:
        """The same for an extractor without a catalog, once it has shown which streams it has."""
        policy = replace(self, layout=StateLayout({name: name for name in streams}))
        return replace(policy, resync=frozenset(streams)) if self.full_refresh else policy

    def resuming(self, full_table: Collection[str] = ()) -> frozenset[str]:
        """The running streams that would not be read from their first row."""
        given = self.layout.split(self.given())
        bookmarked = self.bookmarked(given)
        children = {s for s in self.running if bookmarked & self.lineage.ancestors.get(s, set())}
        sharing = self.running.difference(full_table) if self.has_shared_position(given) else ()
        return self.running & {*bookmarked, *children, *sharing}

    def would_skip_rows(self, newcomers: frozenset[str]) -> frozenset[str]:
        """Of streams that never ran under this ID, those for which its state is too far ahead."""
        old = self.layout.split(self._resumed)
        bookmarked = self.bookmarked(old)
        has_shared = self.has_shared_position(old)
        moved_by_children = self.lineage.ancestors_of((self.running | self.left_out) - newcomers)
        return frozenset(
            stream
            for stream in newcomers
            if (
                stream in moved_by_children
                if stream in bookmarked
                else bookmarked & self.lineage.ancestors.get(stream, set())
                or (has_shared and not (bookmarked and stream in self.lineage.known))
            )
        )

    def bookmarked(self, positions: Positions) -> set[str]:
        owners = (
            self.layout.owner(p) for p, mark in positions.bookmarks.items() if is_position(mark)
        )
        return set(filter(None, owners))

    def is_sure_to_go_aside(self, streams: Collection[str]) -> bool:
        """Whether it is known before the run that the state ID cannot take their progress."""
        leaning = self.left_out - self.lineage.known - self.bookmarked(self._old)
        return bool(
            self.one_off or leaning or self.lineage.ancestors_of(self.left_out) & {*streams}
        )

    def require_bookmarks_for_shards(self, reached: State) -> None:
        """Refuse a position that streams share, since shards could never move it."""
        new = self.layout.split(reached)
        if shared := list(new.shared):
            reason = f"it has the key '{shared[0]}' outside its streams' bookmarks"
        elif loose := [path for path in self._moved(new, self._old) if not self.layout.owner(path)]:
            reason = f"the bookmark '{loose[0][-1]}' is not named after a stream"
        else:
            return
        raise ConfigurationError(
            f"The extractor cannot run in shards, because its state is not per stream: {reason}.",
            "Remove `shards` from the extractor's annotations.",
        )

    # What is stored as it goes on.

    def before_sending(self, current: StoredState) -> StoredState:
        """What a refresh stores before the loader gets anything, and may empty its tables."""
        if self._forgets_usual_state:
            asides = {
                kind: aside
                for kind, aside in current.aside.items()
                if aside.base is None
                or (self.running and self._refreshed.isdisjoint(aside.streams))
            }
            now = self.layout.split(current.state)
            gone = self._old.bookmarks.keys() - self._usual.bookmarks.keys()
            marks = {path: mark for path, mark in now.bookmarks.items() if path not in gone}
            current = StoredState(Positions(marks, self._usual.rest).joined(), asides)
        return self.in_progress(current, self.start)

    def in_progress(self, current: StoredState, reached: State) -> StoredState:
        """What to store at a checkpoint, and if the run fails."""
        if self.is_ordinary:
            return StoredState(reached, current.aside)
        now = self.layout.split(current.state)
        return self._separated(current, now, self._usual, reached, has_succeeded=False)

    def after_success(self, current: StoredState, reached: State, last: State) -> StoredState:
        """What to store at the end. `last` is the last state that the loader confirmed, if any."""
        if self.is_ordinary:
            state = self._last_state(reached, last)
            return StoredState(state, self._valid(current.aside, state))
        if last and self.strategy is StateStrategy.REPLACE:
            reached = last
        now, usual = self.layout.split(current.state), self._old
        if self._forgets_usual_state:  # All of its rows are in, so the old positions hold again.
            now = Positions({**self._restorable(current.aside), **now.bookmarks}, usual.rest)
            usual = now if self.is_shard and not self.one_off else usual
        stored = self._separated(current, now, usual, reached, has_succeeded=True)
        stored = self._promoted(stored) if self.is_shard and not self.one_off else stored
        return replace(stored, aside=self._valid(stored.aside, stored.state))

    def reverted(self, reached: State, streams: Collection[str]) -> State:
        """What the run has reached, less all that would make these streams skip its rows."""
        new, start = self.layout.split(reached), self.layout.split(self.start)
        owners = self._resumed_through(streams, new, shared_too=new.shared != start.shared)
        if owners is None:
            return self.start
        marks = {p: m for p, m in new.bookmarks.items() if self.layout.owner(p) not in owners}
        marks |= {p: m for p, m in start.bookmarks.items() if self.layout.owner(p) in owners}
        return Positions(marks, new.rest).joined()

    def why_aside(self, stored: StoredState, reached: State) -> Problem | None:
        """Why an ordinary run will read rows again, once `after_success` has given `stored`."""
        aside = stored.aside.get(self._kind)
        if self.is_ordinary or self.one_off or not aside or aside.state is None:
            return None
        new = self.layout.split(reached)
        return self._verdict(new, self.running, self.left_out, self._old, stored).reason

    def resumed_next(self, stored: StoredState) -> State:
        """What the next run of this kind would resume from."""
        return replace(self, stored=stored)._resumed

    # Progress aside.

    @cached_property
    def _kind(self) -> str:
        return _digest([self.one_off and self.one_off.digest, sorted(self.running)])

    @cached_property
    def _resumed(self) -> State:
        usual = {} if self.one_off and self.one_off.is_elsewhere else self.stored.state
        aside = None if self.is_ordinary else self.stored.aside.get(self._kind)
        if aside is None or aside.state is None or not self._holds(aside, self.stored.state):
            return usual
        return aside.state if aside.base is None else self._with_others(aside, self._old).joined()

    def _with_others(self, aside: Aside, usual: Positions) -> Positions:
        """Its state, with the bookmarks of other streams, which it does not keep."""
        own = self.layout.split(aside.state or {})
        others = {p: m for p, m in usual.bookmarks.items() if self._is_others(p, aside.streams)}
        return Positions({**others, **own.bookmarks}, own.rest)

    def _base(self, usual: Positions, streams: Collection[str], state: State | None) -> str:
        """Other streams may go on meanwhile, unless this progress moved their bookmarks too."""
        moved, streams = self.layout.split(state or {}).bookmarks, set(streams)
        relevant = [
            (path, mark)
            for path, mark in usual.bookmarks.items()
            if is_position(mark) and (path in moved or not self._is_others(path, streams))
        ]
        return _digest([usual.shared, sorted(relevant, key=lambda item: item[0])])

    def _holds(self, aside: Aside, state: State) -> bool:
        return aside.base in (
            None,
            self._base(self.layout.split(state), aside.streams, aside.state),
        )

    def _valid(self, asides: Mapping[str, Aside], state: State) -> dict[str, Aside]:
        usual = self.layout.split(state) if asides else self._old
        return {
            kind: aside
            for kind, aside in asides.items()
            if aside.base in (None, self._base(usual, aside.streams, aside.state))
        }

    def _separated(
        self,
        current: StoredState,
        now: Positions,
        usual: Positions,
        reached: State,
        *,
        has_succeeded: bool,
    ) -> StoredState:
        """Give the state ID what is separable, and leave its other bookmarks as in `usual`."""
        new = self.layout.split(reached)
        verdict = self._verdict(new, self.running, self.left_out, self._old, current)
        marks = dict(now.bookmarks)
        for path in {**now.bookmarks, **usual.bookmarks, **new.bookmarks}:
            if self.layout.owner(path) in self.running:
                source = new if path in verdict.writable or not verdict.reason else usual
                marks.pop(path, None)
                marks.update({path: source.bookmarks[path]} if path in source.bookmarks else {})
        rest = now.rest
        if not self.one_off and rest.get(CURRENTLY_SYNCING) in list(self.running):
            rest = {key: value for key, value in rest.items() if key != CURRENTLY_SYNCING}
        written = Positions(marks, rest)
        asides = dict(current.aside)
        asides.pop(self._kind, None)
        if verdict.reason or self._must_report:
            asides[self._kind] = self._aside(
                new if verdict.reason else None, written, has_succeeded
            )
        state = current.state if written == self.layout.split(current.state) else written.joined()
        return StoredState(state, dict(list(asides.items())[-MOST_KINDS_ASIDE:]))

    def _aside(self, new: Positions | None, usual: Positions, has_succeeded: bool) -> Aside:
        one_off, streams = self.one_off, sorted(self.running)
        description = one_off.description if one_off else "some streams alone"
        if one_off and (one_off.is_elsewhere or one_off.is_branch):
            return Aside(description, streams, new.joined() if new else None, None, self.run_id)
        state = None
        if new:
            moved = self._moved(new, self._old)
            marks = {
                path: mark
                for path, mark in new.bookmarks.items()
                if path in moved or not self._is_others(path, self.running)
            }
            state = Positions(marks, new.rest).joined()
        base = self._base(usual, streams, state)
        return Aside(description, streams, state, base, self.run_id, self.is_shard, has_succeeded)

    # What is separable.

    def _verdict(
        self,
        new: Positions,
        running: Collection[str],
        left_out: frozenset[str],
        old: Positions,
        current: StoredState,
    ) -> _Verdict:
        if self.one_off:
            return _Verdict((), Problem(self.one_off.description))
        lineage, owner = self.lineage, self.layout.owner
        moved = self._moved(new, old)
        # A refresh is given no state, so what it does not mention it has not changed.
        if new.shared != old.shared and (new.shared or not self.is_refresh):
            keys = [k for k in (*new.shared, *old.shared) if new.shared.get(k) != old.shared.get(k)]
            return _Verdict((), _shared_position(keys[0]))
        ancestors = lineage.ancestors_of(running)
        for path in moved:
            if not any(owner(path) in each for each in (running, ancestors, lineage.known)):
                return _Verdict((), _shared_position(path[-1]))
        unknown = left_out - lineage.known
        beside = self._with_own_bookmarks(current) if unknown else {}
        leaning = {c: sorted(unknown - beside.get(c, set())) for c in set(map(container_of, moved))}
        child_of = {a: c for c in sorted(left_out) for a in lineage.ancestors.get(c, ())}
        writable, reason = set(), None
        for path in moved:
            stream = owner(path) or ""
            if stream not in running:
                reason = reason or (_parent_left_out(stream) if stream in ancestors else None)
            elif stream in child_of:
                reason = _child_left_out(stream, child_of[stream])
            elif others := leaning[container_of(path)]:
                reason = _may_lean(others)
            else:
                writable.add(path)
        return _Verdict(writable, reason)

    def _with_own_bookmarks(self, current: StoredState) -> dict[Path, set[str | None]]:
        """By where bookmarks lie, the streams that have shown to keep one of their own there."""
        found: dict[Path, set[str | None]] = defaultdict(set)
        states = [(self.stored.state, None), (current.state, None)]
        asides = [(each.state, each.streams) for each in current.aside.values() if each.state]
        for state, streams in [*states, *asides]:
            for path, mark in self.layout.split(state).bookmarks.items():
                owner = self.layout.owner(path)
                if is_position(mark) and (streams is None or owner in streams):
                    found[container_of(path)].add(owner)
        return found

    def _moved(self, new: Positions, old: Positions) -> dict[Path, None]:
        return dict.fromkeys(
            path
            for path, mark in new.bookmarks.items()
            if mark != old.bookmarks.get(path)
            and (is_position(mark) or is_position(old.bookmarks.get(path)))
        )

    def _is_others(self, path: Path, streams: Collection[str]) -> bool:
        owner = self.layout.owner(path)
        return owner is not None and owner not in streams

    def has_shared_position(self, positions: Positions) -> bool:
        """Beside streams' own bookmarks, one with no owner is that of a stream that has gone."""
        marks = [path for path, mark in positions.bookmarks.items() if is_position(mark)]
        return bool(positions.shared) or (bool(marks) and not any(map(self.layout.owner, marks)))

    @cached_property
    def _old(self) -> Positions:
        return self.layout.split(self.stored.state)

    # Shards.

    @cached_property
    def _must_report(self) -> bool:
        """Whether other shards wait to hear that this one has succeeded."""
        leaning = (self.running | self.left_out) - self.lineage.known - self.bookmarked(self._old)
        return self.is_shard and (bool(leaning) or self.is_refresh)

    def _is_fellow(self, aside: Aside) -> bool:
        return self.is_shard and aside.is_shard and aside.run_id == self.run_id

    def _promoted(self, stored: StoredState) -> StoredState:
        """Write the bookmarks that only streams of shards which have succeeded might lean on."""
        usual = self.layout.split(stored.state)
        done = {
            kind: aside
            for kind, aside in self._valid(stored.aside, stored.state).items()
            if self._is_fellow(aside) and aside.has_succeeded
        }
        waiting = (self.running | self.left_out).difference(*(a.streams for a in done.values()))
        held = {k: self._with_others(a, usual) for k, a in done.items() if a.state is not None}
        # A bookmark that two shards have moved is the position of both, and neither knows better.
        movers = [path for new in held.values() for path in self._moved(new, usual)]
        contested = {path for path, count in Counter(movers).items() if count > 1}
        marks, asides = dict(usual.bookmarks), dict(stored.aside)
        for kind, new in held.items():
            verdict = self._verdict(new, done[kind].streams, waiting, usual, stored)
            if not verdict.reason and contested.isdisjoint(verdict.writable):
                marks |= {path: new.bookmarks[path] for path in verdict.writable}
                written = Positions(marks, usual.rest)
                base = self._base(written, done[kind].streams, None)
                asides[kind] = replace(done[kind], state=None, base=base)
        if not waiting:
            asides = {k: a for k, a in asides.items() if k not in done or a.state is not None}
        state = stored.state if marks == usual.bookmarks else Positions(marks, usual.rest).joined()
        return StoredState(state, asides)

    # Refreshes.

    @cached_property
    def _refreshed(self) -> frozenset[str]:
        return self.running | self.resync if self.full_refresh else self.resync

    @property
    def _forgets_usual_state(self) -> bool:
        """Should a refresh fail, only that makes the next ordinary run finish it."""
        one_off = self.one_off
        return self.is_refresh and not (one_off and (one_off.is_elsewhere or one_off.is_branch))

    @cached_property
    def _usual(self) -> Positions:
        """The state ID's positions for as long as the run has not succeeded."""
        if not self._forgets_usual_state:
            return self._old
        return self.layout.split(self._forgetting(self.stored.state, self._refreshed))

    def _resumed_through(
        self, streams: Collection[str], positions: Positions, *, shared_too: bool
    ) -> set[str] | None:
        """The streams whose bookmarks these resume from, or None if it may be any position."""
        unknown = set(streams) - self.lineage.known
        without_own = set(streams) - self.bookmarked(positions)
        loose = any(not self.layout.owner(path) for path in positions.bookmarks)
        if (
            unknown & without_own
            or (shared_too and unknown)
            or (without_own and (shared_too or loose))
        ):
            return None
        return {*streams, *self.lineage.ancestors_of(streams)}

    def _forgetting(self, state: State, streams: frozenset[str]) -> State:
        old, served = self.layout.split(state), self.running | self.left_out
        owners = None
        if not streams >= served:
            shared_too = bool(old.shared) or any(
                not (self.layout.owner(path) or isinstance(mark, dict))
                for path, mark in old.bookmarks.items()
            )
            owners = self._resumed_through(streams, old, shared_too=shared_too)
        if owners is None:
            marks = {p: m for p, m in old.bookmarks.items() if self._is_others(p, served)}
            return Positions(marks, {}).joined()
        marks = {p: m for p, m in old.bookmarks.items() if self.layout.owner(p) not in owners}
        return Positions(marks, old.rest).joined()

    def _restorable(self, asides: Mapping[str, Aside]) -> dict[Path, Any]:
        """The bookmarks that the refresh forgot, though they are those of other streams."""
        shards = [
            aside for kind, aside in asides.items() if self._is_fellow(aside) and kind != self._kind
        ]
        if not all(shard.has_succeeded for shard in shards):
            return {}
        refreshed = self.running.union(*(shard.streams for shard in shards))
        return {
            p: m for p, m in self._old.bookmarks.items() if self.layout.owner(p) not in refreshed
        }

    def _last_state(self, reached: State, last: State) -> State:
        if last and self.strategy is StateStrategy.REPLACE:
            return last
        if not self.is_refresh:
            return reached
        old = self._old.bookmarks
        others = {p: m for p, m in old.items() if self.layout.owner(p) not in self._refreshed}
        return self.layout.merge(Positions(others, {}).joined(), reached) if last else reached


def _digest(value: Any) -> str:
    return hashlib.sha256(dump_json(value).encode()).hexdigest()[:16]


_READ_AGAIN = "The whole pair will read those rows again"
_ASIDE = "This run's progress is kept aside, for the next run of the same streams"


def _shared_position(key: str) -> Problem:
    return Problem(
        f"{_ASIDE}: it moved '{key}' in the state, which may serve the streams that were left out.",
        f"{_READ_AGAIN}. `independent_streams: true` cannot end that while the extractor keeps "
        "one position for several streams: run them together.",
    )


def _may_lean(streams: list[str]) -> Problem:
    more = f" and {len(streams) - 1} more" if len(streams) > 1 else ""
    return Problem(
        f"{_ASIDE}: '{streams[0]}'{more} did not run, and with no bookmark of its own may resume "
        "from one of theirs.",
        f"{_READ_AGAIN}. If no stream does that, annotate the extractor with "
        "`dagster: {independent_streams: true}`.",
    )


def _child_left_out(parent: str, child: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since '{child}' is read through it and is left out. "
        f"{_ASIDE}.",
        f"{_READ_AGAIN}. Run them together, or have `select` exclude '{child}'.",
    )


def _parent_left_out(parent: str) -> Problem:
    return Problem(
        f"'{parent}' keeps its old bookmark, since it is left out, though others are read through "
        f"it. {_ASIDE}.",
        f"{_READ_AGAIN}. Run them together to end that.",
    )
