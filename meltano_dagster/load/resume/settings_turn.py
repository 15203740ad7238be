"""The receipt of settings at work: what a run does about it, once it holds its state ID."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from meltano_dagster.load.guards.earlier_rows import reloading
from meltano_dagster.load.guards.limits import limits_of, other_loader, widened
from meltano_dagster.load.guards.settings import (
    Turn,
    after_meltano,
    turn_to,
    with_state_of,
)
from meltano_dagster.load.plan.plan import ALL_STREAMS, LoadPlan, Part
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.memory import Limits, LoadMemory, SettingsReceipt, recall, remember
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state_policy import StoredState
from meltano_dagster.storage.session import StateSession


def take_turn(
    context: RunContext,
    plan: LoadPlan,
    session: StateSession,
    settings: SettingsReceipt,
    *,
    follows_meltano: bool,
) -> Turn:
    """Make the stored state the one that goes with this run's settings."""
    storage, state_id = context.workspace.storage, plan.state_id
    memory = recall(storage.ledger, state_id)
    turn = Turn(session.stored, memory)
    if not _has_own_settings(plan):
        return turn
    has_earlier = any(aside.earlier for aside in session.stored.aside.values())
    if memory.settings == settings and not (has_earlier or follows_meltano):
        return turn

    def turned(stored: StoredState) -> StoredState:
        nonlocal turn
        found = after_meltano(stored, memory) if follows_meltano else (stored, memory)
        turn = turn_to(settings, *found, now=time.time(), run_id=str(context.run_id))
        has_moved = memory.settings is None or memory.settings.place != settings.place
        if turn.restored and memory.slot and not has_moved:
            logged = {route.id for route in plan.routes if route.stream.is_log_based}
            turn = turn.except_for(logged, stored.state, memory)
        return turn.stored

    def remembered(now: LoadMemory) -> LoadMemory:
        is_replaced = turn.restored or follows_meltano
        return with_state_of(turn.memory, now) if is_replaced else replace(now, settings=settings)

    # Of several shards, the first takes the turn for all. A kill between two writes loses nothing.
    with storage.database.connect() as connection, connection.mutex(f"settings {state_id}"):
        memory = recall(storage.ledger, state_id)
        session.amend(turned)
        if plan.saves_state:
            remember(storage.ledger, state_id, remembered)
        if turn.restored:
            session.amend(turn.settled)
            context.inform("Resuming from the state that these settings last had.")
    # What is new to us may not be new since Meltano's run.
    return Turn(turn.stored, turn.memory) if follows_meltano else turn


def limit_refusals(
    plan: LoadPlan, part: Part, memory: LoadMemory, resuming: Collection[str]
) -> list[Refusal]:
    """The refusals of streams whose bookmarks moved under a narrower filter, or another loader."""
    options, one_off = plan.request.options, plan.one_off
    if not (resuming and memory.limits) or options.accept_changes:
        return []
    limits = limits_of(plan.pipeline, part)

    def refusal(
        code: str, reason: str, judge: Callable[[Limits, Limits], str | None], accept: str
    ) -> list[Refusal]:
        known = (name for name in limits if name in memory.limits)
        facts = {name: judge(memory.limits[name], limits[name]) for name in known}
        held = {n: fact for n, fact in facts.items() if fact and n in {*resuming, ALL_STREAMS}}
        remedies = reloading(plan, held), Remedy("To go on as it is", "run", options={accept: True})
        return [Refusal(code, reason, held, remedies)] if held else []

    refusals = []
    if _has_own_settings(plan):
        reason = "These streams would resume without the earlier rows that a filter kept out:"
        refusals += refusal("filter-widened", reason, widened, "accept_changes")
    if not (options.accept_destination or (one_off and one_off.is_elsewhere)):
        reason = "Another loader package made these streams' tables, and this one may delete rows:"
        refusals += refusal("loader-changed", reason, other_loader, "accept_destination")
    return refusals


def say_what_changed(
    context: RunContext, plan: LoadPlan, turn: Turn, resuming: Collection[str]
) -> None:
    """Say which settings are new to the streams that resume. A start date may move on each day."""
    if not (turn.changed and resuming):
        return
    reason = (
        f"Since the last run, this has changed: {', '.join(turn.changed)}. The streams resume from "
        "their bookmarks, so their earlier rows stay as they were loaded."
    )
    if turn.changed == ("start_date",):
        context.inform(reason)
        return
    # The other shards find nothing changed any more.
    streams = plan.whole.routes.by_id if plan.shards else resuming
    warning = Refusal("settings-changed", reason, remedies=[reloading(plan, streams)])
    context.warn(worded(warning, plan.request, context.workspace))


def remember_limits(context: RunContext, plan: LoadPlan, part: Part) -> None:
    """Note what a part's bookmarks are about to move under."""
    if not (plan.saves_state and _has_own_settings(plan)):
        return
    limits = limits_of(plan.pipeline, part)

    def with_limits(memory: LoadMemory) -> LoadMemory:
        merged = {**memory.limits, **limits}
        return replace(
            memory, limits={name: each for name, each in merged.items() if each != Limits()}
        )

    remember(context.workspace.storage.ledger, plan.state_id, with_limits)


def _has_own_settings(plan: LoadPlan) -> bool:
    """Whether the state goes with this run's settings, and not with those that it overrides."""
    request = plan.request
    is_vouched_for = request.overridden is not None and request.overridden.keeps_usual_state
    keeps_state = plan.state_id is not None and "state" in request.pair.extractor.capabilities
    return keeps_state and not (plan.one_off or is_vouched_for)
