"""Shards: the streams of one extractor, dealt to pipelines that run side by side."""

from __future__ import annotations

import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.request import ShardChoice
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.separability import Lineage


def dealt_to_shards(
    extractor: Plugin,
    selection: Selection | None,
    streams: list[Stream] | None,
    choice: ShardChoice | None,
    lineage: Lineage,
    seconds: Mapping[str, float],
) -> dict[int, list[Stream]]:
    _require_independent_streams(extractor, selection, lineage)
    assert selection is not None
    known = choice.known_streams if choice else [stream.id for stream in selection.chosen]
    roots = choice.roots if choice else roots_of(lineage)
    shard_of = dealer(
        known, roots, extractor.annotations.shards, choice.seconds if choice else seconds
    )
    parts: dict[int, list[Stream]] = {}
    for stream in streams or ():
        index = shard_of(stream.id)
        if choice is None or choice.index == index:
            parts.setdefault(index, []).append(stream)
    return parts


def _require_independent_streams(
    extractor: Plugin, selection: Selection | None, lineage: Lineage
) -> None:
    """Refuse streams that may share a position, since shards read at different moments."""
    chosen = selection.chosen if selection else []
    log_based = [stream.id for stream in chosen if stream.is_log_based]
    hint = "Remove `shards` from its annotations."
    if not (selection and selection.flag):
        reason = "it takes no catalog"
    elif log_based:
        reason = f"its log-based streams ({', '.join(log_based)}) share one position in the log"
        hint = "Remove `shards`, or move those streams to an extractor that inherits from this one."
    elif any(stream.id not in lineage.known for stream in chosen):
        reason = "nothing says that no stream resumes from another's bookmark"
        hint = (
            "If none does, add `independent_streams: true` beside `shards`. Else remove `shards`."
        )
    else:
        return
    message = f"The {extractor} cannot run in shards, since {reason}."
    raise ConfigurationError(message, hint, extractor.location, code="shards-unsafe")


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


def balanced(
    known: Iterable[str], roots: Mapping[str, str], shards: int, seconds: Mapping[str, float]
) -> dict[str, int]:
    """A shard for each root: the longest first, each to the shard that has the least so far.

    A stream in `roots` adds its time to the one that it must share a shard with, and one that has
    never run counts as average. With no times at all, this is round-robin by name.
    """
    names = sorted(set(known))
    times = [seconds[name] for name in names if name in seconds]
    average = sum(times) / len(times) if times else 0.0
    loads: defaultdict[str, float] = defaultdict(float)
    for name in names:
        loads[roots.get(name, name)] += seconds.get(name, average)
    heap = [(0.0, 0, shard) for shard in range(shards)]
    dealt = {}
    for root in sorted(loads, key=lambda root: (-loads[root], root)):
        total, count, dealt[root] = heap[0]
        heapq.heapreplace(heap, (total + loads[root], count + 1, dealt[root]))
    return dealt


def roots_of(lineage: Lineage) -> dict[str, str]:
    """For each stream that is tied to others, the one whose shard all of them share."""
    roots: dict[str, str] = {}
    for family in lineage.families():
        root = min(family, key=lambda stream: (stream in lineage.ancestors, stream))
        roots |= dict.fromkeys(family - {root}, root)
    return roots
