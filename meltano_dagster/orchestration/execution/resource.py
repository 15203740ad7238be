"""The resource that runs a project's plugins in a step, and whose config is the launchpad."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.discovery import require_selection
from meltano_dagster.load.pipeline import resolve_pipeline
from meltano_dagster.load.request import LoadOptions, LoadRequest, StateKey
from meltano_dagster.operations.run import Runnable, run_block
from meltano_dagster.orchestration.execution.celery_workers import heartbeat
from meltano_dagster.orchestration.execution.overrides import with_overrides
from meltano_dagster.orchestration.execution.results import (
    AssetEvent,
    PairEvents,
    StreamReference,
    as_result,
    column_checks,
)
from meltano_dagster.orchestration.execution.step import Context, Step, as_failure, op_context
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets
from meltano_dagster.project.blocks import Pair
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.pairs import PlannedPair
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import DbtNodeEnded, LoadEnded
from meltano_dagster.runtime.installing import install_missing, with_locks
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.catalog import Column

_DISTRIBUTED_EXECUTORS = ("celery", "k8s", "docker", "dask", "ecs")
_REMOTE_LAUNCHERS = ("K8s", "Docker", "Ecs")
_HINT = "Set database_uri to a PostgreSQL database, and keep state there or in an object store."


def _check_that_state_is_shared(context: dg.OpExecutionContext, workspace: Workspace) -> None:
    if workspace.storage.is_shared:
        return
    executor = context.job_def.executor_def.name
    if any(word in executor for word in _DISTRIBUTED_EXECUTORS):
        raise ConfigurationError(
            f"The {executor} executor runs steps on several machines, which cannot share "
            "this project's state and locks.",
            _HINT,
        )
    instance = context.instance
    launcher = instance.get_ref().run_launcher_data if instance.is_persistent else None
    if launcher and any(word in launcher.class_name for word in _REMOTE_LAUNCHERS):
        message = "Each run has its own container, so it may not see another's state or locks."
        context.log.warning(str(Problem(message, _HINT)))


@dataclass(frozen=True)
class Launch:
    """One step's work on a project, with the launchpad's options."""

    context: Context
    project_assets: ProjectAssets
    workspace: Workspace
    options: LoadOptions
    state_id_suffix: str | None
    mappings: Mapping[str, Sequence[str]]

    def request(self, pair: Pair, schedule: Schedule | None = None) -> LoadRequest:
        """An ordinary load of a pair, under its own state ID or its schedule's."""
        key = StateKey.of(self.workspace, pair, schedule, self.state_id_suffix)
        return LoadRequest(pair, key, self.options)

    def pair(self, planned: PlannedPair) -> Pair:
        return planned.pair(self.project_assets.project, self.mappings.get(planned.extractor.name))

    def run(self, block: Runnable) -> Iterator[LoadEnded | DbtNodeEnded]:
        if isinstance(block, LoadRequest) and block.state_key:
            _check_that_state_is_shared(op_context(self.context), self.workspace)
        return Step(self.context, self.workspace).run(partial(run_block, block=block))

    def dbt_nodes(self, block: Runnable) -> Iterator[dict[str, Any]]:
        """Run a command, and yield dbt's event for each node that ends."""
        return (ended.event for ended in self.run(block) if isinstance(ended, DbtNodeEnded))

    def load(self, request: LoadRequest) -> Iterator[AssetEvent]:
        """Run a pair, and yield an event for each stream and each of their checks."""
        return (event for event, _ in self._load(request))

    def materialize(self, asset: PairAsset) -> Iterator[Any]:
        """Run the selected streams of an asset, as the results that its step must yield."""
        context, pair = op_context(self.context), self.pair(asset.planned)
        events = PairEvents(self.project_assets, pair.extractor, pair.loader)
        names = {events.key(stream.id): stream.id for stream in asset.streams}
        selected = {names[key] for key in context.selected_asset_keys if key in names}
        unchecked = set(context.selected_asset_check_keys)
        if context.selected_asset_keys:
            request = replace(
                self.request(pair, asset.planned.schedule),
                streams=frozenset(selected) if len(selected) < len(names) else None,
                shard=asset.shard,
            )
            for event, reference in self._load(request):
                yield as_result(context, event, reference)
                if isinstance(event, dg.AssetCheckEvaluation):
                    unchecked.discard(event.asset_check_key)
        if unchecked:
            found = self._discover_columns(pair)
            now = {names[key.asset_key]: found.get(names[key.asset_key]) for key in unchecked}
            for check in self._column_checks(events, now):
                yield as_result(context, check)

    def _load(self, request: LoadRequest) -> Iterator[tuple[AssetEvent, StreamReference | None]]:
        events = PairEvents(self.project_assets, request.pair.extractor, request.pair.loader)
        for ended in self.run(request):
            if not isinstance(ended, LoadEnded):
                continue
            now = {name: result.columns for name, result in ended.streams.items()}
            # Before this load's own materializations become the latest.
            checks = self._column_checks(events, now) if ended.succeeded else []
            references = {
                events.key(name): StreamReference(
                    name, result.table, result.bookmark, ended.state_id or ""
                )
                for name, result in ended.streams.items()
            }
            for event in events.of_load(ended, self.workspace.environment_name):
                yield event, references.get(event.asset_key)
            yield from ((check, None) for check in checks)

    def _column_checks(
        self, events: PairEvents, now: Mapping[str, Sequence[Column] | None]
    ) -> list[dg.AssetCheckEvaluation]:
        environment = self.workspace.environment_name
        return list(column_checks(events, self.context.instance, environment, now))

    def _discover_columns(self, pair: Pair) -> dict[str, Sequence[Column]]:
        columns: dict[str, Sequence[Column]] = {}

        def discover(run_context: RunContext) -> None:
            run_context, [locked] = with_locks(run_context, [pair])
            pipeline = resolve_pipeline(run_context, locked)
            install_missing(run_context, [locked.extractor])
            for stream in require_selection(run_context, pipeline.extractor, refresh=True).chosen:
                columns[stream.id] = pipeline.loaded_columns(stream)

        list(Step(self.context, self.workspace).run(discover))
        return columns


