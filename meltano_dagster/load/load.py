"""Running a pair: which streams, from which state, under which locks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, MeltanoDagsterError, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.load.discovery import Selection, select_streams
from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.load.state_policy import Hold
from meltano_dagster.load.subsets import (
    Ancestors,
    ShardChoice,
    chosen_streams,
    dealt_to_shards,
    find_ancestors,
    hold_for,
    own_names,
    refuse_split_log,
)
from meltano_dagster.load.transfer import Transfer
from meltano_dagster.project.blocks import Pair
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.file_locks import files_written, holding
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import Shard, StateStrategy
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


def resolve_pipeline(context: RunContext, pair: Pair) -> Pipeline:
    pipeline = Pipeline.resolve(context.workspace.resolver, pair)
    for member in pipeline.members:
        context.register(member).config()
    return pipeline


def load(context: RunContext, pair: Pair, options: LoadOptions) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not."""
    with context.logged(options.state_id or pair.state_id(None, None)):
        pipeline = resolve_pipeline(context, pair)
        install_missing(context, pair.plugins)
        selection = select_streams(
            context,
            pipeline.extractor,
            refresh=options.refresh_catalog,
            with_columns=options.reports_tables,
        )
        for problem, is_fatal in pipeline.catalog_problems(selection.catalog) if selection else ():
            if is_fatal:
                raise ConfigurationError.of(problem)
            context.warn(problem)
        _Load(context, pipeline, selection, options).run()


def starting_state(
    context: RunContext, pipeline: Pipeline, stored: dict[str, Any]
) -> dict[str, Any]:
    """The file that the `state` extra names, or else what is stored."""
    if not (name := pipeline.extractor.settings["_state"]):
        return stored
    path = context.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))


@dataclass(frozen=True)
class _Load:
    context: RunContext
    pipeline: Pipeline
    selection: Selection | None
    options: LoadOptions

    def run(self) -> None:
        extractor = self.pipeline.pair.extractor
        streams = chosen_streams(extractor, self.selection, self.options.only)
        ancestors = self._ancestors(streams)
        if extractor.annotations.shards == 1:
            self._run_part(streams, None, ancestors)
            return
        parts = dealt_to_shards(extractor, self.selection, streams, self.options.shard, ancestors)
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        # One that fails leaves the others to finish and to save their work.
        with ThreadPoolExecutor(max(len(parts), 1)) as pool:
            outcomes = {
                i: pool.submit(self._run_part, part, i, ancestors) for i, part in parts.items()
            }
        errors = {i: error for i, outcome in outcomes.items() if (error := outcome.exception())}
        if errors:
            first = errors[min(errors)]
            self._report_besides(first, errors)
            raise first

    def _ancestors(self, streams: list[Stream] | None) -> Ancestors:
        """Only a run that may part a child from its parent needs to know."""
        if not (self.selection and self.options.state_id):
            return {}
        if self._is_all(streams) and self.pipeline.pair.extractor.annotations.shards == 1:
            return {}
        return find_ancestors(self.context, self.pipeline.extractor, self.selection)

    def _is_all(self, streams: list[Stream] | None) -> bool:
        catalog = self.selection.streams if self.selection else []
        return len(streams or ()) == sum(stream.selected for stream in catalog)

    def _report_besides(self, first: BaseException, errors: dict[int, BaseException]) -> None:
        for shard, error in errors.items():
            if not isinstance(error, MeltanoDagsterError):
                raise error
            if str(error) != str(first):
                self.context.emit(Notice("error", f"{self._label(shard)}: {error}"))

    def _label(self, shard: int | None) -> str:
        pair = self.pipeline.pair
        count = pair.extractor.annotations.shards
        return str(pair) if shard is None else f"{pair} (shard {shard + 1} of {count})"

    def _run_part(
        self, streams: list[Stream] | None, shard: int | None, ancestors: Ancestors
    ) -> None:
        context, pipeline, label = self.context, self.pipeline, self._label(shard)
        transfer, succeeded = None, False
        try:
            with ExitStack() as locks:
                session = self._session(locks, streams, shard)
                files = files_written(context.workspace, pipeline.loader, context.workspace.cwd)
                locks.enter_context(holding(context, files))
                stored = session.state if session and self.options.read_state else {}
                hold = self._hold(streams, shard, ancestors, session)
                arguments = self._arguments(streams, hold.given(stored))
                context.inform(f"Running {label}.")
                transfer = Transfer(context, pipeline, streams, session, label, hold)
                transfer.run(arguments)
                if session:
                    session.commit(self._details(transfer))
            succeeded = True
        finally:
            if transfer:
                context.emit(
                    transfer.ended(succeeded=succeeded, with_tables=self.options.reports_tables)
                )

    def _session(
        self, locks: ExitStack, streams: list[Stream] | None, shard: int | None
    ) -> StateSession | None:
        options, context = self.options, self.context
        if options.state_id is None:
            return None
        catalog = self.selection.streams if self.selection else []
        is_whole = self._is_all(streams) and shard is None and not options.full_refresh
        fitting = StateStrategy.REPLACE if is_whole else StateStrategy.MERGE
        wait = context.waiter(f"the run that holds '{options.state_id}'")
        own = own_names(streams or (), catalog)
        session = (options.open_session or context.workspace.storage.session)(
            options.state_id,
            run_id=context.run_id,
            trigger=context.trigger,
            force=options.force,
            wait=wait if options.waits else None,
            save=options.save_state,
            strategy=options.strategy or fitting,
            shard=None if shard is None else Shard(str(context.run_id), shard, own),
            streams={name for stream in catalog for name in (stream.id, stream.name)},
        )
        return locks.enter_context(session)

    def _hold(
        self,
        streams: list[Stream] | None,
        shard: int | None,
        ancestors: Ancestors,
        session: StateSession | None,
    ) -> Hold:
        if not (self.selection and session) or self._is_all(streams):
            return Hold({})
        hold = hold_for(self.selection, streams or (), ancestors, session.state, self.context.warn)
        # A shard must see a position that streams share, in order to refuse it.
        return hold if shard is None else replace(hold, sent=frozenset())

    def _arguments(self, streams: list[Stream] | None, stored: dict[str, Any]) -> list[str]:
        context, extractor = self.context, self.pipeline.pair.extractor
        arguments = []
        if self.selection:
            refuse_split_log(self.selection, stored, context.warn)
            arguments += self.selection.arguments(context, {stream.id for stream in streams or ()})
        state = {} if self.options.full_refresh else starting_state(context, self.pipeline, stored)
        if state and "state" in extractor.capabilities:
            arguments += ["--state", private_json(context, "state", dump_json(state))]
        elif state:
            context.warn(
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
            "environment": self.context.workspace.environment_name,
            "rows": transfer.rows(),
        }
