"""The streams that a state ID serves, whose bookmarks a run of fewer must not outrun."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.request import StateKeyKind
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.runs import Run

_NARROWING_EXTRAS = ("_select", "_select_filter", "_catalog")


class History(Struct, frozen=True):
    """What is known of the earlier runs under a state ID."""

    runs: Sequence[Run]
    """The latest ones, newest first."""
    ran: frozenset[str] | None
    """The streams that are remembered to have run, or None if nothing says."""

    @property
    def is_complete(self) -> bool:
        """Whether each stream that ran is remembered. Meltano's runs do not name theirs."""
        return self.ran == frozenset() or all(run.notes for run in self.runs)

    @property
    def ran_for_certain(self) -> frozenset[str] | None:
        if not self.is_complete:
            return None
        if self.ran is not None:
            return self.ran
        # 0.1.0 kept no ledger, but each of its runs that succeeded names its streams.
        named = (name for run in self.runs for name in run.details.get("rows") or ())
        return frozenset(named) or None


def served_streams(
    workspace: Workspace, plan: LoadPlan, history: History, policy: StatePolicy
) -> frozenset[str]:
    """The streams that the project selects for this run, and the ID's other ones.

    Those are the ones that have a bookmark or, if this run is narrowed, have run under the ID.
    """
    selection, layout = plan.selection, policy.layout
    assert selection
    remembered = history.ran or frozenset()
    chosen = frozenset(stream.id for stream in selection.chosen)
    selected = frozenset(stream.id for stream in selection.streams if stream.selected)
    # The next run may not have these extras.
    settings = plan.pipeline.extractor.settings
    varying = {extra for extra in _NARROWING_EXTRAS if settings.value_of(extra).may_vary}
    possible = selected
    if varying - {"_select_filter"}:
        possible = remembered.union(stream.id for stream in selection.streams)
    if possible <= chosen:
        return chosen
    positions = layout.split(policy.stored.state)
    served = chosen | (possible & layout.bookmarked(positions))
    if not varying or possible <= served:
        return served

    ran, is_own_id = history.ran_for_certain, _is_the_pairs_own_id(workspace, plan)
    if not ran and plan.request.is_narrowed and is_own_id:
        return served | selected
    if ran is None:
        # Only an ID that shows no sign of any other stream is taken to be for these alone.
        noted = {layout.owner(path) for path, mark in positions.bookmarks.items() if mark}
        is_wider = layout.has_shared_position(positions) or noted & (possible - chosen)
        ran = possible if is_own_id or is_wider else remembered
    return served | (possible & ran)


def streams_after(
    plan: LoadPlan, history: History, policy: StatePolicy, before: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """The streams to remember from now on. One that leaves and comes back is a newcomer."""
    if not (plan.moves_bookmarks and plan.selection):
        return before
    starts_anew = not (policy.stored.state or policy.stored.aside or policy.is_shard)
    # A stream that is left out has missed nothing, unless the state moved before it was served.
    is_certain = history.ran is not None and history.is_complete
    is_unknown = policy.left_out - (history.ran or set()) and not is_certain
    joining = policy.served if starts_anew or is_unknown else policy.running
    leaving = {stream.id for stream in plan.selection.streams} - policy.served
    staying = () if starts_anew else before or ()
    return tuple(sorted(joining.union(staying) - leaving))


def _is_the_pairs_own_id(workspace: Workspace, plan: LoadPlan) -> bool:
    key, pair = plan.request.state_key, plan.request.pair
    assert key
    is_named = key.kind is StateKeyKind.NAMED and key.id not in workspace.project.schedules
    return not is_named or key.names(pair.extractor, pair.loader)
