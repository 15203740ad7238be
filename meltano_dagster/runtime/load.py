"""Running a pair: which streams, from which state, under which locks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, MeltanoDagsterError, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.runtime.discovery import Selection, select_streams
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.families import Families, find_families
from meltano_dagster.runtime.file_locks import files_written, holding
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.runtime.pipeline import Pipeline
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.stream_choice import (
    ShardChoice,
    chosen_streams,
    dealt_to_shards,
    guard_the_log,
    hold_for,
)
from meltano_dagster.runtime.transfer import Transfer
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.holds import Hold
from meltano_dagster.singer.state import Shard, StateStrategy
from meltano_dagster.singer.subsets import own_names
from meltano_dagster.storage.session import StateSession


@dataclass(frozen=True)
class LoadOptions:
    state_id: str | None = None
    """With none, the run neither reads nor writes state."""
    full_refresh: bool = False
    force: bool = False
    read_state: bool = True
    save_state: bool = True
    strategy: StateStrategy | None = None
    refresh_catalog: bool = False
    only: frozenset[str] | None = None
    """A subset of the selected streams."""
    shard: ShardChoice | None = None
    reports_tables: bool = False
    """Whether results give each stream's table and columns, which is slow in a wide catalog."""
    waits: bool = False
    """Whether to wait for a state ID that another run holds, rather than fail."""
    open_session: Callable[..., StateSession] | None = None
    """Stands in for `Storage.session`."""


def resolve_pipeline(runner: Runner, pair: Pair) -> Pipeline:
    pipeline = Pipeline.resolve(runner.workspace.resolver, pair)
    for member in pipeline.members:
        runner.admit(member).config()
    return pipeline


