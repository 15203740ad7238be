"""Log-based streams, which are read from a database's log of changes and not from its tables.

They share one position in that log, so a run takes all of them or none. PostgreSQL keeps that
position in a replication slot, which reading consumes, so a slot serves one state ID only.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import msgspec

from meltano_dagster.errors import ConfigurationError, Problem, Warn
from meltano_dagster.load.memory import recall, remember
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.request import LoadRequest, StateKey, StateKeyKind
from meltano_dagster.masking.secrets import hide_url_secrets
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.state import bookmark_of, bookmarks_in
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.ledger import Ledger, Record, Topic

# By slot, the `state_id` that it serves.
SLOTS = Topic("replication-slots", 1, Record)

# The logs of these sources are kept for a time, whoever has read them.
_NOT_CONSUMED = re.compile("mysql|maria|mongo|dynamo|mssql|sqlserver|oracle|db2|kafka|salesforce")
_NAMES_A_SOURCE = re.compile(r"(.*[._])?(host|port|dbname|database|url|uri|dsn)")
_NAMES_A_SLOT = re.compile(r"(.*[._])?(slot|slot_name|tap_id)")
_URL = re.compile(r"\w[\w+]*://(?:[^/]*@)?(?P<host>[^:/?]*)(?::(?P<port>\d+))?/(?P<name>[^?]*)")
_DEFAULT_SLOT = "tappostgres"  # That of MeltanoLabs' tap-postgres.
_SNAPSHOTS = ("auto_bootstrap_log_based", "log_based_single_connection")
# Airbyte's source reads all of its streams from this slot, though its catalog does not say so.
_AIRBYTE_SLOT = "airbyte_config.replication_method.replication_slot"


def refuse_partial_log(selection: Selection, asked_for: Collection[str]) -> None:
    """Refuse a subset that has some of the log-based streams, and not all."""
    if left_out := log_based_left_out(selection.chosen, asked_for):
        raise ConfigurationError.of(_splits_the_log(left_out))


def refuse_split_log(selection: Selection, stored: Mapping[str, Any], warn: Warn) -> None:
    """Refuse a filter that leaves out a log-based stream which shares this state."""
    left_out = log_based_left_out(selection.streams, {stream.id for stream in selection.chosen})
    if at_risk := [name for name in left_out if name in bookmarks_in(stored)]:
        raise ConfigurationError.of(_splits_the_log(at_risk))
    if left_out:
        warn(replace(_splits_the_log(left_out), hint=None))


def log_based_left_out(streams: Sequence[Stream], chosen: Collection[str]) -> list[str]:
    """The log-based streams that a subset lacks, if it holds any other log-based one.

    They share one position in the source's log, so running some skips the others' changes.
    """
    log_based = [stream.id for stream in streams if stream.selected and stream.is_log_based]
    left_out = [name for name in log_based if name not in chosen]
    return left_out if len(left_out) < len(log_based) else []


def _splits_the_log(left_out: Sequence[str]) -> Problem:
    return Problem(
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        "Run all of the log-based streams together, or none of them.",
    )


def reserve_slot(
    context: RunContext,
    request: LoadRequest,
    extractor: ResolvedPlugin,
    running: Sequence[Stream],
    policy: StatePolicy,
) -> None:
    """Refuse to read changes that the state ID which the slot serves would then never get."""
    key = request.state_key
    if not (streams := _read_from_a_slot(extractor, running)):
        return
    is_unsaved = request.window is not None or not request.options.save_state
    is_split = bool(policy.left_out and _has_airbyte_slot(extractor))
    if is_unsaved or is_split or policy.is_sure_to_go_aside(streams):
        raise ConfigurationError(
            f"This run would not move the usual bookmarks of {', '.join(streams)}, but reading "
            "their replication slot consumes it, so the usual load would miss those changes.",
            "Run the whole pair as usual, or leave the log-based streams out of this run.",
        )
    if policy.full_refresh or policy.resync.intersection(streams):
        _refuse_refresh_without_snapshot(extractor)
    storage, slot = context.workspace.storage, _slot_of(extractor)
    own_id = key.id if key and key.kind is not StateKeyKind.GENERATED else None

    known, rival = storage.ledger.read(SLOTS, slot), None
    if known and known["state_id"] != own_id:
        rival = known["state_id"] if _still_reads(context, known["state_id"], slot) else None
    elif not (known or policy.stored.state):  # Meltano, and 0.1.0, kept no record.
        others = (i for i in storage.states.ids() if StateKey(i).is_beside(key, extractor.plugin))
        rival = next((i for i in others if _has_lsn(context, i, streams)), None)
    if own_id and not rival:
        rival = _take(storage.ledger, slot, own_id, known)
    if rival:
        raise ConfigurationError(
            f"The {extractor.plugin} would read a replication slot that serves the state ID "
            f"'{rival}'. Reading it consumes it, so each would miss the other's changes.",
            "Give this load a slot of its own: an extractor that inherits from this one, with "
            f"another `replication_slot_name` (or `tap_id`). If '{rival}' is no longer used, "
            "`meltano-dagster state move` or `state clear` frees the slot.",
            extractor.plugin.location,
        )


def _refuse_refresh_without_snapshot(extractor: ResolvedPlugin) -> None:
    """Refuse MeltanoLabs' tap-postgres unless it is set to copy a table's rows first."""
    plugin = extractor.plugin
    origin = f"{plugin.definition.name} {plugin.definition.variant} {plugin.pip_url}".lower()
    is_theirs = "meltanolabs" in origin and "tap-postgres" in origin
    if is_theirs and (unset := [name for name in _SNAPSHOTS if not extractor.settings.get(name)]):
        raise ConfigurationError(
            f"The {plugin} would load a log-based stream from scratch with only the changes that "
            "its replication slot still holds, and not with the table's rows.",
            f"To have it copy the table first, set {' and '.join(f'`{n}: true`' for n in unset)}. "
            "That takes its release 0.10 or later.",
            plugin.location,
        )


def _read_from_a_slot(extractor: ResolvedPlugin, streams: Sequence[Stream]) -> list[str]:
    plugin = extractor.plugin
    if _has_airbyte_slot(extractor):
        return [stream.id for stream in streams]
    name = f"{plugin.definition.name} {PurePath(plugin.executable).name}".lower()
    if _NOT_CONSUMED.search(name) and "postgres" not in name:
        return []
    return [stream.id for stream in streams if stream.is_log_based]


def _has_airbyte_slot(extractor: ResolvedPlugin) -> bool:
    return bool(extractor.settings.flat().get(_AIRBYTE_SLOT))


def _take(ledger: Ledger, slot: str, state_id: str, known: Record | None) -> str | None:
    """Note that the slot serves this ID. Return the ID of a run that came between, if one did."""
    owner = known
    if not known or known["state_id"] != state_id:
        owner = ledger.update(SLOTS, slot, lambda r: {"state_id": state_id} if r == known else r)
    if owner and owner["state_id"] != state_id:
        return str(owner["state_id"])
    remember(ledger, state_id, lambda memory: msgspec.structs.replace(memory, slot=slot))
    return None


def _still_reads(context: RunContext, state_id: str, slot: str) -> bool:
    storage = context.workspace.storage
    if any(run.ended_at is None for run in storage.runs.latest(state_id, limit=1)):
        return True
    last = recall(storage.ledger, state_id).slot or slot
    return last == slot and bool(storage.states.get(state_id).get("singer_state"))


def _has_lsn(context: RunContext, state_id: str, streams: list[str]) -> bool:
    """Whether an ID of which no slot is on record has a position in the log for these streams."""
    storage = context.workspace.storage
    if recall(storage.ledger, state_id).slot:
        return False
    state = storage.states.get(state_id).get("singer_state") or {}
    return any("lsn" in str(bookmark_of(state, stream)) for stream in streams)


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
        source["host"] = source["host"].replace("localhost", "127.0.0.1")
    named = {value for name, value in settings.items() if _NAMES_A_SLOT.fullmatch(name)}
    slot = sorted(named - {_DEFAULT_SLOT})
    place = " ".join(f"{name}={value}" for name, value in sorted(source.items()))
    return " ".join([place or extractor.plugin.definition.name, *slot])
