"""A transfer with direct copies: the plugins first, then each bulk, and last what could not go.

The loader makes or alters each table as it loads the sample, and the tap writes the bookmark. That
is kept back until the bulk is committed, so no failure leaves it ahead of the table.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from meltano_dagster.databases.bulk import Sample
from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.capture.slot_reading import state_message
from meltano_dagster.load.direct.bulk import BulkMover
from meltano_dagster.load.direct.paths import Paths, choose_paths, patience, reason_of
from meltano_dagster.load.direct.pulse import Pulse
from meltano_dagster.load.direct.samples import Sampling, narrowed_to, with_bookmarks
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.ends import PluginRun, Sink
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import StreamResult
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.catalog import Catalog, dump_catalog, properties_of
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import State

Plugins = Callable[[PluginRun], Account]


class _CopyAccount(Account, frozen=True, dict=True):
    """The account of the plugins' first run, with what came of it after they had ended."""

    figures: dict[str, StreamResult]
    whole: set[str]
    """The streams that are known to be in their tables."""
    has_last_state: bool

    @property
    def results(self) -> dict[str, StreamResult]:
        return self.figures

    @property
    def is_confirmed(self) -> bool:
        return self.has_last_state

    def finished(self, catalog: Catalog | None) -> set[str]:
        return self.whole

    def explained(self, reasons: Mapping[str, str]) -> _CopyAccount:
        """The same, with why these streams go through the plugins."""
        figures = {
            name: replace(result, why_not_direct=reasons.get(name, result.why_not_direct))
            for name, result in self.figures.items()
        }
        return replace(self, figures=figures)


