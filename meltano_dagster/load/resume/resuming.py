"""Where a part of a load resumes: the policy that follows from what is stored for its state ID."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.load.plan.lineage import find_lineage
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.resume.served_streams import History, served_streams
from meltano_dagster.load.stored.memory import LoadMemory
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import StateLayout, StateStrategy
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage.runs import Run, RunState


class Resumption(Struct, frozen=True, dict=True):
    """A part, with all that was found for its state ID once that was locked."""

    context: RunContext
    plan: LoadPlan
    part: Part
    stored: StoredState = field(default_factory=StoredState)
    memory: LoadMemory = field(default_factory=LoadMemory)
    runs: Sequence[Run] = ()
    """The latest ones, newest first."""
    changed_settings: tuple[str, ...] = ()
    """The settings and mappings that differ from those which made the state."""

    @cached_property
    def history(self) -> History:
        if not (self.plan.state_id and self.plan.takes_catalog):
            return History(self.runs, None)
        ran = self.memory.streams if self.stored.state or self.stored.aside else ()
        return History(self.runs, None if ran is None else frozenset(ran))

    @cached_property
    def policy(self) -> StatePolicy:
        plan, policy = self.plan, self._policy_as_asked()
        if plan.state_id and plan.takes_catalog:
            served = served_streams(self.context.workspace, plan, self.history, policy)
            policy = replace(policy, left_out=served - policy.running)
            if policy.left_out or policy.resync or policy.is_shard:
                policy = self.with_lineage(policy)
            if not (policy.full_refresh or plan.one_off):
                policy = self._catching_up(policy)
        return self._resending(policy) if plan.pipeline.destination.overwrites else policy

    def with_lineage(self, policy: StatePolicy) -> StatePolicy:
        """The policy with the streams' parents, which may take a discovery to find."""
        return replace(policy, lineage=self._lineage)

    def resuming(self, policy: StatePolicy) -> frozenset[str]:
        """The streams that are not read in full. With no catalog, the state must tell."""
        if not self.plan.takes_state:
            return frozenset()
        if self.part.streams is not None:
            full = [s.id for s in self.part.streams if s.replication_method == "FULL_TABLE"]
            return policy.resuming(full)
        given = policy.layout.split(policy.given())
        names = frozenset(path[-1] for path in given.resumable)
        return names | {ALL_STREAMS} if given.shared else names

    def _policy_as_asked(self) -> StatePolicy:
        plan, part, options = self.plan, self.part, self.plan.request.options
        selection, extractor = plan.selection, plan.request.pair.extractor
        running, is_shard = frozenset(part.routes.by_id), part.shard is not None
        is_whole = not (selection and selection.flag) or selection.is_all(part.streams)
        replaces = is_whole and not (options.full_refresh or is_shard)
        usual_strategy = StateStrategy.REPLACE if replaces else StateStrategy.MERGE
        is_airbyte = "tap-airbyte" in f"{extractor.executable} {extractor.pip_url}"
        # A run that failed may have left a page offset in the state.
        last = last_ended(self.runs)
        follows_a_failure = last is not None and last.state is RunState.FAIL
        return StatePolicy(
            self.stored if plan.state_id else StoredState(),
            StateLayout(bookmark_names(part.routes.catalog)),
            running,
            full_refresh=options.full_refresh or plan.request.window is not None,
            resync=plan.request.resync & running,
            one_off=plan.one_off,
            is_shard=is_shard,
            run_id=str(self.context.run_id),
            strategy=options.strategy or usual_strategy,
            saves_early=not (plan.pipeline.destination.overwrites or is_airbyte),
            keeps_other_keys=options.strategy is StateStrategy.MERGE and not follows_a_failure,
            place=plan.settings.place,
        )

    @cached_property
    def _lineage(self) -> Lineage:
        plan = self.plan
        if plan.lineage or not plan.selection:
            return plan.lineage or Lineage()
        return find_lineage(self.context, plan.pipeline.extractor, plan.selection)

    def _catching_up(self, policy: StatePolicy) -> StatePolicy:
        """The policy with a resync of each new stream that would start from a moved position."""
        ran = self.history.ran
        if not (ran and policy.stored.state and policy.running - ran):
            return policy
        # Meltano may have run them since, but does not say so. In doubt, they are read again.
        policy = self.with_lineage(policy)
        late = policy.would_skip_rows(policy.running - ran) - policy.resync
        if not late:
            return policy
        self.context.inform(
            f"Reading from the start, since earlier runs under this state ID left out "
            f"{', '.join(sorted(late))}, which would resume from a position that they moved."
        )
        return replace(policy, resync=policy.resync | late)

    def _resending(self, policy: StatePolicy) -> StatePolicy:
        """The policy with a resync of each stream whose table the loader would replace."""
        resuming, routes = self.resuming(policy), self.part.routes
        known = list(routes) or list(map(routes.uncatalogued, resuming))
        replaced = frozenset(route.id for route in known if route.is_overwritten)
        if not (resuming and replaced):
            return policy
        loader = self.plan.request.pair.loader
        self.context.inform(f"The {loader} replaces its tables, so it is sent every row.")
        if replaced >= policy.running:
            return replace(policy, full_refresh=True)
        return replace(self.with_lineage(policy), resync=policy.resync | replaced)


def last_ended(runs: Sequence[Run]) -> Run | None:
    return next((run for run in runs if run.state is not RunState.RUNNING), None)


def bookmark_names(catalog: Collection[Stream]) -> dict[str, str]:
    """A stream's ID by each name that its bookmark may have. Tables in two schemas share a name."""
    uses = Counter(name for stream in catalog for name in {stream.id, stream.name})
    return {n: s.id for s in catalog for n in (s.id, s.name) if n == s.id or uses[n] == 1}