RESOURCE_KEY = "meltano"


class MeltanoResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Runs a Meltano project's plugins. Its config holds the options of a run.

    Example:
        >>> resources = {"meltano": MeltanoResource(environment="prod", state_id_suffix="eu")}
    """

    environment: str | None = Field(
        default=None, description="The Meltano environment, in place of the definitions' own."
    )
    full_refresh: bool = Field(
        default=False, description="Load from scratch, ignoring the stored state."
    )
    force: bool = Field(
        default=False, description="Start even while another run holds the state ID."
    )
    state_id_suffix: str | None = Field(
        default=None, description="End each state ID with this, in place of the environment's."
    )
    no_state_update: bool = Field(
        default=False, description="Start from the stored state, but save none."
    )
    mappings: dict[str, list[str]] = Field(
        default={},
        description="By extractor, the mappings that its assets run with. An empty list is none.",
    )
    env: dict[str, str] = Field(
        default={},
        description="Variables that beat all others. Give a secret as $NAME, never as itself.",
    )
    settings: dict[str, dict[str, Any]] = Field(
        default={},
        description="By plugin, settings that beat all others. Give a secret as $NAME.",
    )

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
        with heartbeat(), super().yield_for_execution(context) as resource:
            yield resource

    def run(self, context: dg.AssetExecutionContext) -> Iterator[Any]:
        """Load the selected streams of a `@meltano_assets`, and yield their results.

        Example:
            >>> @meltano_assets(
            ...     project="example", extractor="tap-spreadsheets", loader="target-duckdb"
            ... )
            ... def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
            ...     yield from meltano.run(context=context)
        """
        definition = context.assets_def
        # A step that runs only checks has no selected asset to ask.
        asset, _ = PairAsset.of(next(iter(definition.op.output_defs)).metadata)
        with as_failure():
            yield from self.launch(
                context, asset.project_assets, asset.planned.schedule
            ).materialize(asset)

    def launch(
        self, context: Context, project_assets: ProjectAssets, schedule: Schedule | None = None
    ) -> Launch:
        """One step's work on a project, with this resource's options."""
        workspace = project_assets.workspace().for_schedule(schedule)
        workspace = replace(workspace, environment=self.environment or workspace.environment)
        for name in self.mappings:
            project_assets.project.plugin(name, PluginType.EXTRACTORS)
        options = LoadOptions(
            full_refresh=self.full_refresh,
            force=self.force,
            save_state=not self.no_state_update,
            waits=True,
        )
        return Launch(
            context,
            project_assets,
            with_overrides(workspace, self.env, self.settings),
            options,
            self.state_id_suffix,
            self.mappings,
        )
