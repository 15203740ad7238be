"""The one state ID that each replication slot serves, since reading a slot consumes it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import msgspec

from meltano_dagster.databases.slots import DEFAULT_SLOT, ignores_its_tap_id
from meltano_dagster.load.guards.log_based import slot_is_taken
from meltano_dagster.load.request import LoadRequest, StateKey
from meltano_dagster.load.stored.memory import recall, remember
from meltano_dagster.masking.secrets import hide_url_secrets
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.ledger import Topic
from meltano_dagster.storage.storage import Storage

_NAMES_A_SOURCE = re.compile(r"(.*[._])?(host|port|dbname|database|url|uri|dsn)")
_NAMES_A_SLOT = re.compile(r"(.*[._])?(slot|slot_name|tap_id)")
_URL = re.compile(r"\w[\w+]*://(?:[^/]*@)?(?P<host>[^:/?]*)(?::(?P<port>\d+))?/(?P<name>[^?]*)")


class Owner(msgspec.Struct, frozen=True):
    state_id: str


SLOTS = Topic("replication-slots", 1, Owner)


def take_slot(
    context: RunContext,
    request: LoadRequest,
    extractor: ResolvedPlugin,
    streams: Sequence[str],
    policy: StatePolicy,
) -> Refusal | None:
    """Note that the extractor's slot serves this state ID, or refuse if it serves another."""
    storage, key = context.workspace.storage, request.state_key
    is_shared = ignores_its_tap_id(context, extractor)
    slot = _slot_of(extractor, ignores_tap_id=is_shared)
    own = Owner(request.state_id) if request.state_id else None

    known, rival = storage.ledger.read(SLOTS, slot), None
    if known and known != own and _still_reads(storage, known.state_id, slot):
        rival = known.state_id
    elif not (known or policy.stored.state):  # Meltano, and 0.1.0, kept no record.
        others = (i for i in storage.states.ids() if StateKey(i).is_beside(key, extractor.plugin))
        rival = next((other for other in others if _has_lsn(storage, other, streams)), None)
    if own and not rival and known != own:
        # Another run may have come between.
        owner = storage.ledger.update(SLOTS, slot, lambda now: own if now == known else now)
        rival = owner.state_id if owner and owner != own else None
    if rival:
        return slot_is_taken(extractor.plugin, rival, ignores_tap_id=is_shared)
    if own:
        remember(storage.ledger, own.state_id, lambda m: msgspec.structs.replace(m, slot=slot))
    return None


def _still_reads(storage: Storage, state_id: str, slot: str) -> bool:
    if any(run.ended_at is None for run in storage.runs.latest(state_id, limit=1)):
        return True
    last = recall(storage.ledger, state_id).slot or slot
    return last == slot and bool(storage.states.singer_state(state_id))


def _has_lsn(storage: Storage, state_id: str, streams: Sequence[str]) -> bool:
    """Whether an ID of which no slot is on record has a position in the log for these streams."""
    if recall(storage.ledger, state_id).slot:
        return False
    state = storage.states.singer_state(state_id)
    return any("lsn" in str(bookmark_of(state, stream)) for stream in streams)


def _slot_of(extractor: ResolvedPlugin, *, ignores_tap_id: bool) -> str:
    """The source and the slot's name, however the settings spell them, and with no secret."""
    settings = {
        name: str(v) for name, v in extractor.settings.flat().items() if v not in (None, "")
    }
    if ignores_tap_id:
        del settings["tap_id"]
    source = {
        name.replace("dbname", "database"): hide_url_secrets(value)
        for name, value in settings.items()
        if _NAMES_A_SOURCE.fullmatch(name)
    }
    if url := _URL.match(source.get("sqlalchemy_url", "")):
        source = {"host": url["host"], "port": url["port"] or "5432", "database": url["name"]}
    if "host" in source:
        source = {"port": "5432", **source, "host": source["host"].lower()}
        source["host"] = source["host"].replace("localhost", "127.0.0.1")
    named = {value for name, value in settings.items() if _NAMES_A_SLOT.fullmatch(name)}
    slot = sorted(named - {DEFAULT_SLOT})
    place = " ".join(f"{name}={value}" for name, value in sorted(source.items()))
    return " ".join([place or extractor.plugin.definition.name, *slot])
