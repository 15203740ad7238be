"""Where a load resumes: the streams that its state ID serves, and the policy that follows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import msgspec

from meltano_dagster.load.memory import LoadMemory, recall, remember
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.lineage import find_lineage
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.request import StateKeyKind
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.expansion import references
from meltano_dagster.settings.sources import Store
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import Shard, StateLayout, StateStrategy, is_position
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage.runs import Run, RunState

_NARROWING_EXTRAS = ("_select", "_select_filter", "_catalog", "_metadata")
_RUNS_LOOKED_BACK = 20


@dataclass
class Resumption:
    """The maker of a part's state policy, from the project, the ledger and the extractor."""

    context: RunContext
    plan: LoadPlan
    part: Part

    def __post_init__(self) -> None:
        self._running = frozenset(stream.id for stream in self.part.streams or ())
        self._names = bookmark_names(self.plan.selection.streams if self.plan.selection else [])
        self._ran: frozenset[str] | None = None

    @property
    def shard(self) -> Shard | None:
        if self.part.shard is None:
            return None
        own = frozenset(name for name, stream in self._names.items() if stream in self._running)
        return Shard(str(self.context.run_id), self.part.shard, own)

    def policy(self, stored: StoredState) -> StatePolicy:
        """The policy for what is stored, once the state ID is locked."""
        plan, options, key = self.plan, self.plan.request.options, self.plan.request.state_key
        keeps_state = key is not None and key.kind is not StateKeyKind.GENERATED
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
            keeps_other_keys=keeps_state
            and options.strategy is StateStrategy.MERGE
            and not self._follows_a_failure,
        )
        if not (keeps_state and selection):
            return policy
        self._ran = self._recorded(stored)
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

    def note_that_it_runs(self, policy: StatePolicy) -> None:
        """Remember that the state ID serves these streams, and no others of the catalog.

        Its positions may move without those, so one that comes back is a newcomer again.
        """
        plan, ran = self.plan, self._ran
        selection = plan.selection
        if not (selection and plan.moves_bookmarks):
            return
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

    def _recorded(self, stored: StoredState) -> frozenset[str] | None:
        """The streams that have run under the state ID, or None if nothing says."""
        if not (stored.state or stored.aside):
            return frozenset()
        streams = recall(self.context.workspace.storage.ledger, self.plan.state_id).streams
        return None if streams is None else frozenset(streams)

    @cached_property
    def _latest_runs(self) -> list[Run]:
        assert self.plan.request.state_key
        runs = self.context.workspace.storage.runs
        return runs.latest(self.plan.request.state_key.id, limit=_RUNS_LOOKED_BACK)

    @property
    def _follows_a_failure(self) -> bool:
        """Whether the last run failed, and so may have left a page offset in the state."""
        ended = (run for run in self._latest_runs if run.state is not RunState.RUNNING)
        return any(run.state is RunState.FAIL for run in islice(ended, 1))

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
        """The streams that the files select, and that have run under the ID or have a bookmark."""
        key, pair = self.plan.request.state_key, self.plan.request.pair
        assert key
        chosen = frozenset(stream.id for stream in selection.chosen)
        selected, filtered = self._selected_in_files(selection)
        layout = policy.layout
        positions = layout.split(policy.stored.state)
        served = chosen | (selected & layout.bookmarked(positions))
        if filtered <= served:
            return served
        is_own = (
            key.kind is not StateKeyKind.NAMED
            or key.names(pair.extractor, pair.loader)
            or key.id in self.context.workspace.project.schedules
        )
        if is_own and Store.OVERRIDE in self._narrowing_stores:
            return served | filtered
        ran = self._ran_for_certain()
        if ran is None:
            # Only an ID that shows no sign of any other stream is taken to be for these alone.
            noted = {layout.owner(path) for path, mark in positions.bookmarks.items() if mark}
            is_wider = layout.has_shared_position(positions) or noted & (filtered - chosen)
            ran = filtered if is_own or is_wider else self._ran or frozenset()
        return served | (filtered & ran)

    @cached_property
    def _narrowing_stores(self) -> set[Store]:
        settings = self.plan.pipeline.extractor.settings
        sources = (settings.value_of(extra).source for extra in _NARROWING_EXTRAS)
        return {source.store for source in sources if source}

    def _selected_in_files(self, selection: Selection) -> tuple[frozenset[str], frozenset[str]]:
        """What the project's own `select` picks, and what of that its `select_filter` passes."""
        extractor, workspace = self.plan.pipeline.extractor, self.context.workspace
        everything = {stream.id for stream in selection.streams} | (self._ran or set())
        sources = [extractor.settings.value_of(extra).source for extra in _NARROWING_EXTRAS]
        if any(s and s.store.is_expanded and references(s.value) for s in sources[:3]):
            return frozenset(everything), frozenset(everything)  # A variable may say anything.
        if self._narrowing_stores.isdisjoint({Store.OVERRIDE, Store.ENV}):
            selected = frozenset(stream.id for stream in selection.streams if stream.selected)
            return selected, frozenset(stream.id for stream in selection.chosen)

        variables = {source.variable for source in sources if source}
        inputs = replace(
            workspace.inputs,
            shell={k: v for k, v in workspace.inputs.shell.items() if k not in variables},
            forced_env={k: v for k, v in workspace.inputs.forced_env.items() if k not in variables},
            forced_settings={},
        )
        settings = replace(workspace, inputs=inputs).resolver.plugin(extractor.plugin).settings
        if all(settings[e] == extractor.settings[e] for e in ("_select", "_catalog", "_metadata")):
            selected = frozenset(stream.id for stream in selection.streams if stream.selected)
        else:
            selected = _picked(
                everything, () if settings["_catalog"] else settings["_select"] or ()
            )
        return selected, frozenset(rules.filtered(selected, settings["_select_filter"] or ()))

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


def _picked(streams: Collection[str], select: Collection[str]) -> frozenset[str]:
    """The streams that a `select` picks. Excluding some columns leaves a stream selected."""
    patterns = [
        p for p in select if not (each := rules.Pattern.parse(p)).excludes or each.path == ("*",)
    ]
    return frozenset(rules.filtered(streams, patterns))
