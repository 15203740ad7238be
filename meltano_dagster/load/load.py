"""A load from end to end: plan it, and for each part lock, transfer and commit."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import ConfigurationError, Location, MeltanoDagsterError, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.load.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.request import LoadRequest, StateKeyKind, route_of
from meltano_dagster.load.state_policy import StatePolicy, policy_for
from meltano_dagster.load.subsets import own_names, refuse_split_log
from meltano_dagster.load.transfer import Transfer
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import Shard, State, StateStrategy
from meltano_dagster.storage.session import StateSession


def load(context: RunContext, request: LoadRequest) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not."""
    pair, key = request.pair, request.state_key
    if request.window:
        windowed = context.workspace.with_settings(pair.extractor.name, request.window)
        context = context.within(windowed)
    with context.logged(key.id if key else route_of(pair.extractor, pair.loader)):
        plan = plan_load(context, request)
        if len(plan.parts) == 1:
            _load_part(context, plan, plan.parts[0])
        else:
            _load_shards(context, plan)


def _load_shards(context: RunContext, plan: LoadPlan) -> None:
    """One that fails leaves the others to finish and to save their work."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    with ThreadPoolExecutor(max(len(plan.parts), 1)) as pool:
        outcomes = {part.label: pool.submit(_load_part, context, plan, part) for part in plan.parts}
    errors = {label: error for label, done in outcomes.items() if (error := done.exception())}
    if (first := next(iter(errors.values()), None)) is None:
        return
    for label, error in errors.items():
        if not isinstance(error, MeltanoDagsterError):
            raise error
        if str(error) != str(first):
            context.emit(Notice("error", f"{label}: {error}"))
    raise first


def _load_part(context: RunContext, plan: LoadPlan, part: Part) -> None:
    session, transfer, succeeded = None, None, False
    try:
        with ExitStack() as locks:
            session = _open_session(context, plan, part, locks)
            # Always second, so that two runs cannot wait for each other.
            files = files_written(context.workspace, plan.pipeline.loader, context.workspace.cwd)
            locks.enter_context(holding(context, files))
            policy, stored = StatePolicy({}), {}
            if session and plan.request.state_key:
                policy = policy_for(plan, part, session.state, context.warn)
                if plan.request.state_key.kind is not StateKeyKind.GENERATED:
                    stored = session.state
            arguments = _extractor_arguments(context, plan, part, policy.given(stored))
            context.inform(f"Running {part.label}.")
            transfer = Transfer(context, plan, part)
            if session:
                checkpoint = session.checkpoint
                transfer.on_confirmed = lambda state: checkpoint(policy.saved(state))
                transfer.on_tick = session.raise_if_failed
            transfer.run(arguments)
            if shared := policy.shared_keys(transfer.confirmed or {}):
                context.warn(
                    Problem(
                        f"The state's '{shared[0]}' keeps its old value, since it also serves the "
                        "streams that were left out.",
                        "These rows are read again until all of the streams run together.",
                    )
                )
            if session:
                session.commit(_details(context, plan, transfer))
        succeeded = True
    finally:
        if transfer:
            state = session.state if session else transfer.confirmed or {}
            context.emit(transfer.ended(succeeded=succeeded, state=state))


def _open_session(
    context: RunContext, plan: LoadPlan, part: Part, locks: ExitStack
) -> StateSession | None:
    key, options, selection = plan.request.state_key, plan.request.options, plan.selection
    if key is None:
        return None
    catalog = selection.streams if selection else []
    is_whole = part.shard is None and (not selection or selection.is_all(part.streams))
    replaces = is_whole and not options.full_refresh
    own = own_names(part.streams or (), catalog)
    session = context.workspace.storage.session(
        key.id,
        run_id=context.run_id,
        trigger=context.trigger,
        # Another run may have generated the same ID in the same second.
        force=options.force or key.kind is StateKeyKind.GENERATED,
        wait=context.waiter(f"the run that holds '{key.id}'") if options.waits else None,
        save=options.save_state,
        strategy=options.strategy or (StateStrategy.REPLACE if replaces else StateStrategy.MERGE),
        shard=None if part.shard is None else Shard(str(context.run_id), part.shard, own),
        streams={name for stream in catalog for name in (stream.id, stream.name)},
    )
    return locks.enter_context(session)


def _extractor_arguments(
    context: RunContext, plan: LoadPlan, part: Part, stored: State
) -> list[str]:
    request, extractor = plan.request, plan.request.pair.extractor
    arguments = []
    if plan.selection:
        refuse_split_log(plan.selection, stored, context.warn)
        arguments += plan.selection.arguments(context, {stream.id for stream in part.streams or ()})
    is_fresh = request.options.full_refresh or request.window
    state = {} if is_fresh else starting_state(context, plan.pipeline, stored)
    if state and "state" in extractor.capabilities:
        arguments += ["--state", private_json(context, "state", dump_json(state))]
    elif state:
        context.warn(
            Problem(
                f"There is state for the {extractor}, but it does not declare the `state` "
                "capability, so it starts from scratch.",
                "If it can resume, add `state` to its capabilities.",
                extractor.location,
            )
        )
    return arguments


def starting_state(context: RunContext, pipeline: Pipeline, stored: State) -> State:
    """The file that the `state` extra names, or else what is stored."""
    if not (name := pipeline.extractor.settings["_state"]):
        return stored
    path = context.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))


def _details(context: RunContext, plan: LoadPlan, transfer: Transfer) -> dict[str, Any]:
    return {
        "extractor": plan.request.pair.extractor.name,
        "loader": plan.request.pair.loader.name,
        "environment": context.workspace.environment_name,
        "rows": transfer.rows(),
    }
