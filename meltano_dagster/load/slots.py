"""Replication slots. Reading one consumes it, so each may serve one state ID only."""

from __future__ import annotations

import re
from collections.abc import Iterable

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.load.request import StateKey, StateKeyKind
from meltano_dagster.masking.secrets import hide_url_secrets
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.ledger import Record, Topic

SLOTS = Topic("replication-slots", 1)

# The logs of these sources are kept for a time, whoever has read them.
_NOT_CONSUMED = re.compile("mysql|maria|mongo|dynamo|mssql|sqlserver|oracle|db2|kafka|salesforce")
_NAMES_A_SOURCE = re.compile(r"(.*[._])?(host|port|dbname|database|url|uri|dsn)")
_NAMES_A_SLOT = re.compile(r"(.*[._])?(slot|slot_name|tap_id)")
_URL = re.compile(r"\w[\w+]*://(?:[^/]*@)?(?P<host>[^:/?]*)(?::(?P<port>\d+))?/(?P<name>[^?]*)")


def reserve_slot(context: RunContext, plan: LoadPlan, part: Part, policy: StatePolicy) -> None:
    """Refuse to read changes that the state ID which the slot serves would then never get."""
    extractor, key = plan.pipeline.extractor, plan.request.state_key
    plugin = extractor.plugin
    streams = [stream.id for stream in part.streams or () if stream.is_log_based]
    if not streams or _NOT_CONSUMED.search(f"{plugin.definition.name} {plugin.executable}".lower()):
        return
    keeps_state = key is not None and key.kind is not StateKeyKind.GENERATED
    is_unsaved = plan.request.window is not None or not plan.request.options.save_state
    if is_unsaved or policy.is_sure_to_go_aside(streams):
        raise ConfigurationError(
            f"This run would not move the usual bookmarks of {', '.join(streams)}, but reading "
            "their replication slot consumes it, so the usual load would miss those changes.",
            "Run the whole pair as usual, or leave the log-based streams out of this run.",
        )
    storage, slot = context.workspace.storage, _slot_of(extractor)

    def reserved(record: Record | None) -> Record | None:
        if record != known:  # Another run came between, and has a right to it.
            return record
        return {"state_id": key.id} if key and keeps_state else record

    known = storage.ledger.read(SLOTS, slot)
    owner = known["state_id"] if known else None
    if key and owner == key.id:
        return
    if owner is None and not policy.stored.state:  # Meltano, and 0.1.0, kept no record.
        others = (i for i in storage.states.ids() if StateKey(i).is_beside(key, plugin))
        owner = _holding(context, others, streams, "lsn")
    elif owner:
        owner = _holding(context, [owner], streams, "") or _running(context, owner)
    if owner is None and (record := storage.ledger.update(SLOTS, slot, reserved)) != known:
        owner = record["state_id"] if record and key and record["state_id"] != key.id else None
    if owner:
        raise ConfigurationError(
            f"The {plugin} would read a replication slot that serves the state ID '{owner}'. "
            "Reading it consumes it, so each of the two would miss the other's changes.",
            "Give this load a slot of its own: an extractor that inherits from this one, with "
            f"another `replication_slot_name` (or `tap_id`). If '{owner}' is no longer used, "
            "`meltano-dagster state move` or `state clear` frees the slot.",
            plugin.location,
        )


def _holding(
    context: RunContext, state_ids: Iterable[str], streams: list[str], key: str
) -> str | None:
    """The first ID that has a position. With a `key`, one of these streams must have that."""
    for state_id in state_ids:
        state = context.workspace.storage.states.get(state_id).get("singer_state")
        marks = (bookmark_of(state or {}, stream) for stream in streams)
        if state and (not key or any(key in str(mark) for mark in marks if mark)):
            return state_id
    return None


def _running(context: RunContext, state_id: str) -> str | None:
    latest = context.workspace.storage.runs.latest(state_id, limit=1)
    return state_id if latest and latest[0].ended_at is None else None


def _slot_of(extractor: ResolvedPlugin) -> str:
    """The source and the slot's name, however the settings spell them, and with no secret."""
    settings = {
        name: str(v) for name, v in extractor.settings.flat().items() if v not in (None, "")
    }
    source = {
        name.replace("dbname", "database"): hide_url_secrets(value)
        for name, value in settings.items()
        if _NAMES_A_SOURCE.fullmatch(name)
    }
    if url := _URL.match(source.get("sqlalchemy_url", "")):
        source = {"host": url["host"], "port": url["port"] or "5432", "database": url["name"]}
    if "host" in source:
        source = {"port": "5432", **source, "host": source["host"].lower()}
    slot = sorted(value for name, value in settings.items() if _NAMES_A_SLOT.fullmatch(name))
    place = " ".join(f"{name}={value}" for name, value in sorted(source.items()))
    return " ".join([place or extractor.plugin.definition.name, *slot])
