"""Log-based streams, which are read from a database's log of changes and not from its tables.

They share one position in that log, so a run takes all of them or none. PostgreSQL keeps that
position in a replication slot, which reading consumes, so a slot serves one state ID only.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

from meltano_dagster.load.request import LoadRequest
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.refusals import Refusal
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.state_policy import StatePolicy

# Without the first, tap-postgres copies no table. Without the second, one stream's connection
# moves the slot past the changes of the next.
SAFE_SETTINGS = {"auto_bootstrap_log_based": True, "log_based_single_connection": True}

# The logs of these sources are kept for a time, whoever has read them.
_NOT_CONSUMED = re.compile("mysql|maria|mongo|dynamo|mssql|sqlserver|oracle|db2|kafka|salesforce")
# Airbyte's source reads all of its streams from this slot, though its catalog does not say so.
_AIRBYTE_SLOT = "airbyte_config.replication_method.replication_slot"


def log_based_left_out(streams: Sequence[Stream], chosen: Collection[str]) -> list[str]:
    """The log-based streams that a subset lacks, if it holds any other log-based one."""
    log_based = [stream.id for stream in streams if stream.selected and stream.is_log_based]
    left_out = [name for name in log_based if name not in chosen]
    return left_out if len(left_out) < len(log_based) else []


def log_is_split(left_out: Sequence[str]) -> Refusal:
    return Refusal(
        "log-split",
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        remedies=["Run all of the log-based streams together, or none of them."],
    )


def read_from_a_slot(extractor: ResolvedPlugin, streams: Sequence[Stream]) -> list[str]:
    """Those of the streams whose log is consumed as it is read."""
    plugin = extractor.plugin
    if has_airbyte_slot(extractor):
        return [stream.id for stream in streams]
    name = f"{plugin.definition.name} {PurePath(plugin.executable).name}".lower()
    if _NOT_CONSUMED.search(name) and "postgres" not in name:
        return []
    return [stream.id for stream in streams if stream.is_log_based]


def progress_not_kept(
    request: LoadRequest, extractor: ResolvedPlugin, streams: Sequence[str], policy: StatePolicy
) -> Refusal | None:
    """The refusal of a run that would read changes which the usual load then never gets."""
    is_unsaved = request.window is not None or not request.options.save_state
    is_split = policy.left_out and has_airbyte_slot(extractor)
    if not (is_unsaved or is_split or policy.is_sure_to_go_aside(streams)):
        return None
    return Refusal(
        "slot-progress-not-kept",
        f"This run would not move the usual bookmarks of {', '.join(streams)}, but reading "
        "their replication slot consumes it, so the usual load would miss those changes.",
        remedies=["Run the whole pair as usual, or leave the log-based streams out of this run."],
    )


def refresh_without_copy(
    extractor: ResolvedPlugin, streams: Sequence[str], policy: StatePolicy
) -> Refusal | None:
    """The refusal of a refresh by a MeltanoLabs' tap-postgres that we do not give its settings."""
    plugin = extractor.plugin
    origin = f"{plugin.definition.name} {plugin.definition.variant} {plugin.pip_url}".lower()
    is_theirs = "meltanolabs" in origin and "tap-postgres" in origin
    is_refresh = policy.full_refresh or policy.resync.intersection(streams)
    unset = [f"`{name}: true`" for name in SAFE_SETTINGS if not extractor.settings.get(name)]
    if not (is_theirs and is_refresh and unset):
        return None
    remedy = f"To have it copy the table first, set {' and '.join(unset)}, in 0.10 or later."
    return Refusal(
        "refresh-without-copy",
        f"The {plugin} would load a log-based stream from scratch with only the changes that "
        "its replication slot still holds, and not with the table's rows.",
        remedies=[remedy],
        location=plugin.location,
    )


def slot_is_taken(extractor: Plugin, state_id: str, *, ignores_tap_id: bool) -> Refusal:
    own_slot = (
        "Give this load a slot of its own: an extractor that inherits from this one, with "
        "another `replication_slot_name` (or `tap_id`)."
    )
    if ignores_tap_id:
        own_slot = (
            "It ignores its `tap_id` while the slot `pipelinewise_<dbname>` exists. Give each load "
            "a `tap_id` with a slot of its own, and drop that one."
        )
    freeing = f"If '{state_id}' is no longer used, `state move` or `state clear` frees the slot."
    return Refusal(
        "slot-taken",
        f"The {extractor} would read a replication slot that serves the state ID '{state_id}'. "
        "Reading it consumes it, so each would miss the other's changes.",
        remedies=[own_slot, freeing],
        location=extractor.location,
    )


def has_airbyte_slot(extractor: ResolvedPlugin) -> bool:
    return bool(extractor.settings.flat().get(_AIRBYTE_SLOT))
