"""Our side of the source's end of a direct copy, whose work is done in `in_plugin/bulk`."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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


class RowFile(Struct, frozen=True):
    """Some rows on their way. The request that writes it says what its `kind` holds."""

    kind: str
    path: str
    rows: int
    bytes: int


def choose_sample(source: SourceConnection, stream: SourceStream, seconds: float) -> Sample:
    return Sample(stream, **source.ask("choose_sample", stream, seconds=seconds))


@contextmanager
def reading(
    source: SourceConnection,
    request: str,
    stream: SourceStream,
    style: Mapping[str, Any],
    folder: Path,
    *arguments: Any,
    seconds: float,
) -> Iterator[Iterator[RowFile]]:
    """The files of `read_bulk` or `read_all`. The caller stops at the last, and they then go."""
    try:
        source.ask(request, stream, style, str(folder), *arguments)
        yield (RowFile(**source.ask("next_file", seconds=seconds)) for _ in itertools.count())
    except BaseException:
        source.stop()  # Or it would read on.
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
