"""Switching settings: a state holds only for the settings that it was made with.

When they change, the state is kept aside as it was, with what is remembered of it. If they come
back, so does that state, and a run with other settings in between has made nothing skip rows.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.guards.earlier_rows import reloading
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.plan.settings_receipt import digest_of
from meltano_dagster.load.remedies import worded
from meltano_dagster.load.stored.memory import LoadMemory, SettingsReceipt, recall, remember
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.lookback import parse_time
from meltano_dagster.singer.state import Positions, State, StateLayout
from meltano_dagster.singer.state_policy import Aside, StoredState
from meltano_dagster.storage.session import StateSession

KEPT_FOR_SECONDS = 3 * 24 * 60 * 60

_MOST_KEPT = 20


class _Earlier(Struct):
    """What is kept beside a state that other settings have taken over."""

    settings: SettingsReceipt
    memory: LoadMemory
    left_at: float


class Switch(Struct, frozen=True):
    """A state ID as a run finds it, once its settings have been taken into account."""

    stored: StoredState
    memory: LoadMemory
    is_restored: bool = False
    """Whether a state that was kept aside has become the state."""
    changed: tuple[str, ...] = ()
    """The settings and mappings that differ from those which made the state."""


def switch_settings(
    context: RunContext, plan: LoadPlan, session: StateSession, *, follows_meltano: bool
) -> Switch:
    """Make the stored state the one that goes with this run's settings."""
    storage, state_id, settings = context.workspace.storage, plan.state_id, plan.settings
    memory = recall(storage.ledger, state_id)
    switch = Switch(session.stored, memory)
    has_earlier = any(aside.earlier for aside in session.stored.aside.values())
    if not plan.has_own_settings:
        return switch
    if memory.settings == settings and not (has_earlier or follows_meltano):
        return switch

    def switched(stored: StoredState) -> StoredState:
        nonlocal switch
        found = _after_meltano(stored, memory) if follows_meltano else (stored, memory)
        switch = switch_to(settings, *found, now=time.time(), run_id=str(context.run_id))
        if switch.is_restored and memory.slot and not has_moved:
            logged = {route.id for route in plan.routes if route.stream.is_log_based}
            switch = _except_for(switch, logged, stored.state, memory)
        return switch.stored

    def remembered(now: LoadMemory) -> LoadMemory:
        if switch.is_restored and now.slot and has_moved:
            now = replace(now, is_slot_consumed=True)  # Its changes since then went elsewhere.
        if switch.is_restored or follows_meltano:
            now = _with_state_of(switch.memory, now)
        return replace(now, settings=settings)

    # Of several shards, the first switches for all. A kill between two writes loses nothing.
    with storage.database.connect() as connection, connection.mutex(f"settings {state_id}"):
        memory = recall(storage.ledger, state_id)
        has_moved = memory.settings is None or memory.settings.place != settings.place
        session.amend(switched)
        if plan.saves_state:
            remember(storage.ledger, state_id, remembered)
        if switch.is_restored:
            session.amend(lambda stored: settled(settings, stored))
            context.inform("Resuming from the state that these settings last had.")
    # What is new to us may not be new since Meltano's run.
    return replace(switch, changed=()) if follows_meltano else switch


def say_what_changed(
    context: RunContext, plan: LoadPlan, changed: tuple[str, ...], resuming: Collection[str]
) -> None:
    """Say which settings are new to the streams that resume. A start date may move on each day."""
    if not (changed and resuming):
        return
    reason = (
        f"Since the last run, this has changed: {', '.join(changed)}. The streams resume from "
        "their bookmarks, so their earlier rows stay as they were loaded."
    )
    if changed == ("start_date",):
        context.inform(reason)
        return
    # The other shards find nothing changed any more.
    streams = plan.whole.routes.by_id if plan.shards else resuming
    warning = Refusal("settings-changed", reason, remedies=[reloading(plan, streams)])
    context.warn(worded(warning, plan.request, context.workspace))


