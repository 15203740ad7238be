"""One step's work on a project: a load or a command, reported to the assets that it touches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagster as dg

from meltano_dagster.operations.run import state_id_of
from meltano_dagster.orchestration.column_check import column_checks
from meltano_dagster.orchestration.io_manager import STATE_KEY, StreamReference
from meltano_dagster.orchestration.load_events import AssetEvent, PairEvents
from meltano_dagster.orchestration.pair_asset import PairAsset
from meltano_dagster.orchestration.results import as_result
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.shared_state import check_that_state_is_shared
from meltano_dagster.orchestration.step import Context, Step, op_context
from meltano_dagster.runtime.blocks import Pair
from meltano_dagster.runtime.discovery import require_selection
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded
from meltano_dagster.runtime.hub_definitions import lock_missing
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.load import LoadOptions, load, resolve_pipeline
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Column


@dataclass(frozen=True)
class Launch:
    context: Context
    scope: Scope
    workspace: Workspace
    options: LoadOptions
    state_id_suffix: str | None
    mappings: Mapping[str, Sequence[str]]

    def run(self, work: Callable[[Runner], None]) -> Iterator[DbtNodeEnded]:
        """Do some work that loads nothing, and yield the dbt nodes that end."""
        events = Step(self.context, self.workspace).run(work)
        return (event for event in events if isinstance(event, DbtNodeEnded))

    def load(self, pair: Pair, state_id: str | None, **options: Any) -> Iterator[AssetEvent]:
        """Run a pair, and yield an event for each stream and each of their checks."""
        return (event for event, _ in self._load(pair, state_id, options))

    def state_id(self, pair: Pair, schedule_name: str | None = None) -> str:
        if schedule_name is None:
            return state_id_of(self.workspace, pair, self.state_id_suffix)
        return ":".join(filter(None, [schedule_name, self.state_id_suffix]))

    def materialize(self, asset: PairAsset) -> Iterator[Any]:
        """Run the selected streams of an asset, as the results that its step must yield."""
        context, planned = op_context(self.context), asset.planned
        pair = planned.pair(self.scope.project, self.mappings.get(planned.extractor.name))
        events = PairEvents(self.scope, pair.extractor, pair.loader)
        names = {events.key(stream.id): stream.id for stream in asset.streams}
        selected = {names[key] for key in context.selected_asset_keys if key in names}
        unchecked = set(context.selected_asset_check_keys)
        if context.selected_asset_keys:
            only = frozenset(selected) if len(selected) < len(names) else None
            state_id = self.state_id(pair, planned.schedule.name if planned.schedule else None)
            for event, reference in self._load(
                pair, state_id, {"only": only, "shard": asset.shard}
            ):
                yield as_result(context, event, reference)
                if isinstance(event, dg.AssetCheckEvaluation):
                    unchecked.discard(event.asset_check_key)
        if unchecked:
            found = self._discover_columns(pair)
            now = {names[key.asset_key]: found.get(names[key.asset_key]) for key in unchecked}
            for check in self._column_checks(events, now):
                yield as_result(context, check)

    def _load(
        self, pair: Pair, state_id: str | None, options: dict[str, Any]
    ) -> Iterator[tuple[AssetEvent, StreamReference | None]]:
        context = op_context(self.context)
        manager = getattr(context.resources, STATE_KEY)

        def work(runner: Runner) -> None:
            locked = _locked(runner, pair)
            if state_id:
                check_that_state_is_shared(context, runner)
            open_session = partial(manager.session, runner.workspace)
            load(
                runner,
                locked,
                replace(self.options, state_id=state_id, open_session=open_session, **options),
            )

        step = Step(self.context, self.workspace)
        events = PairEvents(self.scope, pair.extractor, pair.loader)
        for ended in step.run(work):
            if not isinstance(ended, LoadEnded):
                continue
            now = {name: result.columns for name, result in ended.streams.items()}
            # Before this load's own materializations become the latest.
            checks = self._column_checks(events, now) if ended.succeeded else []
            mask = step.runner.masker.mask_values
            references = {
                events.key(name): StreamReference(
                    name, result.table, mask(result.bookmark), state_id or ""
                )
                for name, result in ended.streams.items()
            }
            for event in events.of_load(ended, self.workspace.environment_name, mask):
                yield event, references.get(event.asset_key)
            yield from ((check, None) for check in checks)

    def _column_checks(
        self, events: PairEvents, now: Mapping[str, Sequence[Column] | None]
    ) -> list[dg.AssetCheckEvaluation]:
        environment = self.workspace.environment_name
        return list(column_checks(events, self.context.instance, environment, now))

    def _discover_columns(self, pair: Pair) -> dict[str, Sequence[Column]]:
        columns: dict[str, Sequence[Column]] = {}

        def work(runner: Runner) -> None:
            pipeline = resolve_pipeline(runner, _locked(runner, pair))
            install_missing(runner, [pipeline.pair.extractor])
            for stream in require_selection(runner, pipeline.extractor, refresh=True).chosen:
                columns[stream.id] = pipeline.loaded_columns(stream)

        list(self.run(work))
        return columns


def _locked(runner: Runner, pair: Pair) -> Pair:
    """The same pair, once the lock files that it lacked have been fetched."""
    return pair.within(runner.workspace.project) if lock_missing(runner, pair.plugins) else pair
