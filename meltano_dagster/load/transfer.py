"""One pass of records from an extractor to a loader, and the account of it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from meltano_dagster.errors import Problem
from meltano_dagster.load.mappings import MappingWatch, streams_seen
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.processes.chain import OnBlock
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import LoadEnded, Progress, StreamProgress, StreamResult
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.singer.catalog import Stream, columns_of
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.state import State, bookmark_of

_PROGRESS_SECONDS = 0.2


class Transfer:
    """One part's processes from start to end, and the count of what passed between them."""

    def __init__(self, context: RunContext, plan: LoadPlan, part: Part) -> None:
        self.on_sent: list[OnBlock] = []
        """These see each block before the loader does, and may refuse it by raising."""
        self.on_confirmed: Callable[[State], None] = lambda _: None
        self.on_tick: Callable[[], None] = lambda: None
        self.confirmed: State | None = None
        """The last state that the loader confirmed."""
        self._context = context
        self._plan = plan
        self._pipeline = pipeline = plan.pipeline
        self._streams = part.streams
        self._label = part.label
        self._mappings = MappingWatch(pipeline, part.streams)
        self._sent = Tally()
        self._extracted = Tally() if pipeline.mappers else self._sent
        self._is_stopping = False
        self._started = self._reported = time.monotonic()

    def run(self, extractor_arguments: Sequence[str]) -> None:
        context, pipeline = self._context, self._pipeline
        commands = [
            launch_command(context, pipeline.extractor, extractor_arguments),
            *(launch_command(context, member) for member in pipeline.members[1:]),
        ]
        observers: dict[int, OnBlock] = {len(pipeline.mappers): self._observe_sent}
        if pipeline.mappers:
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

    def ended(self, *, succeeded: bool, state: State) -> LoadEnded:
        """`state` is the one that the next such load would start from."""
        pair, key = self._pipeline.pair, self._plan.request.state_key
        result = self._with_table if self._context.reports_assets else self._result
        return LoadEnded(
            label=self._label,
            extractor=pair.extractor.name,
            loader=pair.loader.name,
            state_id=key.id if key else None,
            succeeded=succeeded,
            seconds=time.monotonic() - self._started,
            streams={name: result(*count, state) for name, count in self._counts().items()},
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
        unexpected = [
            stream for stream in streams_seen(self._extracted) if stream.id not in expected
        ]
        streams += unexpected
        spoken |= {stream.id: [stream.id] for stream in unexpected}
        loaded = {key: self._pipeline.mapped_as(names) for key, names in spoken.items()}
        uses = Counter(name for names in loaded.values() for name in names)
        counts = {}
        for stream in streams:
            if names := loaded[stream.id]:
                # Streams that a mapping joins can be told apart only before it.
                tally, name = (
                    (self._sent, names[0])
                    if uses[names[0]] == 1
                    else (self._extracted, spoken[stream.id][0])
                )
                rows = None if name in tally.batched else tally.rows[name]
                counts[stream.id] = (stream, rows)
        for name in self._sent.streams:  # A mapper may make streams in ways that we cannot read.
            if name not in uses:
                stream = Stream(name, name, columns=columns_of(self._sent.schemas.get(name)))
                counts.setdefault(name, (stream, self._sent.rows[name]))
        return counts

    def _result(self, stream: Stream, rows: int | None, state: State) -> StreamResult:
        return StreamResult(stream.id, rows, bookmark_of(state, stream.id, stream.name))

    def _with_table(self, stream: Stream, rows: int | None, state: State) -> StreamResult:
        return replace(
            self._result(stream, rows, state),
            columns=self._pipeline.loaded_columns(stream),
            table=self._pipeline.table_name(stream.id),
        )

    def _observe_sent(self, block: bytes) -> None:
        self._sent.observe(block)
        if self._mappings.is_needed and not self._pipeline.mappers:
            self._mappings.observe(self._extracted)
        for observer in self.on_sent:
            observer(block)

    def _observe_extractor(self, block: bytes) -> None:
        self._extracted.observe(block)
        self._mappings.observe(self._extracted)

    def _read_loader(self, block: bytes) -> None:
        other = []
        for line in block.splitlines():
            if state := self._sent.confirmed_state(line):
                self.confirmed = state
                self.on_confirmed(state)
            elif line.strip():
                other.append(line)
        if other:
            text = b"\n".join([*other, b""]).decode(errors="replace")
            self._chain.stages[-1].log_data(text)

    def _tick(self) -> None:
        if self._context.cancellation.reason and not self._is_stopping:
            self._is_stopping = True
            loader = self._pipeline.pair.loader
            self._context.inform(
                f"Stopping. The {loader} has up to {loader.annotations.flush_seconds} s to load "
                "what it was sent."
            )
        self.on_tick()
        if time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            seconds = self._reported - self._started
            streams = {name: StreamProgress(n, n / seconds) for name, n in self._sent.rows.items()}
            self._context.emit(Progress(self._label, seconds, streams))

    def _warn_of_what_was_missed(self) -> None:
        pair = self._pipeline.pair
        # A mapper may lose states too, or rework them.
        is_confirmed = self._extracted.ends_with(self.confirmed) or (
            self.confirmed is not None and self._sent.ends_with(self.confirmed)
        )
        if self._plan.request.state_key and not is_confirmed:
            self._context.warn(
                Problem(
                    f"The {pair.loader} never confirmed the last state of the {pair.extractor}.",
                    "The next run starts from the last one that it did confirm.",
                )
            )
        self._mappings.finish(self._extracted, self._context.warn)