def load(runner: Runner, pair: Pair, options: LoadOptions) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not."""
    with runner.logged(options.state_id or pair.state_id(None, None)):
        pipeline = resolve_pipeline(runner, pair)
        install_missing(runner, pair.plugins)
        selection = select_streams(
            runner,
            pipeline.extractor,
            refresh=options.refresh_catalog,
            with_columns=options.reports_tables,
        )
        for problem, is_fatal in pipeline.catalog_problems(selection.catalog) if selection else ():
            if is_fatal:
                raise ConfigurationError.of(problem)
            runner.warn(problem)
        _Load(runner, pipeline, selection, options).run()


def starting_state(runner: Runner, pipeline: Pipeline, stored: dict[str, Any]) -> dict[str, Any]:
    """The file that the `state` extra names, or else what is stored."""
    if not (name := pipeline.extractor.settings["_state"]):
        return stored
    path = runner.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))


@dataclass(frozen=True)
class _Load:
    runner: Runner
    pipeline: Pipeline
    selection: Selection | None
    options: LoadOptions

    def run(self) -> None:
        extractor = self.pipeline.pair.extractor
        streams = chosen_streams(extractor, self.selection, self.options.only)
        families = self._families(streams)
        if extractor.annotations.shards == 1:
            self._run_part(streams, None, families)
            return
        parts = dealt_to_shards(extractor, self.selection, streams, self.options.shard, families)
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        # One that fails leaves the others to finish and to save their work.
        with ThreadPoolExecutor(max(len(parts), 1)) as pool:
            outcomes = {
                i: pool.submit(self._run_part, part, i, families) for i, part in parts.items()
            }
        errors = {i: error for i, outcome in outcomes.items() if (error := outcome.exception())}
        if errors:
            first = errors[min(errors)]
            self._report_besides(first, errors)
            raise first

    def _families(self, streams: list[Stream] | None) -> Families:
        """Only a run that may part a child from its parent needs to know."""
        if not (self.selection and self.options.state_id):
            return {}
        if self._is_all(streams) and self.pipeline.pair.extractor.annotations.shards == 1:
            return {}
        return find_families(self.runner, self.pipeline.extractor, self.selection)

    def _is_all(self, streams: list[Stream] | None) -> bool:
        catalog = self.selection.streams if self.selection else []
        return len(streams or ()) == sum(stream.selected for stream in catalog)

    def _report_besides(self, first: BaseException, errors: dict[int, BaseException]) -> None:
        for shard, error in errors.items():
            if not isinstance(error, MeltanoDagsterError):
                raise error
            if str(error) != str(first):
                self.runner.emit(Notice("error", f"{self._label(shard)}: {error}"))

    def _label(self, shard: int | None) -> str:
        pair = self.pipeline.pair
        count = pair.extractor.annotations.shards
        return str(pair) if shard is None else f"{pair} (shard {shard + 1} of {count})"

    def _run_part(
        self, streams: list[Stream] | None, shard: int | None, families: Families
    ) -> None:
        runner, pipeline, label = self.runner, self.pipeline, self._label(shard)
        transfer, succeeded = None, False
        try:
            with ExitStack() as locks:
                session = self._session(locks, streams, shard)
                files = files_written(runner.workspace, pipeline.loader, runner.workspace.cwd)
                locks.enter_context(holding(runner, files))
                stored = session.state if session and self.options.read_state else {}
                hold = self._hold(streams, shard, families, session)
                arguments = self._arguments(streams, hold.given(stored))
                runner.inform(f"Running {label}.")
                transfer = Transfer(runner, pipeline, streams, session, label, hold)
                transfer.run(arguments)
                if session:
                    session.commit(self._details(transfer))
            succeeded = True
        finally:
            if transfer:
                runner.emit(
                    transfer.ended(succeeded=succeeded, with_tables=self.options.reports_tables)
                )

    def _session(
        self, locks: ExitStack, streams: list[Stream] | None, shard: int | None
    ) -> StateSession | None:
        options, runner = self.options, self.runner
        if options.state_id is None:
            return None
        catalog = self.selection.streams if self.selection else []
        is_whole = self._is_all(streams) and shard is None and not options.full_refresh
        fitting = StateStrategy.REPLACE if is_whole else StateStrategy.MERGE
        wait = runner.waiter(f"the run that holds '{options.state_id}'")
        own = own_names(streams or (), catalog)
        session = (options.open_session or runner.workspace.storage.session)(
            options.state_id,
            run_id=runner.run_id,
            trigger=runner.trigger,
            force=options.force,
            wait=wait if options.waits else None,
            save=options.save_state,
            strategy=options.strategy or fitting,
            shard=None if shard is None else Shard(str(runner.run_id), shard, own),
            streams={name for stream in catalog for name in (stream.id, stream.name)},
        )
        return locks.enter_context(session)

    def _hold(
        self,
        streams: list[Stream] | None,
        shard: int | None,
        families: Families,
        session: StateSession | None,
    ) -> Hold:
        if not (self.selection and session) or self._is_all(streams):
            return Hold({})
        hold = hold_for(self.selection, streams or (), families, session.state, self.runner.warn)
        # A shard must see a position that streams share, in order to refuse it.
        return hold if shard is None else replace(hold, sent=frozenset())

    def _arguments(self, streams: list[Stream] | None, stored: dict[str, Any]) -> list[str]:
        runner, extractor = self.runner, self.pipeline.pair.extractor
        arguments = []
        if self.selection:
            guard_the_log(self.selection, stored, runner.warn)
            arguments += self.selection.arguments(runner, {stream.id for stream in streams or ()})
        state = {} if self.options.full_refresh else starting_state(runner, self.pipeline, stored)
        if state and "state" in extractor.capabilities:
            arguments += ["--state", private_json(runner, "state", dump_json(state))]
        elif state:
            runner.warn(
                Problem(
                    f"There is state for the {extractor}, but it does not declare the `state` "
                    "capability, so it starts from scratch.",
                    "If it can resume, add `state` to its capabilities.",
                    extractor.location,
                )
            )
        return arguments

    def _details(self, transfer: Transfer) -> dict[str, Any]:
        pair = self.pipeline.pair
        return {
            "extractor": pair.extractor.name,
            "loader": pair.loader.name,
            "environment": self.runner.workspace.environment_name,
            "rows": transfer.rows(),
        }
