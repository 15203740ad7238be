"""A transfer with direct copies: the plugins first, then each bulk, and last what could not go.

The loader makes or alters each table as it loads the sample, and the tap writes the bookmark. That
is kept back until the bulk is committed, so no failure leaves it ahead of the table.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path

from meltano_dagster.databases.bulk import RowFile, Sample, choose_sample, reading
from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError
from meltano_dagster.load.direct.paths import choose_paths, patience, reason_of
from meltano_dagster.load.direct.samples import Sampling, narrowed_to, state_message, with_bookmarks
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.ends import Sink
from meltano_dagster.load.transfer.progress import PROGRESS_SECONDS
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.load.transfer.stages import Bulk, Stage, through
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Progress, StreamProgress, StreamResult
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import Catalog, properties_of
from meltano_dagster.singer.state import State

Plugins = Callable[[LoadPlan, Part, State, Sequence[Stage]], Account]
"""Runs the plugins on a part from a state, with some stages before the sink's own."""


@dataclass(frozen=True)
class _CopyAccount(Account):
    """The account of the plugins' first run, with what came of it after they had ended."""

    changed: Mapping[str, StreamResult] = field(default_factory=dict)
    whole: Collection[str] | None = None
    """If a copy was begun, the streams that are known to be in their tables."""
    unfinished: Collection[str] = ()
    has_last_state: bool = False

    @cached_property
    def results(self) -> dict[str, StreamResult]:
        return {**super().results, **self.changed}

    @property
    def is_confirmed(self) -> bool:
        return self.has_last_state

    def finished(self, catalog: Catalog | None) -> set[str]:
        finished = super().finished(catalog) if self.whole is None else set(self.whole)
        return finished.difference(self.unfinished)


