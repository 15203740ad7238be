"""The inspector: our side of the process that looks into a destination for us."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from meltano_dagster.databases.process import CannotLookError as CannotLookError
from meltano_dagster.databases.process import (
    RequestProcess,
    SilenceError,
    UnreachableError,
    serving_command,
)
from meltano_dagster.destinations.destination import Destination
from meltano_dagster.destinations.whole_names import Z3z1ma
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.settings.resolver import ResolvedPlugin

if TYPE_CHECKING:
    from meltano_dagster.databases.bulk import Layout


class Traits(Struct, frozen=True):
    """How a loader that can be looked into behaves."""

    is_exclusive: bool
    """Whether it keeps everyone else out of the destination while it runs, as DuckDB does."""
    follows_maps: bool
    """Whether it applies a `stream_maps` setting of its own."""
    deletes_old_versions: bool
    """Whether an ACTIVATE_VERSION message may make it delete rows."""
    has_dear_statements: bool


class TableStatus(Struct, frozen=True):
    """One table as it was found. `output` is the stream's name after the loader's own maps."""

    output: str
    table: str
    exists: bool
    is_certain: bool
    """Whether we know how the database spells names, so that one which is not found is missing."""
    has_rows: bool
    row_count: int | None
    is_estimate: bool
    set_aside: Sequence[str] = ()
    """The columns that the loader has renamed, to make way for ones of another type."""


class Expectation(Struct, frozen=True):
    """What the tables of a stream must hold, from what the loader was sent of it."""

    stream: str
    key_properties: Sequence[str]
    rows: int
    records: Sequence[str]
    """All or a sample, as JSON, each the last of its key. With no `schema`, they have only keys."""
    schema: str | None = None
    """As JSON, if the records are whole. They then pass the loader's own maps first."""
    is_filtered: bool = False
    is_sample: bool = False
    replication_key: str | None = None
    """The column that tells a row which was updated from one which was left as it was."""
    rows_before: Mapping[str, int] | None = None
    """For a stream with no key, the rows that each table had, by its name in lower case."""
    with_values: bool = False
    """Whether a row must equal its record in every column."""
    volatile: Sequence[str] = ()
    """The columns that the loader's own maps fill with other values each time."""


class Shortfall(Struct, frozen=True):
    """How many of the keys that were looked up, or of the rows with no key, a table lacks.

    Columns go by their names in the records.
    """

    table: str
    by_key: bool
    checked: int
    missing: int
    merged: int = 0
    """Those of the missing keys that the table's columns cannot tell from another."""
    outdated: int = 0
    """The keys whose rows are there, but are older than was sent or, `with_values`, different."""
    columns: Sequence[str] = ()
    """Those in which they are."""
    altered: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What the loader has made of each column's values, such as "NULL for empty text"."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each column could not be compared, or not in every row."""


class Suspects(Struct, frozen=True):
    """The only keys of a stream that are left to compare, since its other rows are known equal."""

    keys: Sequence[Sequence[str]]
    equal_rows: int


class StreamFile(Struct):
    """All of a stream as the loader would get it, in a file of SCHEMA and RECORD messages."""

    name: str
    file: str
    schema: str = "{}"
    key_properties: Sequence[str] = ()
    rows: int = 0
    flaw: str | None = None
    """Why the file does not show what the stream holds."""
    suspects: Suspects | None = None
    """If given, the file has only their records."""
    volatile: Sequence[str] = ()
    """The columns that a map fills with other values each time."""
    replication_key: str | None = None
    bookmark: str | None = None
    """The replication key's value up to which the stream has been loaded."""


def why_never_looked_into(loader: ResolvedPlugin) -> str | None:
    """What a loader's settings alone say against looking into it."""
    if loader.plugin.annotations.look_seconds == 0:
        return "the loader has the annotation `look_seconds: 0`"
    destination = Destination.of(loader)
    if destination.writes_files:
        return "the loader writes files"
    family = destination.family
    if family.engine in ("bigquery", "athena") and not isinstance(family, Z3z1ma):
        return "the loader is not one that can be looked into"
    return None


