"""Running some of a pair's streams without the others."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.catalog import Stream


def log_based_left_out(streams: Sequence[Stream], chosen: Collection[str]) -> list[str]:
    """The log-based streams that a subset lacks, if it holds any other log-based one.

    They share one position in the source's log, so running some skips the others' changes.
    """
    log_based = [stream.id for stream in streams if stream.selected and stream.is_log_based]
    left_out = [name for name in log_based if name not in chosen]
    return left_out if len(left_out) < len(log_based) else []


def dealer(known: Iterable[str], heads: Mapping[str, str], shards: int) -> Callable[[str], int]:
    """Deal the sorted, known streams round-robin; a new one goes where its name says.

    A stream in `heads` goes with the one that it resumes from.
    """
    turns = {name: turn for turn, name in enumerate(sorted({heads.get(s, s) for s in known}))}

    def shard_of(stream: str) -> int:
        head = heads.get(stream, stream)
        return turns.get(head, zlib.crc32(head.encode())) % shards

    return shard_of


def own_names(streams: Iterable[Stream], catalog: Iterable[Stream]) -> frozenset[str]:
    """What a shard's bookmarks may be called. Tables in two schemas share a name, not an ID."""
    uses = Counter(name for stream in catalog for name in {stream.id, stream.name})
    return frozenset(n for s in streams for n in (s.id, s.name) if n == s.id or uses[n] == 1)


def refuse_log_based_shards(streams: Iterable[Stream], extractor: str) -> None:
    if names := [stream.id for stream in streams if stream.selected and stream.is_log_based]:
        raise ConfigurationError(
            f"The extractor '{extractor}' cannot run in shards: its log-based streams "
            f"({', '.join(names)}) share one position in the source's log.",
            "Remove `shards`, or move those streams to an extractor that inherits from this one.",
        )
