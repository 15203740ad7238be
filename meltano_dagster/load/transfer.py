"""One pass of records from an extractor to a loader, and the account of it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import PluginFailedError, Problem
from meltano_dagster.load import pace
from meltano_dagster.load.exclusions import ExclusionFilter
from meltano_dagster.load.plan import LoadPlan, Part
from meltano_dagster.load.sdk_loader import SETTING, sdk_rules
from meltano_dagster.load.watch import SourceWatch
from meltano_dagster.processes.chain import OnBlock, Relay
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import (
    LoadEnded,
    Notice,
    Output,
    Progress,
    StreamProgress,
    StreamResult,
    Timing,
    Usage,
)
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.singer.catalog import Stream, columns_of, own_metadata, row_count
from meltano_dagster.singer.filters import without_activations
from meltano_dagster.singer.likeness import match_sent_names
from meltano_dagster.singer.messages import Flow, RequestCount, Tally
from meltano_dagster.singer.state import State, bookmark_of

if TYPE_CHECKING:
    from meltano_dagster.singer.validation import RecordValidator

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class _Count:
    """What passed of one of the extractor's streams, whatever a mapping calls it."""

    stream: Stream
    flow: Flow
    is_batched: bool = False
    is_silent: bool = False
    is_joined: bool = False
    """Whether the loader gets it under the same name as another."""

    @property
    def rows(self) -> int | None:
        return None if self.is_batched else self.flow.rows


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
        self._is_window = plan.request.window is not None
        self._watch = SourceWatch(context, plan.review, part.streams)
        self._is_watched = self._watch.is_needed
        self._exclusions = ExclusionFilter(pipeline, plan.selection)
        self._sent = Tally()
        is_changed = pipeline.mappers or self._is_watched or self._exclusions.is_needed
        self._extracted = Tally() if is_changed else self._sent
        self._requests = RequestCount()
        self._rules = sdk_rules(context.workspace, pipeline.loader)
        self._validator: RecordValidator | None = None
        self._chain = context.chain([])
        self._has_state = self._is_complete = self._is_stopping = False
        self._started = self._reported = time.monotonic()

    def run(self, extractor_arguments: Sequence[str]) -> None:
        """Run the plugins until all have ended. This raises unless all ended well."""
        context, pipeline, pair = self._context, self._pipeline, self._pipeline.pair
        self._has_state = "--state" in extractor_arguments
        loader = pipeline.loader
        if self._rules:
            loader = replace(loader, mapping={SETTING: False})
            context.emit(Notice("debug", f"Records are validated here, for the {pair.loader}."))
        commands = [
            launch_command(context, pipeline.extractor, extractor_arguments),
            *(launch_command(context, member) for member in (*pipeline.mappers, loader)),
        ]
        relays = {len(pipeline.mappers): Relay(self._to_loader)}
        if self._extracted is not self._sent:
            relays[0] = Relay(self._from_extractor, self._held_back)
        self._chain = context.chain(
            commands,
            log=self._log,
            output=self._read_loader,
            relays=relays,
            tick=self._tick,
            flush_seconds=pair.loader.annotations.flush_seconds,
            all_or_nothing=pipeline.destination.overwrites,
            stall_seconds=pair.extractor.annotations.stall_seconds,
        )
        try:
            self._chain.run()
        finally:
            if self._chain.was_aborted:
                context.inform(
                    f"The {pair.loader} replaces its tables, so it was ended before it could "
                    "commit a part of the rows."
                )
        self._is_complete = True
        self._warn_of_what_was_missed()
        timing = self._timing()
        if timing.extractor_seconds + timing.loader_seconds >= pace.LONG_RUN_SECONDS:
            self._name_bottleneck(timing)

    def commit(self) -> None:
        """Remember the source and the pace for the next load, now that this one has succeeded."""
        self._watch.commit()
        key, seconds = self._plan.ledger_key, time.monotonic() - self._started
        if key and (self._sent.rows or seconds >= 1) and not self._is_window:
            results = [
                (self._result(c), self._is_read_whole(c.stream)) for c in self._counts.values()
            ]
            pace.remember_pace(self._context.workspace, key, results)

    def ended(self, *, succeeded: bool, state: State) -> LoadEnded:
        """The report of this part. `state` is the one that the next such load would start from."""
        pair, key, counts = self._pipeline.pair, self._plan.request.state_key, self._counts
        landed = self._landed()
        results = {}
        for name, count in counts.items():
            stream, sent_as = count.stream, self.sent_as.get(name, name)
            results[name] = replace(
                self._result(count),
                bookmark=bookmark_of(state, stream.id, stream.name, sent_as),
                has_landed=name in landed,
            )
            if self._context.reports_assets:
                columns = self._pipeline.loaded_columns(stream)
                table = self._pipeline.table_name(sent_as)
                results[name] = replace(results[name], columns=columns, table=table)
        return LoadEnded(
            label=self._label,
            extractor=pair.extractor.name,
            loader=pair.loader.name,
            state_id=key.id if key else None,
            succeeded=succeeded,
            seconds=time.monotonic() - self._started,
            streams=results,
            drift=self._watch.changes,
            timing=self._timing() if self._chain.stages else None,
        )

    def rows(self) -> dict[str, int | None]:
        """The rows that were sent of each stream, once `run` has returned."""
        return {name: count.rows for name, count in self._counts.items()}

    @cached_property
    def sent_as(self) -> dict[str, str]:
        """By a stream's ID, the other name that its messages carried, once `run` has ended."""
        seen, extracted_as = self._extracted.streams.keys(), self._pipeline.extracted_as
        catalog = self._plan.selection.streams if self._plan.selection else []
        ids, names, silent = {stream.id for stream in catalog}, {}, []
        for stream in self._streams or ():
            if (by_id := extracted_as(stream.id)) and seen.isdisjoint(by_id):
                # Older taps send a stream under its name.
                if stream.name in ids or seen.isdisjoint(extracted_as(stream.name)):
                    silent.append(stream)
                else:
                    names[stream.id] = stream.name
        if not silent:
            return names
        known = {out for s in catalog for name in {s.id, s.name} for out in extracted_as(name)}
        return names | match_sent_names(silent, seen - known)

    # While the plugins run

    def _from_extractor(self, block: bytes) -> Iterable[bytes]:
        self._extracted.observe(block)
        return self._onward(
            self._watch.passed(block, self._extracted) if self._is_watched else block
        )

    def _held_back(self) -> Iterable[bytes]:
        return self._onward(self._watch.rest(self._extracted) if self._is_watched else b"")

    def _onward(self, block: bytes) -> Iterable[bytes]:
        if self._exclusions.is_needed:
            block = self._exclusions.passed(block, self._extracted)
        return [block] if self._pipeline.mappers else self._to_loader(block)

    def _to_loader(self, block: bytes) -> Iterator[bytes]:
        if self._is_window:
            block = without_activations(block)
        for part in filter(None, self._validated(block) if self._rules else [block]):
            self._sent.observe(part)
            for observer in self.on_sent:
                observer(part)
            yield part

    def _validated(self, block: bytes) -> Iterator[bytes]:
        from meltano_dagster.singer.validation import InvalidMessageError

        self._prepare_validator()
        assert self._validator is not None
        try:
            yield from self._validator.valid_part(block)
        except InvalidMessageError as error:
            loader = self._pipeline.pair.loader
            raise PluginFailedError(
                f"{error} The {loader} would refuse it, so it was not sent.",
                "Correct the source, or the column's type with the extractor's `schema`. To load "
                f"such records unchecked, set `{SETTING}: false` for the loader.",
            ) from None

    def _prepare_validator(self) -> None:
        """Make the validator while the plugins start, since its libraries are slow to import."""
        if self._rules and not self._validator:
            from meltano_dagster.singer.validation import RecordValidator

            self._validator = RecordValidator(**asdict(self._rules))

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

    def _log(self, plugin: str, text: str) -> None:
        if plugin == self._pipeline.pair.extractor.name:
            self._requests.observe(text)
        self._context.emit(Output(plugin, text))

    def _tick(self) -> None:
        if self._context.cancellation.reason and not self._is_stopping:
            self._is_stopping = True
            loader = self._pipeline.pair.loader
            seconds = loader.annotations.flush_seconds
            flush = f" The {loader} has up to {seconds} s to load what it was sent."
            self._context.inform(f"Stopping.{'' if self._chain.was_aborted else flush}")
        self._prepare_validator()
        self.on_tick()
        if (now := time.monotonic()) - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            self._context.emit(Progress(self._label, now - self._started, self._progress(now)))

    def _progress(self, now: float) -> dict[str, StreamProgress]:
        streams, newest = {}, next(reversed(self._sent.rows), None)
        for name, rows in self._sent.rows.items():
            flow, expected = self._sent.flows[name], self._expected_rows.get(name, 0)
            seconds = (now if name == newest else flow.moved_at) - flow.began_at
            rate = rows / max(seconds, _PROGRESS_SECONDS)
            streams[name] = StreamProgress(rows, rate, expected if expected >= rows else None)
        return streams

    @cached_property
    def _expected_rows(self) -> dict[str, int]:
        """The rows to expect, by each name that the loader may get a stream under."""
        last = pace.last_pace(self._context.workspace, self._plan.ledger_key)
        entries = self._plan.selection.catalog["streams"] if self._plan.selection else []
        in_source = {entry["tap_stream_id"]: row_count(entry) for entry in entries}
        expected: dict[str, int] = {}
        for stream in self._streams or [Stream(name, name) for name in last]:
            before = last.get(stream.id, {})
            rows = in_source.get(stream.id) or before.get(pace.rows_field(is_whole=True))
            if not self._is_read_whole(stream):
                # Unless its catalog says that it resumes, it may be read whole all the same.
                first = None if stream.resumes or stream.is_log_based else rows
                rows = before.get(pace.rows_field(is_whole=False), first)
            if rows:
                names = self._pipeline.loaded_as(stream.id) + self._pipeline.loaded_as(stream.name)
                expected |= dict.fromkeys(names, rows)
        return {} if self._is_window else expected

    def _is_read_whole(self, stream: Stream) -> bool:
        is_fresh = not self._has_state or stream.id in self._plan.request.resync
        return is_fresh or stream.replication_method == "FULL_TABLE"

    # Once they have ended

    @cached_property
    def _counts(self) -> dict[str, _Count]:
        """What passed of each stream, by the extractor's name for it."""
        extracted, sent = self._extracted, self._sent
        streams, seen = list(self._streams or ()), extracted.streams
        spoken = {s.id: self._pipeline.extracted_as(self.sent_as.get(s.id, s.id)) for s in streams}
        expected = {name for names in spoken.values() for name in names}
        unexpected = list(_streams_in(extracted, (name for name in seen if name not in expected)))
        streams += unexpected
        spoken |= {stream.id: [stream.id] for stream in unexpected}
        loaded = {key: self._pipeline.mapped_as(names) for key, names in spoken.items()}
        uses = Counter(name for names in loaded.values() for name in names)
        counts = {}
        for stream in streams:
            if names := loaded[stream.id]:
                # Streams that a mapping joins can be told apart only before it.
                is_joined = uses[names[0]] > 1
                tally, name = (extracted, spoken[stream.id][0]) if is_joined else (sent, names[0])
                counts[stream.id] = _Count(
                    stream,
                    tally.flows.get(name) or Flow(name),
                    is_batched=name in tally.batched,
                    is_silent=self._is_complete and seen.keys().isdisjoint(spoken[stream.id]),
                    is_joined=is_joined,
                )
        # A mapper may make streams in ways that we cannot read.
        for stream in _streams_in(sent, (name for name in sent.streams if name not in uses)):
            counts.setdefault(stream.id, _Count(stream, sent.flows[stream.id]))
        return counts

    def _result(self, count: _Count) -> StreamResult:
        stream, flow = count.stream, count.flow
        return StreamResult(
            stream.id,
            count.rows,
            is_silent=count.is_silent,
            seconds=flow.seconds,
            bytes=None if count.is_batched else flow.bytes,
            # A tap may name only an endpoint, which says whose it is if there is one stream.
            requests=self._requests.of({stream.id, stream.name} if len(self._counts) > 1 else None),
        )

    def _landed(self) -> set[str]:
        """The streams that were finished and confirmed before the plugins failed."""
        if self._is_complete or not self._chain.stages or self._pipeline.destination.overwrites:
            return set()
        loader = self._chain.stages[-1]
        has_flushed = loader.exit_code == 0 and not loader.was_signalled
        names = set(self._sent.landed(self.confirmed, has_flushed=has_flushed))
        landed = {
            name
            for name, count in self._counts.items()
            if count.flow.name in names and not (count.is_joined or count.is_batched)
        }
        # A child is read for each record of its parent, so neither ends before the other.
        entries = self._plan.selection.catalog["streams"] if self._plan.selection else []
        for entry in entries:
            if isinstance(parent := own_metadata(entry).get("parent-tap-stream-id"), str):
                landed -= {entry["tap_stream_id"], parent}
        return landed

    def _timing(self) -> Timing:
        *earlier, loader = stages = self._chain.stages
        return Timing(
            discovery_seconds=self._plan.discovery_seconds,
            extractor_seconds=sum(stage.awaited_seconds for stage in earlier),
            loader_seconds=loader.awaited_seconds,
            usage=_usage_by_name((s.name, Usage(s.cpu_seconds, s.peak_bytes)) for s in stages),
        )

    def _name_bottleneck(self, timing: Timing) -> None:
        workspace, pipeline = self._context.workspace, self._pipeline
        extractor, selection = pipeline.pair.extractor, self._plan.selection
        line = pace.bottleneck(
            timing,
            str(extractor),
            str(pipeline.pair.loader),
            stream_seconds=[count.flow.seconds for count in self._counts.values()],
            can_shard=extractor.annotations.shards == 1
            and bool(selection and selection.flag)
            and not any(stream.is_log_based for stream in self._streams or ()),
            shares_a_file=bool(files_written(workspace, pipeline.loader, workspace.cwd)),
            can_copy=pipeline.destination.family.could_copy,
        )
        if line:
            self._context.inform(line)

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


def _streams_in(tally: Tally, names: Iterable[str]) -> Iterator[Stream]:
    """Streams that no catalog describes, by the schemas that were sent."""
    return (Stream(name, name, columns=columns_of(tally.schemas.get(name))) for name in names)


def _usage_by_name(processes: Iterable[tuple[str, Usage]]) -> dict[str, Usage]:
    """The usage of each plugin. A mapper has a process for each of its mappings."""
    usage: dict[str, Usage] = {}
    for name, each in processes:
        other = usage.get(name, Usage(0.0, 0))
        usage[name] = Usage(
            other.cpu_seconds + each.cpu_seconds, other.peak_bytes + each.peak_bytes
        )
    return usage
