"""A whole Meltano project as Dagster definitions."""

from collections.abc import Iterable, Iterator
from typing import Any

import dagster as dg

from meltano_dagster.dbt.commands import dbt_plugins, ends_by_itself
from meltano_dagster.errors import Problem, suggest
from meltano_dagster.load.request import route_of
from meltano_dagster.orchestration.attributes import (
    job_owners_and_tags,
    report,
    without_beta_warnings,
)
from meltano_dagster.orchestration.definitions.assets import pair_decorator, pair_in_shards
from meltano_dagster.orchestration.definitions.automation import (
    after_sensor,
    build_schedule,
    files_sensor,
    usable_cron,
)
from meltano_dagster.orchestration.definitions.dbt_assets import build_dbt_assets
from meltano_dagster.orchestration.definitions.dbt_graph import dbt_graphs
from meltano_dagster.orchestration.definitions.jobs import JobBuilder, backfill_job
from meltano_dagster.orchestration.definitions.outside_loads import (
    outside_loads_name,
    outside_loads_sensor,
)
from meltano_dagster.orchestration.execution.celery_workers import watching_workers
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY, MeltanoStateIOManager
from meltano_dagster.orchestration.execution.resource import RESOURCE_KEY, MeltanoResource
from meltano_dagster.orchestration.names import Names, sanitized
from meltano_dagster.orchestration.project import ProjectAssets, ProjectLike
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator
from meltano_dagster.project.pairs import PlannedPair
from meltano_dagster.project.plugin import PluginType

# Dagster merges two projects' definitions only if they hold the very same resources.
_RESOURCES = {RESOURCE_KEY: MeltanoResource(), STATE_KEY: MeltanoStateIOManager()}


def build_meltano_definitions(
    project: ProjectLike,
    *,
    environment: str | None = None,
    translator: DagsterMeltanoTranslator | None = None,
    prefix: str | None = None,
    executor: dg.ExecutorDefinition | None = None,
) -> dg.Definitions:
    """Return the assets, jobs, schedules and sensors of a Meltano project.

    This reads files only. Streams and dbt models are known once `meltano-dagster prepare` has run.

    Args:
        project: A Meltano project, or its folder.
        environment: The Meltano environment. By default, the one that Meltano would choose.
        translator: Changes the keys, groups and other attributes of the streams' assets.
        prefix: Goes before every name and asset key, to keep two projects' definitions apart.
        executor: Runs every job, such as `celery_executor`. By default a job's steps share one
            process, unless they are shards.

    Example:
        >>> defs = dg.Definitions.merge(
        ...     build_meltano_definitions("example"),
        ...     build_meltano_definitions("example/postgres", prefix="postgres"),
        ... )
    """
    return definitions_of(ProjectAssets.of(project, environment, translator, prefix), executor)


def definitions_of(
    project_assets: ProjectAssets, executor: dg.ExecutorDefinition | None = None
) -> dg.Definitions:
    with without_beta_warnings():
        return _Assembly(
            project_assets, executor and watching_workers(executor, RESOURCE_KEY)
        ).definitions()


