"""Subsets and shards: which streams a load sends, and which must go together.

A tap may read a child stream once for each new record of its parent. Were the parent's bookmark to
move in a run that lacks the child, its rows for the records in between would never be read.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from meltano_dagster.errors import (
    ConfigurationError,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    Warn,
)
from meltano_dagster.files import write_atomically
from meltano_dagster.load.discovery import Selection
from meltano_dagster.load.pace import balanced
from meltano_dagster.load.request import ShardChoice
from meltano_dagster.plugins.environments import interpreter_of
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import launch_command, taking_turns
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.catalog import Stream, own_metadata
from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import bookmarks_in


def log_based_left_out(streams: Sequence[Stream], chosen: Collection[str]) -> list[str]:
    """The log-based streams that a subset lacks, if it holds any other log-based one.

    They share one position in the source's log, so running some skips the others' changes.
    """
    log_based = [stream.id for stream in streams if stream.selected and stream.is_log_based]
    left_out = [name for name in log_based if name not in chosen]
    return left_out if len(left_out) < len(log_based) else []


def dealer(
    known: Iterable[str],
    roots: Mapping[str, str],
    shards: int,
    seconds: Mapping[str, float] | None = None,
) -> Callable[[str], int]:
    """Deal the known streams by how long they last took. A new one goes where its name says.

    A stream in `roots` goes with the one that it is tied to.
    """
    dealt = balanced(known, roots, shards, seconds or {})

    def shard_of(stream: str) -> int:
        root = roots.get(stream, stream)
        return dealt.get(root, zlib.crc32(root.encode()) % shards)

    return shard_of


def bookmark_names(catalog: Collection[Stream]) -> dict[str, str]:
    """A stream's ID by each name that its bookmark may have. Tables in two schemas share a name."""
    uses = Counter(name for stream in catalog for name in {stream.id, stream.name})
    return {n: s.id for s in catalog for n in (s.id, s.name) if n == s.id or uses[n] == 1}


def refuse_log_based_shards(streams: Iterable[Stream], extractor: str) -> None:
    if names := [stream.id for stream in streams if stream.selected and stream.is_log_based]:
        raise ConfigurationError(
            f"The extractor '{extractor}' cannot run in shards: its log-based streams "
            f"({', '.join(names)}) share one position in the source's log.",
            "Remove `shards`, or move those streams to an extractor that inherits from this one.",
        )


_PROBE = Path(__file__).with_name("sdk_probe.py")
_OF_A_DATABASE = ("schema-name", "database-name", "is-view")


def find_lineage(context: RunContext, extractor: ResolvedPlugin, selection: Selection) -> Lineage:
    """What the catalog, the annotation or an SDK tap's own streams say of who leans on whom."""
    metadata = {
        entry["tap_stream_id"]: own_metadata(entry) for entry in selection.catalog["streams"]
    }
    parents = {
        stream: [parent]
        for stream, own in metadata.items()
        if isinstance(parent := own.get("parent-tap-stream-id"), str)
    }
    known = {stream for stream, own in metadata.items() if any(k in own for k in _OF_A_DATABASE)}
    if not parents and len(known) < len(metadata):
        parents = _parents_in_sdk(context, extractor, metadata)
        known.update(parents)
    elif parents:
        known.update(metadata)
    if extractor.plugin.annotations.independent_streams:
        known.update(metadata)
    return Lineage(ancestors_of(parents), frozenset(known))


def ancestors_of(parents: Mapping[str, Sequence[str]]) -> dict[str, frozenset[str]]:
    found = {}
    for child, nearest in parents.items():
        line = [child]
        for stream in line:  # The list grows as it is walked.
            line += [parent for parent in parents.get(stream, ()) if parent not in line]
        if nearest:
            found[child] = frozenset(line[1:])
    return found


