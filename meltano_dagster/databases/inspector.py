"""The inspector: our side of the process that looks into a destination for us."""

from __future__ import annotations

import json
import math
import select
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meltano_dagster.destinations.destination import Destination
from meltano_dagster.processes.cancellation import POLL_SECONDS
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import launch_command, python_script
from meltano_dagster.settings.resolver import ResolvedPlugin

# The loader's environment lacks this package, so the process is imported from its folder.
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from in_plugin.server import main; "
    "del sys.path[0]; sys.path = [path for path in sys.path if path]; main()"
)
_IMPORT_SECONDS = 120


class CannotLookError(Exception):
    """A look that cannot be made. Its text completes "It is not verified, because ..."."""


@dataclass(frozen=True)
class Traits:
    """How a loader that can be looked into behaves."""

    is_exclusive: bool
    """Whether it keeps everyone else out of the destination while it runs, as DuckDB does."""
    follows_maps: bool
    """Whether it applies a `stream_maps` setting of its own."""
    deletes_old_versions: bool
    """Whether an ACTIVATE_VERSION message may make it delete rows."""


@dataclass(frozen=True)
class TableStatus:
    """One table as it was found. `output` is the stream's name after the loader's own maps."""

    output: str
    table: str
    exists: bool
    is_certain: bool
    """Whether we know how the database spells names, so that one which is not found is missing."""
    has_rows: bool
    row_count: int | None
    is_estimate: bool


@dataclass(frozen=True)
class Expectation:
    """What the tables of a stream must hold, from what the loader was sent of it."""

    stream: str
    key_properties: Sequence[str]
    rows: int
    records: Sequence[str]
    """All or a sample, as JSON. Each has only its keys, unless there is a `schema`."""
    schema: str | None = None
    """As JSON, if the loader's own maps must first be applied to the records."""
    is_filtered: bool = False
    is_sample: bool = False
    replication_key: str | None = None
    """The column that tells a row which was updated from one which was left as it was."""
    rows_before: Mapping[str, int] | None = None
    """For a stream with no key, the rows that each table had, by its name in lower case."""


@dataclass(frozen=True)
class Shortfall:
    """How many of the keys that were looked up, or of the rows with no key, a table lacks."""

    table: str
    by_key: bool
    checked: int
    missing: int
    merged: int = 0
    """Those of the missing keys that the table's columns cannot tell from another."""
    outdated: int = 0
    """The keys whose rows are there, but with an older replication key than was sent."""


def why_never_looked_into(destination: Destination) -> str | None:
    """What a loader's settings alone say against looking into it."""
    if destination.writes_files:
        return "the loader writes files"
    if destination.family.engine in ("bigquery", "athena"):
        return "the loader is not one that can be looked into"
    return None


class Inspector:
    """Our way to look into a loader's destination, through the loader's own environment.

    A load's shards share one. Every request raises `CannotLookError` if it gets no answer.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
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
        self._never = why_never_looked_into(Destination.of(loader))
        if self._seconds == 0:
            self._never = "the loader has the annotation `look_seconds: 0`"
        if self._never:
            return
        command = launch_command(self._context, loader)
        if not (found := python_script(command)):
            # A wrapper may change the config or the environment, and so the destination.
            self._never = "the loader is not one that can be looked into: it is no Python script"
            return
        python, script = found
        # The database ends a query that outlives us, but only once we have given up on it.
        arguments = [Path(__file__).parent, script, command.argv[2], self._seconds + 5]
        self._command = replace(command, argv=[*python, "-c", _START, *map(str, arguments)])
        self._launch()

    def stop(self) -> None:
        """End its process. A later request starts another."""
        process, self._process = self._process, None
        if process:
            self._context.guard.release(process, keep_descendants=False)
            for pipe in filter(None, [process.stdin, process.stdout]):
                with suppress(BrokenPipeError):
                    pipe.close()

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
            if self._process is None:
                self._launch()
            if self._traits is None:
                try:
                    self._traits = Traits(**self._answer(_IMPORT_SECONDS))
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

    def look(self, stream: str, *, counts: bool) -> list[TableStatus]:
        return [TableStatus(**each) for each in self._ask("look", stream, counts)]

    def count(self, stream: str) -> dict[str, int]:
        return dict(self._ask("count", stream))

    def count_all(self) -> dict[str, int] | None:
        """The rows of each table, if the loader takes streams with no key."""
        counts: dict[str, int] | None = self._ask("count_all")
        return counts

    def check(self, expectation: Expectation) -> list[Shortfall]:
        return [Shortfall(**each) for each in self._ask("check", vars(expectation))]

    def compare(self, table: str, streams: Sequence[Mapping[str, Any]], file: Path) -> Any:
        """Compare all of a table's keys with those in a file. This has no time limit."""
        return self._ask("compare", table, streams, str(file), seconds=math.inf)

    def _launch(self) -> None:
        self._traits = None
        self._process = self._context.guard.start(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def _ask(self, name: str, *arguments: Any, seconds: float | None = None) -> Any:
        with self._lock:
            self.traits()
            assert self._process
            assert self._process.stdin
            with suppress(BrokenPipeError):  # Then its output has ended too.
                self._process.stdin.write(f"{json.dumps([name, arguments])}\n".encode())
                self._process.stdin.flush()
            return self._answer(seconds or self._seconds)

    def _answer(self, seconds: float) -> Any:
        assert self._process
        assert self._process.stdout
        output, deadline = self._process.stdout, time.monotonic() + seconds
        waiting = select.poll()
        waiting.register(output, select.POLLIN)
        while not waiting.poll(POLL_SECONDS * 1000):
            if self._context.cancellation.reason:
                self.stop()
                self._context.cancellation.raise_if_requested()
            if time.monotonic() > deadline:
                raise self._give_up(
                    f"the look took over {seconds:g} s, the loader's `look_seconds`"
                )
        try:
            answer = json.loads(output.readline())
        except ValueError:
            raise self._give_up("the process that looks into the loader ended early") from None
        if "error" not in answer:
            return answer["value"]
        reason = self._context.masker.mask(answer["error"])
        if answer["is_lasting"]:
            self._not_now = reason
        raise CannotLookError(reason)

    def _give_up(self, reason: str) -> CannotLookError:
        """Answer nothing more in this visit. The next one starts another process."""
        self.stop()
        self._not_now = reason
        return CannotLookError(reason)
