"""The resource that runs a project's plugins, and whose config is the launchpad."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dagster as dg
from pydantic import Field

from meltano_dagster.orchestration.celery_workers import heartbeat
from meltano_dagster.orchestration.launch import Launch
from meltano_dagster.orchestration.overrides import with_overrides
from meltano_dagster.orchestration.pair_asset import PairAsset
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.step import Context, as_failure
from meltano_dagster.project.entries import Schedule
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.load import LoadOptions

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
            yield from self.launch(context, asset.scope, asset.planned.schedule).materialize(asset)

    def launch(self, context: Context, scope: Scope, schedule: Schedule | None = None) -> Launch:
        """One step's work on a project, with this resource's options."""
        workspace = scope.workspace().for_schedule(schedule)
        workspace = replace(workspace, environment=self.environment or workspace.environment)
        for name in self.mappings:
            scope.project.plugin(name, PluginType.EXTRACTORS)
        options = LoadOptions(
            full_refresh=self.full_refresh,
            force=self.force,
            save_state=not self.no_state_update,
            reports_tables=True,
            waits=True,
        )
        return Launch(
            context,
            scope,
            with_overrides(workspace, self.env, self.settings),
            options,
            self.state_id_suffix,
            self.mappings,
        )