class Inspector:
    """Our way to look into a loader's destination, through the loader's own environment.

    A load's shards share one. Every request raises `CannotLookError` if it gets no answer.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._process: RequestProcess | None = None
        self._traits: Traits | None = None
        self._never: str | None = "no loader was given"
        self._not_now: str | None = None
        self._tables: dict[str, dict[str, str]] = {}

    def __enter__(self) -> Inspector:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, loader: ResolvedPlugin) -> None:
        """Start its process and do not wait, so that its imports pass during discovery."""
        self._seconds = loader.plugin.annotations.look_seconds
        self._never = why_never_looked_into(loader)
        if self._never:
            return
        # The database ends a query that outlives us, but only once we have given up on it.
        limits = (self._seconds + 5, loader.plugin.annotations.look_bytes)
        command = serving_command(self._context, loader, "server", *limits)
        if command is None:
            self._never = "the loader is not one that can be looked into: it is no Python script"
            return
        self._command = command
        self._launch()

    def stop(self) -> None:
        """End its process. A later request starts another."""
        process, self._process = self._process, None
        if process:
            process.stop()

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Have the destination for some requests, and then let go of it."""
        with self._lock:
            try:
                yield
            finally:
                if self._context.cancellation.reason:
                    self.stop()
                elif self._process and self._traits and not self._not_now:
                    with suppress(CannotLookError):
                        self._ask("release")
                self._not_now = None

    def traits(self) -> Traits:
        with self._lock:
            if self._never or self._not_now:
                raise CannotLookError(self._never or self._not_now)
            if self._process is None or self._process.is_stopped:
                self._launch()
            if self._traits is None:
                try:
                    self._traits = Traits(**self._send("traits", [], self._seconds))
                except CannotLookError as error:
                    self._never = str(error)
                    raise
            return self._traits

    def connect(self) -> None:
        self._ask("connect")

    def tables(self, stream: str) -> dict[str, str]:
        """The table for each of the names that the loader's own maps give a stream."""
        if stream not in self._tables:
            self._tables[stream] = self._ask("tables", stream)
        return self._tables[stream]

    def prepare_for(self, expectations: Iterable[Expectation]) -> None:
        """Say what this visit will ask about, so that a warehouse can be asked only once."""
        with suppress(CannotLookError):  # Each look then says for itself what it cannot do.
            if self.traits().has_dear_statements:
                self._ask("prepare_for", list(expectations))

    def look(self, stream: str, *, counts: bool) -> list[TableStatus]:
        found = self._ask("ask_tables", stream, "status", counts)
        return [TableStatus(**each) for each in found.values()]

    def count(self, stream: str) -> dict[str, int]:
        """The rows of each of a stream's tables, by its name in lower case."""
        counts = self._ask("ask_tables", stream, "count")
        return {table.lower(): counts[output] for output, table in self.tables(stream).items()}

    def count_all(self) -> dict[str, int] | None:
        """The rows of each table, if the loader takes streams with no key."""
        counts: dict[str, int] | None = self._ask("count_all")
        return counts

    def check(self, expectation: Expectation) -> list[Shortfall]:
        return [Shortfall(**each) for each in self._ask("check", expectation)]

    def count_beyond(self, stream: str, replication_key: str, values: Sequence[str]) -> int:
        """How many of these values, as JSON, are known to be newer than all of a table's rows."""
        counts = self._ask("ask_tables", stream, "count_beyond", replication_key, values)
        return int(max(counts.values(), default=0))

    def emptied_columns(self, stream: str, set_aside: Sequence[str]) -> list[str]:
        """The columns that took the place of these, and lack some value that the old one has."""
        found = self._ask("ask_tables", stream, "emptied_columns", set_aside)
        return [name for names in found.values() for name in names]

    def leftovers(self, output: str, dropped: Iterable[str], kept: Iterable[str]) -> list[str]:
        """The statements that remove the values which a table still has of `dropped` properties."""
        return list(self._ask("leftovers", output, sorted(dropped), sorted(kept)))

    def compare_table(
        self, table: str, streams: Sequence[StreamFile], folder: Path, *, repairs: bool
    ) -> Any:
        """Compare a whole table, with no time limit. What is wrong is noted in `folder`.

        If it `repairs`, `repair.jsonl` there gets the records that are missing or different.
        """
        return self._ask("compare_table", table, streams, str(folder), repairs, seconds=math.inf)

    def erase_deleted(self, folders: Sequence[Path], *, marks: bool) -> None:
        """Remove or mark the rows that were found deleted at the source, all or none of them."""
        self._ask("erase_deleted", list(map(str, folders)), marks, seconds=math.inf)

    def begin_bulk(self, seconds: float, stream: str, layout: Layout, *, only_reads: bool) -> Any:
        """Open a direct copy's transaction, which is undone as the visit ends. Give its style."""
        return self._ask("begin_bulk", stream, layout, only_reads, seconds=seconds)

    def bulk(self, seconds: float, step: str, *arguments: Any) -> Any:
        """Take a step in that transaction, by the name of a method of its `Writer`."""
        return self._ask("bulk", step, *arguments, seconds=seconds)

    def _launch(self) -> None:
        self._traits = None
        self._process = RequestProcess(self._context, self._command, "the destination")

    def _ask(self, name: str, *arguments: Any, seconds: float | None = None) -> Any:
        with self._lock:
            self.traits()
            return self._send(name, arguments, seconds or self._seconds)

    def _send(self, name: str, arguments: Sequence[Any], seconds: float) -> Any:
        """With no connection, nothing more is asked in this visit."""
        assert self._process
        try:
            return self._process.ask(name, *arguments, seconds=seconds)
        except SilenceError:
            self._not_now = f"the look took over {seconds:g} s, the loader's `look_seconds`"
        except UnreachableError as error:
            self._not_now = str(error)
        raise UnreachableError(self._not_now)
