"""Lineage: which of an extractor's streams are read through which others.

A tap may read a child stream once for each new record of its parent. Were the parent's bookmark to
move in a run that lacks the child, its rows for the records in between would never be read.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError
from meltano_dagster.files import write_atomically
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import launch_command, python_script, taking_turns
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Stream, own_metadata
from meltano_dagster.singer.separability import Lineage

_PROBE = Path(__file__).with_name("sdk_probe.py")
_OF_A_DATABASE = {"schema-name", "database-name", "is-view"}


def find_lineage(context: RunContext, extractor: ResolvedPlugin, selection: Selection) -> Lineage:
    """The lineage that the catalog, the annotation or an SDK tap's own streams show."""
    metadata = {id_: own_metadata(entry) for id_, entry in selection.entries.items()}
    parents = {
        stream: [parent]
        for stream, own in metadata.items()
        if isinstance(parent := own.get("parent-tap-stream-id"), str)
    }
    known = tables_of_a_database(selection)
    if not parents and len(known) < len(metadata):
        parents = _parents_in_sdk(context, extractor, metadata)
        known.update(parents)
    elif parents:
        known.update(metadata)
    if extractor.plugin.annotations.independent_streams:
        known.update(metadata)
    return Lineage(ancestors_of(parents), frozenset(known))


def tables_of_a_database(selection: Selection) -> set[str]:
    entries = selection.entries.items()
    return {id_ for id_, entry in entries if own_metadata(entry).keys() & _OF_A_DATABASE}


def free_streams(
    streams: Sequence[Stream], refusals: Sequence[Refusal], lineage: Lineage
) -> list[Stream]:
    """The streams that are not refused, nor related to one that is, nor in one log with it."""
    refused = {name for refusal in refusals for name in refusal.streams}
    families = lineage.families({stream.id for stream in streams if stream.is_log_based})
    held = refused.union(*(family for family in families if family & refused))
    return [stream for stream in streams if stream.id not in held]


def ancestors_of(parents: Mapping[str, Sequence[str]]) -> dict[str, frozenset[str]]:
    found = {}
    for child, nearest in parents.items():
        line = [child]
        for stream in line:  # The list grows as it is walked.
            line += [parent for parent in parents.get(stream, ()) if parent not in line]
        if nearest:
            found[child] = frozenset(line[1:])
    return found


def _parents_in_sdk(
    context: RunContext, extractor: ResolvedPlugin, streams: Collection[str]
) -> dict[str, list[str]]:
    """Each stream of a tap on the Singer SDK with its parents. Of any other tap, nothing.

    Finding them takes a discovery, so they are kept until the tap or its catalog changes.
    """
    cache = context.workspace.directory / "dagster" / "parents" / f"{extractor.plugin.name}.json"
    blocks: list[bytes] = []
    # A tap that cannot be imported says why when it is run.
    with suppress(PluginFailedError, OSError, ValueError), taking_turns(context, [extractor]):
        tap = launch_command(context, extractor, ["--discover"])
        if not (found := python_script(tap)):
            return {}
        python, script = found
        key = _cache_key(extractor, script, streams)
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads(cache.read_bytes())[key])
        probe = replace(tap, argv=[*python, str(_PROBE), str(script), *tap.argv[1:]])
        context.quiet().chain([probe], output=blocks.append).run()
        parents = dict(json.loads(b"".join(blocks)))
        with suppress(OSError, MeltanoDagsterError):  # A run needs no cache.
            if key:
                write_atomically(cache, json.dumps({key: parents}).encode())
        return parents
    return {}


def _cache_key(extractor: ResolvedPlugin, script: Path, streams: Collection[str]) -> str | None:
    """What a probe's answer depends on. None for a tap whose code may change with no install."""
    plugin = extractor.plugin
    if not plugin.pip_url or plugin.is_editable or not (script.parents[1] / "pyvenv.cfg").exists():
        return None
    installed_at = script.stat().st_mtime_ns
    inputs = [plugin.pip_url, installed_at, extractor.settings.flat(safe=True), sorted(streams)]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
