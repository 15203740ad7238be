"""The resource that runs a project's plugins in a step, and whose config is the launchpad.

A materialization starts at `MeltanoResource.run`, and goes on in `Launch.materialize`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field

from meltano_dagster.load.request import Launchpad
from meltano_dagster.orchestration.execution.celery_workers import heartbeat
from meltano_dagster.orchestration.execution.launch import Launch
from meltano_dagster.orchestration.execution.overrides import (
    RESOURCE_KEY,
    Origin,
    Override,
    Overrides,
    as_config,
    overrides_in,
    resource_overrides,
)
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.internals import (
    hide_stacks,
    keep_output_keys,
    key_of_resource,
    op_context,
)
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets
from meltano_dagster.project.entries import Job, Schedule


class MeltanoResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The resource that runs a Meltano project's plugins. Its config holds the options of a run."""

    environment: str | None = Field(
        default=None, description="The Meltano environment, in place of the definitions' own."
    )
    full_refresh: bool = Field(
        default=False, description="Load from scratch, ignoring the stored state."
    )
    resync: dict[str, list[str]] = Field(
        default={},
        description="By extractor, streams to load from scratch while the others resume.",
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
    accept_changes: bool = Field(
        default=False, description="Accept the source's streams and columns as they are now."
    )
    accept_destination: bool = Field(
        default=False,
        description="Resume although the destination has changed and cannot be looked into.",
    )
    mappings: dict[str, list[str]] = Field(
        default={},
        description="By extractor, the mappings that its assets run with. An empty list is none.",
    )
    # Not `str`, for which Dagster would read a `dg.EnvVar` and leave no sign that it had.
    env: dict[str, Any] = Field(
        default={},
        description="Variables that beat all others. Give a secret as $NAME, never as itself.",
    )
    settings: dict[str, dict[str, Any]] = Field(
        default={},
        description="By plugin, settings that beat all others. Give a secret as $NAME.",
    )
    keep_usual_state: bool = Field(
        default=False,
        description="Let this run move the usual bookmarks, although it was launched with "
        "overrides. Otherwise its progress is kept aside.",
    )

    verify: dict[str, list[str]] = Field(
        default={}, description="By extractor, the only streams that the verify job compares."
    )
    repair: bool = Field(
        default=False, description="In the verify job, load the missing and different rows."
    )
    deleted: str = Field(
        default="report",
        description="In the verify job, what to do with rows that are gone from the source: "
        "report, ignore, mark or remove.",
    )

    if not TYPE_CHECKING:  # Type checkers keep the signature that the fields give.

        def __init__(self, **fields: Any) -> None:
            if "settings" in fields:
                fields["settings"] = as_config(fields["settings"])
            super().__init__(**fields)

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Any]:
        with heartbeat(), super().yield_for_execution(context) as resource:
            yield resource

    def run(
        self,
        context: dg.AssetExecutionContext,
        *,
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        env: Mapping[str, Any] | None = None,
        full_refresh: bool = False,
    ) -> Iterator[Any]:
        """Load the selected streams of a `@meltano_assets`, and yield their results.

        The values of `settings` and `env` are taken as they are, with no `$NAME` expanded. They are
        masked in what the run prints, and never stored, so they may come from a vault.

        Args:
            context: The step's context.
            settings: By plugin, settings that beat the project's and the resource's.
            env: Variables that beat the project's and the resource's.
            full_refresh: Load from scratch, ignoring the stored state.

        Example:
            >>> @meltano_assets(
            ...     project="example", extractor="tap-spreadsheets", loader="target-duckdb"
            ... )
            ... def shop(context: dg.AssetExecutionContext, meltano: MeltanoResource):
            ...     schema = {"target-duckdb": {"default_target_schema": "shop"}}
            ...     yield from meltano.run(context=context, settings=schema)
        """
        # A step that runs only checks has no selected asset to ask.
        asset, _ = PairAsset.of(next(iter(context.assets_def.op.outs.values())).metadata or {})
        given = {"settings": settings, "env": env, "full_refresh": full_refresh}
        with as_failure():
            called = overrides_in({k: v for k, v in given.items() if v}, Origin.CALL)
            schedule, job = asset.planned.schedule, asset.planned.job
            launch = self.launch(op_context(context), asset.project_assets, schedule, job, called)
            yield from launch.materialize(asset)

    def launch(
        self,
        context: dg.OpExecutionContext,
        project_assets: ProjectAssets,
        schedule: Schedule | None = None,
        job: Job | None = None,
        called: Iterable[Override] = (),
    ) -> Launch:
        """One step's work on a project, with this resource's options and those `called` with."""
        keep_output_keys(context)
        hide_stacks(context, as_failure)
        defaults = {name: each.default for name, each in MeltanoResource.model_fields.items()}
        overrides = Overrides([*resource_overrides(self, defaults, context), *called])
        overrides = overrides.without_plugins(project_assets.plugins_of_other_projects())
        launchpad = Launchpad(
            context.run.run_config, key_of_resource(context, self) or RESOURCE_KEY
        )
        launch = Launch(context, project_assets, overrides, launchpad, schedule, job)
        overrides.refuse_misspellings(launch.workspace, launch.warn)
        return launch