def _load_streams(context: dg.AssetExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
    yield from meltano.run(context=context)


class _Assembly:
    """What the user named asks for its name first, so that nothing of ours ever takes it."""

    def __init__(
        self, project_assets: ProjectAssets, executor: dg.ExecutorDefinition | None
    ) -> None:
        self._project_assets, self._executor = project_assets, executor
        self._names = Names(project_assets.prefix)
        self._builder = JobBuilder(
            project_assets, self._names, dbt_graphs(project_assets), executor
        )
        self._assets: list[dg.AssetsDefinition | dg.AssetSpec] = []
        self._jobs: list[Any] = []
        self._schedules: list[dg.ScheduleDefinition] = []
        self._sensors: list[dg.SensorDefinition] = []

    def definitions(self) -> dg.Definitions:
        project_assets, project = self._project_assets, self._project_assets.project
        for problem in [*project.warnings, *self._unknown_loaders()]:
            report(problem)
        self._add_jobs_and_schedules()
        for planned in project_assets.pairs.values():
            self._add_pair(planned)
        self._add_dbt()
        if project_assets.pairs:
            name = self._names.reserve("sensor", outside_loads_name(project_assets))
            self._sensors.append(outside_loads_sensor(name, project_assets))
        return dg.Definitions(
            assets=self._assets,
            jobs=self._jobs,
            schedules=self._schedules,
            sensors=self._sensors,
            resources=_RESOURCES,
            executor=self._executor,
        )

    def _add_jobs_and_schedules(self) -> None:
        project, reserve = self._project_assets.project, self._names.reserve
        job_names = {name: reserve("job", name) for name in _in_naming_order(project.jobs)}
        schedule_names = {
            name: reserve("schedule", name) for name in _in_naming_order(project.schedules)
        }
        built = {
            name: [self._builder.of_job(job_names[name], job)] for name, job in project.jobs.items()
        }
        self._jobs += [own for own, *_ in built.values()]
        for schedule in project.schedules.values():
            name, cron = schedule_names[schedule.name], usable_cron(schedule)
            if cron and schedule.job in built:
                job = built[schedule.job][0]
            else:
                job_name = reserve("job", f"{schedule.name}_job") if cron else name
                self._jobs.append(job := self._builder.of_schedule(job_name, schedule))
                built.get(schedule.job or "", []).append(job)
            if cron:
                self._schedules.append(build_schedule(name, schedule, cron, job))
        for name, entry in project.jobs.items():
            if entry.annotations.after:
                sensor = after_sensor(
                    reserve("sensor", f"{name}_after"), entry, project.jobs, built
                )
                self._sensors += [sensor] if sensor else []
            if entry.annotations.on_files:
                sensor_name = reserve("sensor", f"{name}_on_files")
                self._sensors.append(files_sensor(sensor_name, entry, built[name][0], project.root))

    def _add_pair(self, planned: PlannedPair) -> None:
        extractor, reserve = planned.extractor, self._names.reserve
        route = route_of(extractor, planned.loader)
        parts = [
            pair_decorator(
                part,
                reserve(
                    planned.key,
                    f"load-{route}{f'-shard-{part.shard.index + 1}' if part.shard else ''}",
                ),
            )(_load_streams)
            for part in pair_in_shards(self._project_assets, planned)
        ]
        self._assets += parts
        # dbt's tests of a source are checks on its stream too, but this job only loads.
        selection = dg.AssetSelection.assets(*parts).without_checks()
        if checks := [key for part in parts for key in part.check_keys]:
            selection |= dg.AssetSelection.checks(*checks)
        self._jobs.append(
            dg.define_asset_job(
                reserve(planned.key, route),
                selection,
                description=f"Every stream, from `{extractor.name}` into `{planned.loader.name}`.",
                executor_def=self._executor
                or (dg.in_process_executor if len(parts) == 1 else None),
                **job_owners_and_tags(extractor.annotations, extractor.location),
            )
        )
        if backfill := extractor.annotations.backfill:
            name = reserve(planned.key, f"{route}-backfill")
            self._jobs.append(backfill_job(self._builder, name, planned, backfill))

    def _add_dbt(self) -> None:
        for plugin in dbt_plugins(self._project_assets.project.plugins):
            name = self._names.reserve("models", f"{plugin.name}-models")
            graph = self._builder.graphs.get(plugin.name)
            self._assets += build_dbt_assets(self._project_assets, plugin, graph, name)
            for command in sorted(plugin.commands):
                if ends_by_itself(plugin, command):
                    name = self._names.reserve("command", f"{plugin.name}:{command}")
                    self._jobs.append(self._builder.of_command(name, plugin, command))

    def _unknown_loaders(self) -> Iterator[Problem]:
        project = self._project_assets.project
        known = [plugin.name for plugin in project.plugins_of(PluginType.LOADERS)]
        for extractor in project.plugins_of(PluginType.EXTRACTORS):
            for name in extractor.annotations.loaders or ():
                if name not in known:
                    message = f"The {extractor} is annotated with '{name}', which is no loader."
                    yield Problem(message, suggest(name, known), extractor.location)


def _in_naming_order(names: Iterable[str]) -> list[str]:
    """A name that Dagster accepts keeps it. Nothing depends on the order in the file."""
    return sorted(names, key=lambda name: (sanitized(name) != name, name))
