"""A load from end to end: plan it, then for each part lock, check, deliver and commit."""

from __future__ import annotations

from functools import partial

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError, Problem
from meltano_dagster.load.capture.capture import advance_slot, capturing, settle_consumption
from meltano_dagster.load.delivery import Delivery, deliver
from meltano_dagster.load.guards.landing import rows_lost
from meltano_dagster.load.parts import raise_for, run_parts
from meltano_dagster.load.plan.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.report import report_of
from meltano_dagster.load.request import LoadRequest, route_of
from meltano_dagster.load.resume.locking import locked
from meltano_dagster.load.resume.lookback import remember_readings, warn_of_nulls
from meltano_dagster.load.resume.start import checked_start
from meltano_dagster.load.stored.table_notes import note_window
from meltano_dagster.load.transfer.pace import bottleneck_of, remember_pace
from meltano_dagster.load.transfer.sent_streams import remember_sent_streams
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.logs import remove_logs_before
from meltano_dagster.storage.session import StateSession


def load(context: RunContext, request: LoadRequest) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not.

    If a guard holds some streams back, the others load, and then this raises `RefusedError`.
    """
    pair, key = request.pair, request.state_key
    if request.window:
        windowed = context.workspace.with_settings(pair.extractor.name, request.window)
        context = context.within(windowed)
    name = key.id if key else route_of(pair.extractor, pair.loader)
    with context.logged(name), Inspector(context) as inspector:
        plan = plan_load(context, request, inspector)
        if plan.one_off and key:
            context.inform(
                f"With {plan.one_off.description}, this run keeps its progress aside, and leaves "
                f"the bookmarks of '{key.id}' as they are."
            )
        errors = run_parts(plan.parts, partial(_load_part, context, plan, inspector))
        if all(isinstance(error, PluginFailedError | RefusedError) for error in errors.values()):
            _remove_old_history(context, name)
        raise_for(context, plan, errors)


def _load_part(context: RunContext, plan: LoadPlan, inspector: Inspector, part: Part) -> None:
    delivery, succeeded = None, False
    try:
        with (
            locked(context, plan, part) as (session, resumption),
            plan.source_for(context, part) as source,
        ):
            start = checked_start(resumption, session, inspector, source)
            with capturing(context, start, source) as capture:
                delivery = deliver(context, start, capture, inspector, source)
                has_lost_rows = bool(delivery.losses)
                settle_consumption(context, capture, delivery.account, has_lost_rows=has_lost_rows)
                _raise_if_failed(context, delivery)
                _commit(context, delivery)
                advance_slot(context, capture, delivery.state)
        succeeded = True
    finally:
        if delivery:  # Only now is the state of a run that failed saved.
            context.emit(report_of(context, delivery, succeeded=succeeded))
    if delivery.held:
        raise RefusedError(delivery.held, plan.request, context.workspace)


def _raise_if_failed(context: RunContext, delivery: Delivery) -> None:
    """Raise if a plugin failed or rows are missing, once their bookmarks have been put back."""
    start, losses = delivery.start, delivery.losses
    if start.session and losses:
        start.session.revert(losses, start.resumption.with_lineage(start.policy))
    lost = rows_lost(start.plan, delivery.landings) if losses else None
    first = delivery.account.error or lost
    if first is None:
        return
    if lost and lost is not first:
        context.report(lost)
    for refusal in delivery.held:
        context.report(worded(refusal, start.plan.request, context.workspace))
    raise first


def _commit(context: RunContext, delivery: Delivery) -> None:
    """Save the state, and remember the source and the pace for the next load."""
    workspace, start, account = context.workspace, delivery.start, delivery.account
    if line := bottleneck_of(workspace, start.plan, start.part, account):
        context.inform(line)
    if start.session:
        _save_state(context, delivery, start.session)
    delivery.watch.commit()
    remember_pace(workspace, start.plan, start.part, account)
    note_window(workspace, start.plan.pipeline, start.plan.request, account.rows)


def _save_state(context: RunContext, delivery: Delivery, session: StateSession) -> None:
    start, account, lookback = delivery.start, delivery.account, delivery.lookback
    workspace, pair = context.workspace, start.plan.request.pair
    if not account.is_confirmed:
        message = f"The {pair.loader} never confirmed the last state of the {pair.extractor}."
        hint = "The next run starts from the last one that it did confirm."
        context.warn(Problem(message, hint, code="state-unconfirmed"))
    details = {
        "extractor": pair.extractor.name,
        "loader": pair.loader.name,
        "environment": workspace.environment_name,
        "rows": account.rows,
        "read_again": lookback.read_again,
        "has_held_back": bool(start.plan.held or delivery.held),
    }
    session.commit(details, sent=account.rows)
    warn_of_nulls(context, lookback)
    remember_readings(workspace.storage.ledger, start, lookback, session.stored.state)
    remember_sent_streams(workspace, start.plan, start.part, account)
    if problem := session.why_aside():
        context.warn(problem)


def _remove_old_history(context: RunContext, state_id: str) -> None:
    """Apply the project's retention. A fault here is none of the run's, so it only warns."""
    workspace = context.workspace
    try:
        retention = workspace.retention()
        remove_logs_before(workspace.directory, retention.cutoff)
        workspace.storage.states.prune(state_id, retention)
    except MeltanoDagsterError as error:
        context.warn(Problem(f"Old history was not removed. {error}", code="history-kept"))
