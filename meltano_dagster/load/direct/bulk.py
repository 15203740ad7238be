"""One stream's bulk, on its way from the source's snapshot into one transaction."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.bulk import Sample, reading
from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.direct.paths import patience
from meltano_dagster.load.direct.pulse import Pulse
from meltano_dagster.load.direct.samples import Sampling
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

    def move(self, sample: Sample, sampling: Sampling, sent: StreamResult) -> StreamResult:
        """Add the bulk to the sample that was `sent`. `CannotLookError` gives the copy up."""
        seconds = patience(self.plan)
        with self.inspector.visit():
            try:
                return self._move(sample, sampling, sent)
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

    def _move(self, sample: Sample, sampling: Sampling, sent: StreamResult) -> StreamResult:
        stream, extractor = sample.stream, self.plan.request.pair.extractor
        seconds, began = patience(self.plan), time.monotonic()
        keys, changed_keys = sampling.keys(stream.id)
        folder = self.context.guard.private_directory()
        path, split = str(folder / "sample"), (sample, changed_keys)

        self._wait_for(self.plan.request.pair.loader)
        style = self.inspector.begin_bulk(seconds, stream.id, stream.layout, only_reads=False)
        self._wait_for(extractor)
        count = self.source.ask("write_sample", stream, style, path, *split, seconds=seconds)
        style = self._write("compare", path, count, keys)

        result, rows = replace(sent, is_direct=True), 0
        with reading(
            self.source, "read_bulk", stream, style, folder, *split, seconds=seconds
        ) as files:
            while True:
                self._wait_for(extractor)
                file = next(files)
                if file.kind != "batch":
                    break
                self._write("write", file.path, file.rows, style)
                rows += file.rows
                size, so_far = (result.bytes or 0) + file.bytes, time.monotonic() - began
                result = replace(result, rows=(sent.rows or 0) + rows, bytes=size, seconds=so_far)
                self.pulse.note(result, sample.expected_rows)
            self._write("commit")
            self.show(Path(file.path).read_bytes())
        for stage in self.stages:
            stage.bypassed(Bulk(stream.id, rows - file.rows, sample.null_keys))
        return result

    def _write(self, step: str, *arguments: Any) -> Any:
        self._wait_for(self.plan.request.pair.loader)
        return self.inspector.bulk(patience(self.plan), step, *arguments)

    def _wait_for(self, plugin: Plugin) -> None:
        self.context.cancellation.raise_if_requested()
        for stage in self.stages:
            stage.tick()
        self.pulse.wait_for(plugin.name)