def roots_of(lineage: Lineage) -> dict[str, str]:
    """For each stream that is tied to others, the one whose shard all of them share."""
    ties: dict[str, set[str]] = defaultdict(set)
    for child, ancestors in lineage.ancestors.items():
        ties[child] |= ancestors
        for ancestor in ancestors:
            ties[ancestor].add(child)
    roots: dict[str, str] = {}
    for root in sorted(ties, key=lambda each: (each in lineage.ancestors, each)):
        family = [root]
        for stream in family:  # The list grows as it is walked.
            if stream not in roots:
                roots[stream] = root
                family += ties[stream]
    return {stream: root for stream, root in roots.items() if stream != root}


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
        script = shutil.which(tap.argv[0], path=tap.env.get("PATH"))
        python = interpreter_of(Path(script)) if script else []
        if not (script and any(Path(word).name.startswith("python") for word in python)):
            return {}
        key = _cache_key(extractor, Path(script), streams)
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads(cache.read_bytes())[key])
        probe = replace(tap, argv=[*python, str(_PROBE), script, *tap.argv[1:]])
        context.quiet().chain([probe], output=blocks.append).run()
        parents = dict(json.loads(b"".join(blocks)))
        with suppress(OSError, MeltanoDagsterError):  # A run needs no cache.
            if key:
                write_atomically(cache, json.dumps({key: parents}).encode())
        return parents
    return {}


def _cache_key(extractor: ResolvedPlugin, script: Path, streams: Collection[str]) -> str | None:
    """None for a tap whose code may change without an install, which writes its script anew."""
    words = (extractor.plugin.pip_url or "").split()
    is_editable = any(word.startswith(("-e", "--editable")) for word in words)
    if not words or is_editable or not (script.parent.parent / "pyvenv.cfg").exists():
        return None
    inputs = [words, script.stat().st_mtime_ns, extractor.settings.flat(safe=True), sorted(streams)]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def chosen_streams(
    extractor: Plugin, selection: Selection | None, only: frozenset[str] | None
) -> list[Stream] | None:
    """None for an extractor that has no catalog."""
    if only is None:
        return selection.chosen if selection else None
    if not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} takes no catalog, so it cannot send some streams alone.",
            "Run all of its streams.",
        )
    if left_out := log_based_left_out(selection.chosen, only):
        raise ConfigurationError.of(_splits_the_log(left_out))
    if gone := sorted(only - {stream.id for stream in selection.chosen}):
        raise ConfigurationError(
            f"The {extractor} has no selected stream {', '.join(map(repr, gone))}.",
            "Run `meltano-dagster prepare` to bring its list of streams up to date.",
        )
    return [stream for stream in selection.chosen if stream.id in only]


def dealt_to_shards(
    extractor: Plugin,
    selection: Selection | None,
    streams: list[Stream] | None,
    choice: ShardChoice | None,
    lineage: Lineage,
    seconds: Mapping[str, float],
) -> dict[int, list[Stream]]:
    if streams is None or not (selection and selection.flag):
        raise ConfigurationError(
            f"The {extractor} cannot run in shards, since it takes no catalog.",
            "Remove `shards` from its annotations.",
            extractor.location,
        )
    refuse_log_based_shards(selection.chosen, extractor.name)
    known = choice.known_streams if choice else [stream.id for stream in selection.chosen]
    roots = choice.roots if choice else roots_of(lineage)
    shard_of = dealer(
        known, roots, extractor.annotations.shards, choice.seconds if choice else seconds
    )
    parts: dict[int, list[Stream]] = {}
    for stream in streams:
        index = shard_of(stream.id)
        if choice is None or choice.index == index:
            parts.setdefault(index, []).append(stream)
    return parts


def refuse_split_log(selection: Selection, stored: Mapping[str, Any], warn: Warn) -> None:
    """A filter may split log-based streams only if those left out never share this state."""
    left_out = log_based_left_out(selection.streams, {stream.id for stream in selection.chosen})
    if at_risk := [name for name in left_out if name in bookmarks_in(stored)]:
        raise ConfigurationError.of(_splits_the_log(at_risk))
    if left_out:
        warn(replace(_splits_the_log(left_out), hint=None))


def _splits_the_log(left_out: Sequence[str]) -> Problem:
    return Problem(
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        "Run all of the log-based streams together, or none of them.",
    )
