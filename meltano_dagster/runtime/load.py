"""Running a pair: which streams, from which state, under which locks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, MeltanoDagsterError, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.runtime.discovery import Selection, select_streams
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.file_locks import files_written, holding
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.runtime.pipeline import Pipeline
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.transfer import Transfer
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import Shard, StateStrategy
from meltano_dagster.singer.subsets import (
    log_based_left_out,
    own_names,
    refuse_log_based_shards,
    shard_of,
)
from meltano_dagster.storage.session import StateSession


@dataclass(frozen=True)
class ShardChoice:
    """One of an extractor's shards, for a caller that runs each as a step of its own."""

    index: int
    known_streams: Sequence[str]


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
    reports_columns: bool = False
    """Whether results list each stream's columns, which takes a while in a wide catalog."""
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
            with_columns=options.reports_columns,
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
        streams = self._streams()
        if self.pipeline.pair.extractor.annotations.shards == 1:
            self._run_part(streams, None)
            return
        parts = self._shards(streams)
        from concurrent.futures import ThreadPoolExecutor

        # One that fails leaves the others to finish and to save their work.
        with ThreadPoolExecutor(max(len(parts), 1)) as pool:
            outcomes = {i: pool.submit(self._run_part, part, i) for i, part in parts.items()}
        errors = {i: error for i, outcome in outcomes.items() if (error := outcome.exception())}
        if errors:
            first = errors[min(errors)]
            self._report_besides(first, errors)
            raise first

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

    def _streams(self) -> list[Stream] | None:
        only, extractor = self.options.only, self.pipeline.pair.extractor
        if only is None:
            return self.selection.chosen if self.selection else None
        if not (self.selection and self.selection.flag):
            raise ConfigurationError(
                f"The {extractor} takes no catalog, so it cannot send some streams alone.",
                "Run all of its streams.",
            )
        if left_out := log_based_left_out(self.selection.chosen, only):
            raise _splits_the_log(left_out)
        if gone := sorted(only - {stream.id for stream in self.selection.chosen}):
            raise ConfigurationError(
                f"The {extractor} has no selected stream {', '.join(map(repr, gone))}.",
                "Run `meltano-dagster prepare` to bring its list of streams up to date.",
            )
        return [stream for stream in self.selection.chosen if stream.id in only]

    def _shards(self, streams: list[Stream] | None) -> dict[int, list[Stream]]:
        extractor, choice = self.pipeline.pair.extractor, self.options.shard
        if streams is None or not (self.selection and self.selection.flag):
            raise ConfigurationError(
                f"The {extractor} cannot run in shards, since it takes no catalog.",
                "Remove `shards` from its annotations.",
                extractor.location,
            )
        refuse_log_based_shards(self.selection.chosen, extractor.name)
        known = sorted(choice.known_streams if choice else [s.id for s in self.selection.chosen])
        parts: dict[int, list[Stream]] = {}
        for stream in streams:
            index = shard_of(stream.id, known, extractor.annotations.shards)
            if choice is None or choice.index == index:
                parts.setdefault(index, []).append(stream)
        return parts

    def _run_part(self, streams: list[Stream] | None, shard: int | None) -> None:
        runner, pipeline, label = self.runner, self.pipeline, self._label(shard)
        transfer, succeeded = None, False
        try:
            with ExitStack() as held:
                session = self._session(held, streams, shard)
                files = files_written(runner.workspace, pipeline.loader, runner.workspace.cwd)
                held.enter_context(holding(runner, files))
                stored = session.state if session and self.options.read_state else {}
                arguments = self._arguments(streams, stored)
                runner.inform(f"Running {label}.")
                transfer = Transfer(runner, pipeline, streams, session, label)
                transfer.run(arguments)
                if session:
                    session.commit(self._details(transfer))
            succeeded = True
        finally:
            if transfer:
                runner.emit(transfer.ended(succeeded=succeeded))

    def _session(
        self, held: ExitStack, streams: list[Stream] | None, shard: int | None
    ) -> StateSession | None:
        options, runner = self.options, self.runner
        if options.state_id is None:
            return None
        catalog = self.selection.streams if self.selection else []
        everything = sum(stream.selected for stream in catalog)
        is_whole = len(streams or ()) == everything and shard is None and not options.full_refresh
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
        return held.enter_context(session)

    def _arguments(self, streams: list[Stream] | None, stored: dict[str, Any]) -> list[str]:
        runner, extractor = self.runner, self.pipeline.pair.extractor
        arguments = []
        if self.selection:
            self._guard_the_log(self.selection, stored)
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

    def _guard_the_log(self, selection: Selection, stored: dict[str, Any]) -> None:
        """A filter may split log-based streams only if those left out never share this state."""
        left_out = log_based_left_out(selection.streams, {stream.id for stream in selection.chosen})
        bookmarks = stored.get("bookmarks")
        at_risk = [name for name in left_out if isinstance(bookmarks, dict) and name in bookmarks]
        if at_risk:
            raise _splits_the_log(at_risk)
        if left_out:
            self.runner.warn(replace(_splits_the_log(left_out).problem, hint=None))

    def _details(self, transfer: Transfer) -> dict[str, Any]:
        pair = self.pipeline.pair
        return {
            "extractor": pair.extractor.name,
            "loader": pair.loader.name,
            "environment": self.runner.workspace.environment_name,
            "rows": transfer.rows(),
        }


def _splits_the_log(left_out: Sequence[str]) -> ConfigurationError:
    return ConfigurationError(
        "Log-based streams share one position in the source's log, so running some without "
        f"{', '.join(left_out)} would skip the changes of those for good.",
        "Run all of the log-based streams together, or none of them.",
    )
