"""One pass of records from an extractor to a loader, and the account of it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meltano_dagster.errors import Problem
from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.load.state_policy import Hold
from meltano_dagster.processes.chain import OnBlock
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import LoadEnded, Progress, StreamResult
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.singer.catalog import Stream, columns_of
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.storage.session import StateSession

_PROGRESS_SECONDS = 0.2


class Transfer:
    """`streams` are those that the extractor is asked for, or None if it has no catalog."""

    def __init__(
        self,
        context: RunContext,
        pipeline: Pipeline,
        streams: Sequence[Stream] | None,
        session: StateSession | None,
        label: str,
        hold: Hold,
    ) -> None:
        self._context = context
        self._pipeline = pipeline
        self._streams = streams
        self._session = session
        self._label = label
        self._hold = hold
        self._sent = Tally()
        self._extracted = Tally() if pipeline.mappers else self._sent
        self._is_stopping = False
        self._judged: set[str] = set()
        self._confirmed: dict[str, Any] | None = None
        self._started = self._reported = time.monotonic()

    def run(self, extractor_arguments: Sequence[str]) -> None:
        context, pipeline = self._context, self._pipeline
        commands = [
            launch_command(context, pipeline.extractor, extractor_arguments),
            *(launch_command(context, member) for member in pipeline.members[1:]),
        ]
        observers: dict[int, OnBlock] = {len(pipeline.mappers): self._sent.observe}
        if pipeline.mappers or pipeline.maps_inline:
            observers[0] = self._observe_extractor
        self._chain = context.chain(
            commands,
            output=self._read_loader,
            observers=observers,
            tick=self._tick,
            flush_seconds=pipeline.pair.loader.annotations.flush_seconds,
        )
        self._chain.run()
        self._warn_of_what_was_missed()

    def ended(self, *, succeeded: bool, with_tables: bool) -> LoadEnded:
        pair, result = self._pipeline.pair, self._with_table if with_tables else self._result
        return LoadEnded(
            label=self._label,
            extractor=pair.extractor.name,
            loader=pair.loader.name,
            state_id=self._session.state_id if self._session else None,
            succeeded=succeeded,
            seconds=time.monotonic() - self._started,
            streams={name: result(*count) for name, count in self._counts().items()},
        )

    def rows(self) -> dict[str, int | None]:
        return {name: rows for name, (_, rows) in self._counts().items()}

    def _counts(self) -> dict[str, tuple[Stream, int | None]]:
        """By the extractor's name for each stream, whatever a mapping calls it."""
        streams, seen = list(self._streams or ()), self._extracted.streams
        ids = {stream.id for stream in streams}
        spoken = {}
        for stream in streams:  # Messages carry a stream's ID or, with older taps, its name.
            by_id = self._pipeline.extracted_as(stream.id)
            is_by_id = stream.name in ids or any(name in seen for name in by_id)
            spoken[stream.id] = by_id if is_by_id else self._pipeline.extracted_as(stream.name)
        expected = {name for names in spoken.values() for name in names}
        unexpected = [stream for stream in self._streams_seen() if stream.id not in expected]
        streams += unexpected
        spoken |= {stream.id: [stream.id] for stream in unexpected}
        loaded = {key: self._pipeline.mapped_as(names) for key, names in spoken.items()}
        claims = Counter(name for names in loaded.values() for name in names)
        counts = {}
        for stream in streams:
            if names := loaded[stream.id]:
                # Streams that a mapping joins can be told apart only before it.
                tally, name = (
                    (self._sent, names[0])
                    if claims[names[0]] == 1
                    else (self._extracted, spoken[stream.id][0])
                )
                rows = None if name in tally.batched else tally.rows[name]
                counts[stream.id] = (stream, rows)
        for name in self._sent.streams:  # A mapper may make streams in ways that we cannot read.
            if name not in claims:
                stream = Stream(name, name, columns=columns_of(self._sent.schemas.get(name)))
                counts.setdefault(name, (stream, self._sent.rows[name]))
        return counts

    def _result(self, stream: Stream, rows: int | None) -> StreamResult:
        state = self._session.state if self._session else self._confirmed
        return StreamResult(stream.id, rows, bookmark_of(state or {}, stream.id, stream.name))

    def _with_table(self, stream: Stream, rows: int | None) -> StreamResult:
        return replace(
            self._result(stream, rows),
            columns=self._pipeline.loaded_columns(stream),
            table=self._pipeline.table_name(stream.id),
        )

    def _observe_extractor(self, block: bytes) -> None:
        self._extracted.observe(block)
        self._pipeline.refuse_unmapped_batches(self._extracted.batched)
        if not (new := self._extracted.streams.keys() - self._judged):
            return
        self._judged |= new
        if self._streams is None:
            self._pipeline.refuse_faults_so_far(self._streams_seen())
        ids = {stream.id for stream in self._streams or ()}
        for stream in self._streams or ():
            for name in new & {stream.id, stream.id if stream.name in ids else stream.name}:
                self._pipeline.refuse_other_name(stream, name)

    def _streams_seen(self) -> list[Stream]:
        schemas = self._extracted.schemas
        return [Stream(n, n, columns=columns_of(schemas.get(n))) for n in self._extracted.streams]

    def _read_loader(self, block: bytes) -> None:
        other = []
        for line in block.splitlines():
            if state := self._sent.confirmed_state(line):
                self._confirmed = state
                if self._session:
                    self._session.checkpoint(self._hold.applied(state))
            elif line.strip():
                other.append(line)
        if other:
            text = b"\n".join([*other, b""]).decode(errors="replace")
            self._chain.stages[-1].log(self._context.masker.mask(text))

    def _tick(self) -> None:
        if self._context.cancellation.reason and not self._is_stopping:
            self._is_stopping = True
            loader = self._pipeline.pair.loader
            self._context.inform(
                f"Stopping. The {loader} has up to {loader.annotations.flush_seconds} s to load "
                "what it was sent."
            )
        if self._session:
            self._session.raise_if_failed()
        if time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._context.emit(Progress(self._label, dict(self._sent.rows)))

    def _warn_of_what_was_missed(self) -> None:
        pair = self._pipeline.pair
        # A mapper may lose states too, or rework them.
        is_confirmed = self._extracted.ends_with(self._confirmed) or (
            self._confirmed is not None and self._sent.ends_with(self._confirmed)
        )
        if self._session and not is_confirmed:
            self._context.warn(
                Problem(
                    f"The {pair.loader} never confirmed the last state of the {pair.extractor}.",
                    "The next run starts from the last one that it did confirm.",
                )
            )
        if shared := self._hold.shared_keys(self._confirmed or {}):
            self._context.warn(
                Problem(
                    f"The state's '{shared[0]}' keeps its old value, since it also serves the "
                    "streams that were left out.",
                    "These rows are read again until all of the streams run together.",
                )
            )
        if self._streams is None and self._pipeline.mappers:
            for problem, _ in self._pipeline.mapping_problems(self._streams_seen()):
                self._context.warn(problem)
