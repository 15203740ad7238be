"""Where a load resumes: the streams that its state ID serves, and the policy that follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from meltano_dagster.errors import Problem
from meltano_dagster.load.guards.settings import Turn, receipt_of
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.lineage import find_lineage
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.request import StateKeyKind
from meltano_dagster.load.resume.settings_turn import remember_limits, take_turn
from meltano_dagster.load.stored.memory import LoadMemory, Reading, remember
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import Shard, StateLayout, StateStrategy, is_position
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage.runs import Run, RunState
from meltano_dagster.storage.session import StateSession

_NARROWING_EXTRAS = ("_select", "_select_filter", "_catalog")
_RUNS_LOOKED_BACK = 20


@dataclass
class Resumption:
    """The maker of a part's state policy, from the project, the ledger and the extractor."""

    context: RunContext
    plan: LoadPlan
    part: Part
    turn: Turn = field(default_factory=lambda: Turn(StoredState(), LoadMemory()))

    def __post_init__(self) -> None:
        self._running = frozenset(stream.id for stream in self.part.streams or ())
        self._names = bookmark_names(self.plan.selection.streams if self.plan.selection else [])
        self._settings = receipt_of(self.plan.pipeline)
        self._ran: frozenset[str] | None = None
        """The streams that have run under the state ID, or None if nothing says."""

    @property
    def shard(self) -> Shard | None:
        if self.part.shard is None:
            return None
        own = frozenset(name for name, stream in self._names.items() if stream in self._running)
        return Shard(str(self.context.run_id), self.part.shard, own)

    @property
    def memory(self) -> LoadMemory:
        """What is remembered of the state that this run starts from."""
        return self.turn.memory

    def on_lock(self, session: StateSession) -> None:
        last = self._last_run
        by_meltano = last is not None and last.state is RunState.SUCCESS and not last.notes
        self.turn = take_turn(
            self.context, self.plan, session, self._settings, follows_meltano=by_meltano
        )

    def policy(self, stored: StoredState) -> StatePolicy:
        """The policy for what is stored, once the state ID is locked."""
        plan, options = self.plan, self.plan.request.options
        keeps_state = plan.state_id is not None
        # A run that failed may have left a page offset in the state.
        follows_a_failure = self._last_run is not None and self._last_run.state is RunState.FAIL
        # Such a tap may have a catalog to show, but it sends all of its streams whatever is asked.
        selection = plan.selection if plan.selection and plan.selection.flag else None
        is_whole = not selection or selection.is_all(self.part.streams)
        replaces = is_whole and not options.full_refresh and self.part.shard is None
        policy = StatePolicy(
            stored if keeps_state else StoredState(),
            StateLayout(self._names),
            self._running,
            full_refresh=options.full_refresh or plan.request.window is not None,
            resync=plan.request.resync & self._running,
            one_off=plan.one_off,
            is_shard=self.part.shard is not None,
            run_id=str(self.context.run_id),
            strategy=options.strategy
            or (StateStrategy.REPLACE if replaces else StateStrategy.MERGE),
            saves_early=not (plan.pipeline.destination.overwrites or self._is_airbyte),
            keeps_other_keys=options.strategy is StateStrategy.MERGE and not follows_a_failure,
            place=self._settings.place,
        )
        if not (keeps_state and selection):
            return policy
        if not (stored.state or stored.aside):
            self._ran = frozenset()
        elif self.memory.streams is not None:
            self._ran = frozenset(self.memory.streams)
        policy = replace(policy, left_out=self._served(selection, policy) - self._running)
        has_lineage = policy.left_out or policy.resync or self.part.shard is not None
        policy = self.with_lineage(policy) if has_lineage else policy
        return policy if policy.full_refresh or plan.one_off else self._catching_up(policy)

    def with_lineage(self, policy: StatePolicy) -> StatePolicy:
        return replace(policy, lineage=self._lineage)

    def resuming(self, policy: StatePolicy) -> frozenset[str]:
        """The streams that are not read in full. With no catalog, the state must tell."""
        if self.part.streams is not None:
            full = [s.id for s in self.part.streams if s.replication_method == "FULL_TABLE"]
            return policy.resuming(full)
        given = policy.layout.split(policy.given())
        names = [path[-1] for path, mark in given.bookmarks.items() if is_position(mark)]
        return frozenset([*names, *([ALL_STREAMS] if given.shared else ())])

    def last_reading(self) -> Reading | None:
        """For a stream whose reading is not remembered, the state ID's last run, if it had one."""
        successes = (run for run in self._latest_runs if run.state is RunState.SUCCESS)
        last = next(successes, self._last_run)
        return Reading(last.started_at) if last else None

    def note_that_it_runs(self, policy: StatePolicy) -> None:
        """Remember what the bookmarks move under, now that the loader is about to get rows."""
        others = policy.forgotten_too()
        if others and (self.plan.request.resync or policy.full_refresh):
            self.context.warn(_refresh_spreads(others))
        remember_limits(self.context, self.plan, self.part)
        if self.plan.moves_bookmarks and self.plan.selection:
            self._remember_streams(policy, self.plan.selection)

    def _remember_streams(self, policy: StatePolicy, selection: Selection) -> None:
        """Note which streams the state ID serves. One that leaves and comes back is a newcomer."""
        plan, ran = self.plan, self._ran
        is_shard = self.part.shard is not None
        starts_anew = not (policy.stored.state or policy.stored.aside or is_shard)
        joining = policy.running
        # A stream that is left out has missed nothing, unless the state moved before it was served.
        is_unknown = policy.left_out - (ran or set()) and (ran is None or not self._is_ledger_whole)
        if starts_anew or is_unknown:
            joining = policy.served
        leaving = {stream.id for stream in selection.streams} - policy.served
        if ran is not None and ran >= joining and ran.isdisjoint(leaving) and not starts_anew:
            return

        def changed(memory: LoadMemory) -> LoadMemory:
            before = () if starts_anew else memory.streams or ()
            return msgspec.structs.replace(
                memory, streams=tuple(sorted(joining.union(before) - leaving))
            )

        remember(self.context.workspace.storage.ledger, plan.state_id, changed)

    @cached_property
    def _lineage(self) -> Lineage:
        plan = self.plan
        if plan.lineage or not plan.selection:
            return plan.lineage or Lineage()
        return find_lineage(self.context, plan.pipeline.extractor, plan.selection)

    @property
    def _is_airbyte(self) -> bool:
        plugin = self.plan.request.pair.extractor
        return "tap-airbyte" in f"{plugin.executable} {plugin.pip_url}"

    @cached_property
    def _latest_runs(self) -> list[Run]:
        state_id, runs = self.plan.state_id, self.context.workspace.storage.runs
        return runs.latest(state_id, limit=_RUNS_LOOKED_BACK) if state_id else []

    @property
    def _last_run(self) -> Run | None:
        return next((run for run in self._latest_runs if run.state is not RunState.RUNNING), None)

    @property
    def _is_ledger_whole(self) -> bool:
        """Whether the ledger has every stream that ran. Meltano's runs do not name theirs."""
        return self._ran == frozenset() or all(run.notes for run in self._latest_runs)

    def _ran_for_certain(self) -> frozenset[str] | None:
        if not self._is_ledger_whole:
            return None
        if self._ran is not None:
            return self._ran
        # 0.1.0 kept no ledger, but each of its runs that succeeded names its streams.
        named = (name for run in self._latest_runs for name in run.details.get("rows") or ())
        return frozenset(named) or None

    def _served(self, selection: Selection, policy: StatePolicy) -> frozenset[str]:
        """The streams that the ID serves: those that the project selects for this run, and others.

        Those are the ones that have a bookmark or, if this run is narrowed, have run under the ID.
        """
        request, layout = self.plan.request, policy.layout
        positions = layout.split(policy.stored.state)
        chosen = frozenset(stream.id for stream in selection.chosen)
        selected = frozenset(stream.id for stream in selection.streams if stream.selected)
        varying = self._varying_extras()
        possible = selected
        if varying - {"_select_filter"}:
            possible = frozenset(stream.id for stream in selection.streams) | (self._ran or set())
        served = chosen | (possible & layout.bookmarked(positions))
        if not varying or possible <= served:
            return served
        ran = self._ran_for_certain()
        if not ran and request.is_narrowed and self._is_the_pairs_own_id:
            return served | selected
        if ran is None:
            # Only an ID that shows no sign of any other stream is taken to be for these alone.
            noted = {layout.owner(path) for path, mark in positions.bookmarks.items() if mark}
            is_wider = layout.has_shared_position(positions) or noted & (possible - chosen)
            ran = possible if self._is_the_pairs_own_id or is_wider else self._ran or frozenset()
        return served | (possible & ran)

    def _varying_extras(self) -> set[str]:
        """The extras that choose this run's streams, and that the next run may not have."""
        settings = self.plan.pipeline.extractor.settings
        return {extra for extra in _NARROWING_EXTRAS if settings.value_of(extra).may_vary}

    @property
    def _is_the_pairs_own_id(self) -> bool:
        key, pair = self.plan.request.state_key, self.plan.request.pair
        assert key
        is_schedules = key.id in self.context.workspace.project.schedules
        return (
            key.kind is not StateKeyKind.NAMED
            or is_schedules
            or key.names(pair.extractor, pair.loader)
        )

    def _catching_up(self, policy: StatePolicy) -> StatePolicy:
        """The policy with a resync of each new stream that would start from a moved position."""
        if not (self._ran and policy.stored.state and self._running - self._ran):
            return policy
        # Meltano may have run them since, but does not say so. In doubt, they are read again.
        policy = self.with_lineage(policy)
        if not (late := policy.would_skip_rows(self._running - self._ran) - policy.resync):
            return policy
        self.context.inform(
            f"Reading from the start, since earlier runs under this state ID left out "
            f"{', '.join(sorted(late))}, which would resume from a position that they moved."
        )
        return replace(policy, resync=policy.resync | late)


def bookmark_names(catalog: Collection[Stream]) -> dict[str, str]:
    """A stream's ID by each name that its bookmark may have. Tables in two schemas share a name."""
    uses = Counter(name for stream in catalog for name in {stream.id, stream.name})
    return {n: s.id for s in catalog for n in (s.id, s.name) if n == s.id or uses[n] == 1}


def _refresh_spreads(others: Collection[str]) -> Problem:
    return Problem(
        "This refresh forgets a position that its streams may resume from, so these are read from "
        f"the start too, by the next run that has them: {', '.join(sorted(others))}.",
        "If no stream resumes from another's bookmark, annotate the extractor with "
        "`independent_streams: true`.",
        code="refresh-spreads",
    )