def switch_to(
    settings: SettingsReceipt, stored: StoredState, memory: LoadMemory, *, now: float, run_id: str
) -> Switch:
    """Keep the state aside if other settings made it, and bring back one that these made."""
    last, asides, kept = memory.settings, dict(stored.aside), _kept(stored)
    restored = _to_restore(settings, last, kept)
    if last and _kind(last) not in (_kind(settings), *kept):
        kept[_kind(last)] = _Earlier(last, _with_state_of(memory, LoadMemory()), now)
        earlier = msgspec.to_builtins(kept[_kind(last)])
        aside = Aside("earlier settings", [], stored.state, None, run_id, last.place, earlier)
        asides[_kind(last)] = aside

    recent = [kind for kind, each in kept.items() if now - each.left_at < KEPT_FOR_SECONDS]
    for kind in kept.keys() - {*recent[-_MOST_KEPT:], restored}:
        del asides[kind]

    memory = replace(memory, settings=settings)
    if restored is None:
        changed = _changed(last, settings) if last else ()
        return Switch(StoredState(stored.state, asides), memory, changed=changed)
    # What subsets have kept aside since then was read under the other settings.
    asides = {kind: aside for kind, aside in asides.items() if aside.base is None}
    memory = _with_state_of(kept[restored].memory, memory)
    return Switch(StoredState(asides[restored].state, asides), memory, is_restored=True)


def settled(settings: SettingsReceipt, stored: StoredState) -> StoredState:
    """What to store once the memory is saved: the copy that these settings had aside goes.

    A state that they only borrowed, as that of an earlier start date, stays for its own settings.
    """
    own = _kind(settings)
    return StoredState(stored.state, {kind: a for kind, a in stored.aside.items() if kind != own})


def _except_for(
    switch: Switch, streams: Collection[str], state: State, memory: LoadMemory
) -> Switch:
    """The same, but these streams go on from a later state, as a slot cannot be read again."""
    layout = StateLayout({stream: stream for stream in streams})
    restored, later = layout.split(switch.stored.state), layout.split(state)
    own = {path: mark for path, mark in later.bookmarks.items() if layout.owner(path)}
    merged = Positions({**restored.bookmarks, **own}, restored.rest).joined()
    limits = {name: each for name, each in memory.limits.items() if name in streams}
    remembered = replace(switch.memory, limits=switch.memory.limits | limits)
    return Switch(StoredState(merged, switch.stored.aside), remembered, is_restored=True)


def _with_state_of(earlier: LoadMemory, memory: LoadMemory) -> LoadMemory:
    """A memory with what another says of its state, which goes aside and comes back with that."""
    return replace(
        memory, limits=earlier.limits, readings=earlier.readings, streams=earlier.streams
    )


def _after_meltano(stored: StoredState, memory: LoadMemory) -> tuple[StoredState, LoadMemory]:
    """Both after a run of Meltano's, whose filters are unknown. It outdates earlier states."""
    asides = {kind: aside for kind, aside in stored.aside.items() if not aside.earlier}
    return StoredState(stored.state, asides), replace(memory, limits={})


def _to_restore(
    settings: SettingsReceipt, last: SettingsReceipt | None, kept: Mapping[str, _Earlier]
) -> str | None:
    if _kind(settings) in kept:
        return _kind(settings)
    if last and _covers(last, settings):
        return None
    return next(
        (kind for kind in reversed(list(kept)) if _covers(kept[kind].settings, settings)), None
    )


def _covers(earlier: SettingsReceipt, settings: SettingsReceipt) -> bool:
    """Whether the settings are the earlier ones, but for a start date that may have moved on."""
    if (earlier.source, earlier.place) != (settings.source, settings.place):
        return False
    old, new = (parse_time(each.start_date or "") for each in (earlier, settings))
    return old is None or (new is not None and new >= old)


def _changed(last: SettingsReceipt, settings: SettingsReceipt) -> tuple[str, ...]:
    old, new = ({**each.source, "start_date": each.start_date} for each in (last, settings))
    return tuple(name for name in {**old, **new} if old.get(name) != new.get(name))


def _kind(settings: SettingsReceipt) -> str:
    return digest_of([settings.source, settings.place, settings.start_date])


def _kept(stored: StoredState) -> dict[str, _Earlier]:
    kept = {}
    for kind, aside in stored.aside.items():
        with suppress(msgspec.ValidationError):  # As for all progress aside of another sort.
            kept[kind] = msgspec.convert(aside.earlier, _Earlier)
    return kept