class DirectCopy(Struct, frozen=True):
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
        samples, paths = self._samples(state)
        if not samples:
            return self._accounted(plugins(PluginRun(plan, part, state))).explained(paths.reasons)

        self.context.inform(f"Copying directly, after a sample: {', '.join(samples)}.")
        self.sent.awaiting_bulk.update(samples)
        sampling = Sampling(samples, state)
        run = PluginRun(narrowed_to(samples, plan), part, state, [sampling])
        with self._own_inspector() as inspector:
            if paths.are_the_others_few:
                run = replace(run, replay=self._synced(run))
            account = self._accounted(plugins(run)).explained(paths.reasons)
            account = replace(account, whole=account.whole - samples.keys())
            began = time.monotonic()
            with Pulse(self.context, part.label, self.started, account.results.values()) as pulse:
                stages = self.sink.stages
                mover = BulkMover(self.context, plan, self.source, inspector, stages, pulse)
                for sample in samples.values():
                    if account.error is None:
                        account = self._copied(account, sample, sampling, mover)
        account = _timed(account, run, time.monotonic() - began)
        if account.error is None and (given_up := samples.keys() - account.whole):
            account = self._through_plugins(account, given_up, state, plugins)
        return replace(account, seconds=time.monotonic() - self.started)

    def _samples(self, state: State) -> tuple[dict[str, Sample], Paths]:
        """The sample of each stream that can be copied, and the paths as they then are."""
        with Pulse(self.context, self.part.label, self.started) as pulse:
            pulse.wait_for(self.plan.request.pair.extractor.name)
            paths = choose_paths(self.context, self.plan, self.part, state, self.source)
            samples, reasons = {}, dict(paths.reasons)
            for name, stream in paths.direct.items():
                try:
                    chosen = self.source.ask("choose_sample", stream, seconds=patience(self.plan))
                    samples[name] = Sample(stream, **chosen)
                except CannotLookError as error:
                    reasons[name] = reason_of(error)
        return samples, Paths({name: each.stream for name, each in samples.items()}, reasons)

    def _synced(self, run: PluginRun) -> Callable[[], Command] | None:
        """Have the tap send its few rows from the process that has it imported already."""
        context, extractor = self.context, run.plan.pipeline.extractor
        if not run.plan.selection or any(route.stream.is_log_based for route in run.part.routes):
            return None
        catalog = dump_catalog(run.plan.selection.narrowed(run.part.routes.by_id))
        inputs = private_json(context, "catalog", catalog), dump_json(run.state), extractor.mapping
        folder = context.guard.private_directory()
        try:
            self.source.ask("sync", *inputs, str(folder / "messages"), seconds=patience(run.plan))
        except CannotLookError:
            return None  # Its own process will say what is wrong.
        shell = context.workspace.inputs.shell
        return lambda: Command(extractor.plugin.name, ["cat", "messages"], shell, folder)

    @contextmanager
    def _own_inspector(self) -> Iterator[Inspector]:
        """Shards share one, and a copy would keep it from the others."""
        if len(self.plan.parts) == 1:
            yield self.inspector
            return
        with Inspector(self.context) as inspector:
            inspector.start(self.plan.pipeline.loader)
            yield inspector

    def _accounted(self, account: Account) -> _CopyAccount:
        catalog = self.plan.selection.catalog if self.plan.selection else None
        return _CopyAccount(
            **asdict(account),
            figures=account.results,
            whole=account.finished(catalog) if account.error else set(account.results),
            has_last_state=account.is_confirmed,
        )

    def _copied(
        self, account: _CopyAccount, sample: Sample, sampling: Sampling, mover: BulkMover
    ) -> _CopyAccount:
        """The account once a stream's bulk is in and its bookmark let through, or given up."""
        name = sample.stream.id
        try:
            _require_all_columns(account, sample)
            keys, logged_keys = sampling.keys(name)
            sample = replace(sample, logged_keys=logged_keys)
            result = mover.move(sample, keys, account.results[name])
        except CannotLookError as error:
            self.context.inform(f"{name} goes through the plugins: {reason_of(error)}.")
            return account.explained({name: reason_of(error)})
        except MeltanoDagsterError as error:
            return replace(account, error=error)

        state = account.confirmed
        if state is not None and account.has_last_state:
            state = with_bookmarks(state, sampling.last_state, [name])
            mover.show(state_message(state))
            self.sink.confirmed(state)
        figures = {**account.figures, name: result}
        return replace(account, confirmed=state, figures=figures, whole=account.whole | {name})

    def _through_plugins(
        self, first: _CopyAccount, given_up: set[str], given: State, plugins: Plugins
    ) -> _CopyAccount:
        """Load the streams whose copies were given up, as if none had been tried."""
        streams = self.part.streams or ()
        logged = {stream.id for stream in streams if stream.is_log_based}
        # Log-based streams share a position, so the others go on from where they have come to.
        running = given_up | logged if given_up & logged else given_up
        part = self.part.only(stream for stream in streams if stream.id in running)
        state = with_bookmarks(first.confirmed or given, given, given_up)
        second = self._accounted(plugins(PluginRun(self.plan, part, state, is_repeat=True)))

        figures = dict(first.figures)
        for name, result in second.results.items():
            earlier = figures[name]
            rows = (result.rows or 0) + (0 if name in given_up else earlier.rows or 0)
            path = {"is_direct": earlier.is_direct, "why_not_direct": earlier.why_not_direct}
            figures[name] = replace(result, rows=rows, **path)
        return replace(
            first,
            confirmed=second.confirmed or first.confirmed,
            error=second.error,
            figures=figures,
            whole=(first.whole - running) | second.whole,
            has_last_state=second.has_last_state,
        )


def _require_all_columns(account: Account, sample: Sample) -> None:
    """A guard may have taken a column out on the way, as it does with one that is blocked."""
    loaded = {name for name, _ in properties_of(account.sent.schemas.get(sample.stream.id))}
    if loaded != {*sample.stream.layout.columns, *sample.stream.layout.null_columns}:
        raise CannotLookError("the loader was sent other columns than the tap reads")


def _timed(account: _CopyAccount, run: PluginRun, seconds: float) -> _CopyAccount:
    if account.timing is None:
        return account
    usage = dict(account.timing.usage)
    if run.replay:  # That was not the extractor's process.
        usage.pop(run.plan.request.pair.extractor.name, None)
    return replace(account, timing=replace(account.timing, usage=usage, copy_seconds=seconds))
