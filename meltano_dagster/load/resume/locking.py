"""What a part holds while it runs: its state ID, and the loader's database file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from meltano_dagster.destinations.files import files_written
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.request import StateKeyKind
from meltano_dagster.load.resume.resuming import Resumption, bookmark_names, last_ended
from meltano_dagster.load.resume.settings_switch import switch_settings
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.singer.state import Shard
from meltano_dagster.storage.runs import RunState
from meltano_dagster.storage.session import StateSession

_RUNS_LOOKED_BACK = 20


@contextmanager
def locked(
    context: RunContext, plan: LoadPlan, part: Part
) -> Iterator[tuple[StateSession | None, Resumption]]:
    """Hold whichever of them it has. This gives the state's session, and what was found there."""
    workspace, session = context.workspace, _session(context, plan, part)
    files = files_written(workspace, plan.pipeline.loader, workspace.cwd)
    # Always in this order, so that two runs cannot wait for each other.
    with session or nullcontext():
        resumption = Resumption(context, plan, part)
        if session:
            resumption = _as_stored(context, plan, part, session)
            session.follow(resumption.policy)
        with holding(context, files):
            yield session, resumption


def _session(context: RunContext, plan: LoadPlan, part: Part) -> StateSession | None:
    key, options = plan.request.state_key, plan.request.options
    if key is None:
        return None
    shard = None
    if part.shard is not None:
        names = bookmark_names(part.routes.catalog)
        own = frozenset(name for name, id_ in names.items() if id_ in part.routes.by_id)
        shard = Shard(str(context.run_id), part.shard, own)
    return context.workspace.storage.session(
        key.id,
        run_id=context.run_id,
        trigger=context.trigger,
        # Another run may have generated the same ID in the same second.
        force=options.force or key.kind is StateKeyKind.GENERATED,
        wait=context.waiter(f"the run that holds '{key.id}'") if options.waits else None,
        save=options.save_state,
        shard=shard,
    )


def _as_stored(
    context: RunContext, plan: LoadPlan, part: Part, session: StateSession
) -> Resumption:
    """The part's resumption from the state that goes with this run's settings."""
    storage, state_id = context.workspace.storage, plan.state_id
    runs = storage.runs.latest(state_id, limit=_RUNS_LOOKED_BACK) if state_id else []
    last = last_ended(runs)
    by_meltano = last is not None and last.state is RunState.SUCCESS and not last.notes
    switch = switch_settings(context, plan, session, follows_meltano=by_meltano)
    return Resumption(context, plan, part, session.stored, switch.memory, runs, switch.changed)
