"""Our side of the source's end of a direct copy, whose work is done in `in_plugin/bulk`."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from meltano_dagster.databases.source import SourceConnection


class Layout(Struct, frozen=True):
    """What the source says of a stream that can be copied."""

    columns: Mapping[str, str]
    """Each with the type that the loader gives it."""
    null_columns: Sequence[str]
    """Those that the tap adds to a log-based stream, and leaves null in its first copy."""
    key: Sequence[str]
    has_plain_key: bool
    """Whether its key is stored as the text that it has at the source."""


class SourceStream(Struct, frozen=True):
    """A stream that can be copied, with what the tap needs to make its query."""

    id: str
    catalog: str
    """The path of a catalog that has only this stream."""
    state: str
    """As JSON."""
    dialect: str
    """That of the destination, for which values are spelled."""
    layout: Layout


class Sample(Struct, frozen=True):
    """The rows of a stream that go through the plugins."""

    stream: SourceStream
    clause: str
    """The condition on their keys."""
    clause_for_tap: str
    digests: Sequence[str]
    """Of the rows as they were when they were chosen."""
    null_keys: int
    """How many of all the stream's rows have null for their replication key."""
    expected_rows: int
    logged_keys: str = "[]"
    """Those of the rows that the plugins then loaded from the log of changes, as JSON lists."""


def read_batches(
    source: SourceConnection,
    request: str,
    folder: Path,
    *arguments: Any,
    take: Callable[[str], object],
    seconds: float,
) -> Any:
    """Have each file of `read_bulk` or `read_all` taken, and give what that ends with."""
    try:
        source.ask(request, str(folder), *arguments)
        while "batch" in (found := source.ask("next_batch", seconds=seconds)):
            take(found["batch"])
    except BaseException:
        source.stop()  # Or it would read on.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return found
