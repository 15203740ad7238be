"""One stream's bulk, on its way from the source's snapshot into one transaction."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.bulk import Sample, read_batches
from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.direct.paths import patience
from meltano_dagster.load.direct.pulse import Pulse
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.transfer.stages import Bulk, Stage, through
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import StreamResult
from meltano_dagster.singer.block import Block


class BulkMover(Struct, frozen=True):
    """The two databases, and the stages that hear of what passes between them."""

    context: RunContext
    plan: LoadPlan
    source: SourceConnection
    inspector: Inspector
    stages: Sequence[Stage]
    pulse: Pulse

    def move(self, sample: Sample, keys: int, sent: StreamResult) -> StreamResult:
        """Add the bulk to so many keys as were `sent`. `CannotLookError` gives the copy up."""
        seconds = patience(self.plan)
        with self.inspector.visit():
            try:
                return self._move(sample, self._compared(sample, keys), sent)
            except CannotLookError:
                # A signal to a whole container reaches those processes and us alike.
                self.context.cancellation.raise_if_requested()
                if self.pulse.waited_seconds < seconds:
                    raise
        raise PluginFailedError(
            f"The run stalled: nothing moved for {seconds:g} s in the direct copy of {sent.name}.",
            "If such a silence is usual, raise the annotation `stall_seconds`.",
            code="stalled",
        )

    def show(self, messages: bytes) -> None:
        """Let the stages see messages that the loader does not get."""
        for _ in through(self.stages, [Block(messages)]):
            pass

    def _compared(self, sample: Sample, keys: int) -> Any:
        """Begin, and set the sample beside what the loader stored. Give the bulk's style."""
        stream, pair, seconds = sample.stream, self.plan.request.pair, patience(self.plan)
        path = str(self.context.guard.private_directory() / "sample")
        self._wait_for(pair.loader)
        style = self.inspector.begin_bulk(seconds, stream.id, stream.layout, only_reads=False)
        self._wait_for(pair.extractor)
        rows = self.source.ask("write_sample", sample, style, path, seconds=seconds)
        return self._write("compare", path, rows, keys)

    def _move(self, sample: Sample, style: Any, sent: StreamResult) -> StreamResult:
        result, began = replace(sent, is_direct=True), time.monotonic()

        def write(path: str) -> None:
            nonlocal result
            size = (result.bytes or 0) + Path(path).stat().st_size
            rows = (result.rows or 0) + self._write("write", path, style)
            result = replace(result, rows=rows, bytes=size, seconds=time.monotonic() - began)
            self.pulse.note(result, sample.expected_rows)

        request = ("read_bulk", self.context.guard.private_directory(), sample, style)
        read = read_batches(self.source, *request, take=write, seconds=patience(self.plan))
        written = (result.rows or 0) - (sent.rows or 0)
        if written != read["rows"]:
            raise CannotLookError(f"its table took {written:,} of {read['rows']:,} rows")
        self._write("commit")
        self.show("".join(read["records"]).encode())
        for stage in self.stages:
            stage.bypassed(Bulk(sent.name, written - len(read["records"]), sample.null_keys))
        return result

    def _write(self, step: str, *arguments: Any) -> Any:
        """Take a step at the destination. Between two, it is the source that is waited for."""
        pair = self.plan.request.pair
        self._wait_for(pair.loader)
        answer = self.inspector.bulk(patience(self.plan), step, *arguments)
        self.pulse.wait_for(pair.extractor.name)
        return answer

    def _wait_for(self, plugin: Plugin) -> None:
        self.context.cancellation.raise_if_requested()
        for stage in self.stages:
            stage.tick()
        self.pulse.wait_for(plugin.name)
