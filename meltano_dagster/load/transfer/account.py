"""The account of a transfer: what passed of each stream, how fast, and where the time went."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from meltano_dagster.destinations.files import files_written
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer import pace
from meltano_dagster.processes.chain import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import (
    Progress,
    StreamProgress,
    StreamResult,
    Timing,
    Usage,
)
from meltano_dagster.singer.catalog import Stream, columns_of, own_metadata, row_count
from meltano_dagster.singer.likeness import match_sent_names
from meltano_dagster.singer.messages import Flow, RequestCount, Tally
from meltano_dagster.singer.state import State, bookmark_of

PROGRESS_SECONDS = 0.2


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


class Account:
    """The figures of one part of a load, from the tallies of what was `extracted` and `sent`."""

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, extracted: Tally, sent: Tally
    ) -> None:
        self.requests = RequestCount()
        self.has_state = False
        """Whether the extractor was given any."""
        self.is_complete = False
        """Whether all the plugins have ended well."""
        self._context, self._plan, self._pipeline = context, plan, plan.pipeline
        self._streams, self._label = part.streams, part.label
        self._extracted, self._sent = extracted, sent
        self._is_window = plan.request.window is not None
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    # While the plugins run

    def progress(self) -> Progress:
        now, streams, newest = time.monotonic(), {}, next(reversed(self._sent.rows), None)
        for name, rows in self._sent.rows.items():
            flow, expected = self._sent.flows[name], self._expected_rows.get(name, 0)
            seconds = (now if name == newest else flow.moved_at) - flow.began_at
            rate = rows / max(seconds, PROGRESS_SECONDS)
            streams[name] = StreamProgress(rows, rate, expected if expected >= rows else None)
        return Progress(self._label, self.seconds, streams)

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
        is_fresh = not self.has_state or stream.id in self._plan.request.resync
        return is_fresh or stream.replication_method == "FULL_TABLE"

    # Once they have ended

    def rows(self) -> dict[str, int | None]:
        """The rows that were sent of each stream."""
        return {name: count.rows for name, count in self._counts.items()}

    @cached_property
    def sent_as(self) -> dict[str, str]:
        """By a stream's ID, the other name that its messages carried."""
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

    def results(self, state: State, landed: Collection[str]) -> dict[str, StreamResult]:
        """Each stream's result, with its bookmark in this state."""
        results = {}
        for name, count in self._counts.items():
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
        return results

    def landed(self, confirmed: State | None, *, has_flushed: bool) -> set[str]:
        """The streams that a load which failed had finished, and that the loader confirmed."""
        names = set(self._sent.landed(confirmed, has_flushed=has_flushed))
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

    def remember_pace(self) -> None:
        key = self._plan.ledger_key
        if key and (self._sent.rows or self.seconds >= 1) and not self._is_window:
            counts = self._counts.values()
            results = [(self._result(each), self._is_read_whole(each.stream)) for each in counts]
            pace.remember_pace(self._context.workspace, key, results)

    def bottleneck(self, timing: Timing) -> str | None:
        """For a long load that mostly waited for one side, a line that names it and what helps."""
        if timing.extractor_seconds + timing.loader_seconds < pace.LONG_RUN_SECONDS:
            return None
        workspace, pipeline = self._context.workspace, self._pipeline
        extractor, selection = pipeline.pair.extractor, self._plan.selection
        return pace.bottleneck(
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
                    is_silent=self.is_complete and seen.keys().isdisjoint(spoken[stream.id]),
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
            requests=self.requests.of({stream.id, stream.name} if len(self._counts) > 1 else None),
        )


def timing_of(stages: Sequence[Stage], discovery_seconds: float) -> Timing:
    *earlier, loader = stages
    return Timing(
        discovery_seconds=discovery_seconds,
        extractor_seconds=sum(stage.awaited_seconds for stage in earlier),
        loader_seconds=loader.awaited_seconds,
        usage=_usage_by_name((s.name, Usage(s.cpu_seconds, s.peak_bytes)) for s in stages),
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