@dataclass(frozen=True)
class DirectCopy:
    """One part's transfer, in which each stream takes the path that suits it."""

    context: RunContext
    plan: LoadPlan
    part: Part
    source: SourceConnection
    inspector: Inspector
    sent: SentRows
    sink: Sink
    """The stages and the listener that hear of the bulk, as they do of what the loader gets."""
    started: float = field(default_factory=time.monotonic)

    def transfer(self, state: State, plugins: Plugins) -> Account:
        plan, part = self.plan, self.part
        paths = choose_paths(self.context, plan, part, state, self.source)
        reasons, samples = dict(paths.reasons), {}
        for name, stream in paths.direct.items():
            try:
                samples[name] = choose_sample(self.source, stream, patience(plan))
            except CannotLookError as error:
                reasons[name] = reason_of(error)
        if not samples:
            account = plugins(plan, part, state, [])
            return _with_reasons(_extended(account), reasons) if reasons else account

        self.context.inform(f"Copying directly, after a sample: {', '.join(samples)}.")
        self.sent.awaiting_bulk.update(samples)
        with self._own_inspector() as inspector:
            sampling = Sampling(samples)
            first = plugins(narrowed_to(samples, plan), part, state, [sampling])
            account = replace(_extended(first), unfinished=set(samples))
            for name, sample in samples.items():
                if account.error:
                    break
                try:
                    _require_all_columns(account, sample)
                    account = self._copied(account, sample, sampling, inspector)
                except CannotLookError as error:
                    reasons[name] = reason_of(error)
                    self.context.inform(f"{name} goes through the plugins: {reasons[name]}.")
                except MeltanoDagsterError as error:
                    account = replace(account, error=error, whole=set(account.results))
        if account.unfinished and account.error is None:
            account = self._through_plugins(account, state, plugins)
        return _with_reasons(replace(account, seconds=time.monotonic() - self.started), reasons)

    @contextmanager
    def _own_inspector(self) -> Iterator[Inspector]:
        """Shards share one, and a copy would keep it from the others."""
        if len(self.plan.parts) == 1:
            yield self.inspector
            return
        with Inspector(self.context) as inspector:
            inspector.start(self.plan.pipeline.loader)
            yield inspector

    def _copied(
        self, account: _CopyAccount, sample: Sample, sampling: Sampling, inspector: Inspector
    ) -> _CopyAccount:
        """Copy a stream's bulk, and then let its bookmark through."""
        name, began = sample.stream.id, time.monotonic()
        result = replace(account.results[name], is_direct=True)
        for batch in self._batches(sample, sampling, inspector):
            rows, size = (result.rows or 0) + batch.rows, (result.bytes or 0) + batch.bytes
            result = replace(result, rows=rows, bytes=size, seconds=time.monotonic() - began)
            self.context.emit(self._progress(account, result, sample.expected_rows))

        state = account.confirmed
        if state is not None and account.has_last_state:
            state = with_bookmarks(state, sampling.last_state, [name])
            self._tell_sink(state_message(state))
            self.sink.confirmed(state)
        changed = {**account.changed, name: result}
        unfinished = set(account.unfinished) - {name}
        return replace(account, confirmed=state, changed=changed, unfinished=unfinished)

    def _batches(
        self, sample: Sample, sampling: Sampling, inspector: Inspector
    ) -> Iterator[RowFile]:
        """Move a stream's bulk in one transaction, and give each batch once it is written."""
        name, seconds = sample.stream.id, patience(self.plan)
        keys, changed_keys = sampling.keys(name)
        write, rows = partial(inspector.bulk, seconds), 0
        with inspector.visit(), self._failing_if_stalled(name) as moved:
            zones = write("begin", name, vars(sample.stream.layout), keys)
            folder = self.context.guard.private_directory()
            request = ("read_bulk", sample.stream, zones, folder, asdict(sample), changed_keys)
            with reading(self.source, *request, seconds=seconds) as files:
                for file in files:
                    moved()
                    if file.kind == "sample":
                        write("compare", file.path, file.rows)
                    elif file.kind == "batch":
                        write("write", file.path, file.rows)
                        rows += file.rows
                        yield file
                    else:
                        write("commit")
                        self._tell_sink(Path(file.path).read_bytes())
                        for stage in self.sink.stages:
                            stage.bypassed(Bulk(name, rows - file.rows, sample.null_keys))
                        return
                    moved()

    def _progress(self, account: Account, own: StreamResult, expected: int) -> Progress:
        others = (each for each in account.results.values() if each.name != own.name)
        streams = {each.name: StreamProgress(each.rows, 0) for each in others if each.rows}
        rows = own.rows or 0
        rate = rows / max(own.seconds or 0, PROGRESS_SECONDS)
        streams[own.name] = StreamProgress(rows, rate, expected if expected >= rows else None)
        return Progress(self.part.label, time.monotonic() - self.started, streams)

    @contextmanager
    def _failing_if_stalled(self, name: str) -> Iterator[Callable[[], None]]:
        """Any other fault leads to the plugins. This gives the function to call on each move."""
        moved_at, seconds = time.monotonic(), patience(self.plan)

        def moved() -> None:
            nonlocal moved_at
            moved_at = time.monotonic()
            self.context.cancellation.raise_if_requested()
            for stage in self.sink.stages:
                stage.tick()

        try:
            yield moved
        except CannotLookError:
            # A signal to a whole container reaches those processes and us alike.
            self.context.cancellation.raise_if_requested()
            if time.monotonic() - moved_at < seconds:
                raise
            raise PluginFailedError(
                f"The run stalled: nothing moved for {seconds:g} s in the direct copy of {name}.",
                "If such a silence is usual, raise the annotation `stall_seconds`.",
                code="stalled",
            ) from None

    def _tell_sink(self, messages: bytes) -> None:
        for _ in through(self.sink.stages, [Block(messages)]):
            pass

    def _through_plugins(self, first: _CopyAccount, given: State, plugins: Plugins) -> _CopyAccount:
        """Load the streams whose copies were given up, as if none had been tried."""
        streams = self.part.streams or ()
        again = {stream.id for stream in streams if stream.id in first.unfinished}
        logged = {stream.id for stream in streams if stream.is_log_based}
        state = with_bookmarks(first.confirmed or given, given, again)
        # Log-based streams share a position, so the others go on from where they have come to.
        running = again | logged if again & logged else again
        part = self.part.only(stream for stream in streams if stream.id in running)
        second = plugins(self.plan, part, state, [])

        changed = dict(first.changed)
        for name, result in second.results.items():
            earlier = 0 if name in again else first.results[name].rows or 0
            changed[name] = replace(result, rows=earlier + (result.rows or 0))
        finished = second.finished(self.plan.selection.catalog if self.plan.selection else None)
        return replace(
            first,
            confirmed=second.confirmed or first.confirmed,
            error=second.error,
            changed=changed,
            whole=set(first.results),
            unfinished=running - finished if second.error else (),
            has_last_state=second.is_confirmed,
        )


def _require_all_columns(account: Account, sample: Sample) -> None:
    """A guard may have taken a column out on the way, as it does with one that is blocked."""
    loaded = {name for name, _ in properties_of(account.sent.schemas.get(sample.stream.id))}
    if loaded != {*sample.stream.layout.columns, *sample.stream.layout.null_columns}:
        raise CannotLookError("the loader was sent other columns than the tap reads")


def _extended(account: Account) -> _CopyAccount:
    own = {each.name: getattr(account, each.name) for each in fields(account)}
    return _CopyAccount(**own, has_last_state=account.is_confirmed)


def _with_reasons(account: _CopyAccount, reasons: Mapping[str, str]) -> _CopyAccount:
    results = account.results
    explained = {
        n: replace(results[n], why_not_direct=r) for n, r in reasons.items() if n in results
    }
    return replace(account, changed={**account.changed, **explained})
