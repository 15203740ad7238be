"""A whole Meltano project as Dagster definitions."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator
from msgspec import Struct

from meltano_dagster.dbt.commands import dbt_plugins, ends_by_itself
from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.load.request import route_of
from meltano_dagster.orchestration.attributes import (
    job_owners_and_tags,
    report,
    report_fault,
    without_beta_warnings,
)
from meltano_dagster.orchestration.definitions.assets import (
    in_shards,
    pair_decorator,
    partitions_of,
    report_unmatched_globs,
    unpaired_specs,
)
from meltano_dagster.orchestration.definitions.automation import (
    after_sensor,
    build_schedule,
    files_sensor,
    usable_cron,
    verify_schedule,
)
from meltano_dagster.orchestration.definitions.dbt_assets import build_dbt_assets
from meltano_dagster.orchestration.definitions.dbt_graph import dbt_graphs
from meltano_dagster.orchestration.definitions.jobs import JobBuilder
from meltano_dagster.orchestration.definitions.lineage import Lineage
from meltano_dagster.orchestration.definitions.ordered_job import first_choice_job
from meltano_dagster.orchestration.definitions.outside_loads import (
    outside_loads_name,
    outside_loads_sensor,
)
from meltano_dagster.orchestration.execution.celery_workers import watching_workers
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY, MeltanoStateIOManager
from meltano_dagster.orchestration.execution.overrides import RESOURCE_KEY
from meltano_dagster.orchestration.execution.resource import MeltanoResource
from meltano_dagster.orchestration.execution.results import VERIFY_CHECK
from meltano_dagster.orchestration.internals import EntityKey
from meltano_dagster.orchestration.names import Names, sanitized
from meltano_dagster.orchestration.project import PairAsset, ProjectAssets, ProjectLike
from meltano_dagster.orchestration.translator import DagsterMeltanoTranslator
from meltano_dagster.project.blocks import CommandBlock
from meltano_dagster.project.pairs import PlannedPair, unpaired_extractors
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.project import MeltanoProject

# Dagster merges two projects' definitions only if they hold the very same resources.
_RESOURCES = {RESOURCE_KEY: MeltanoResource(), STATE_KEY: MeltanoStateIOManager()}


def build_meltano_definitions(
    project: ProjectLike,
    *,
    environment: str | None = None,
    translator: DagsterMeltanoTranslator | None = None,
    dbt_translator: DagsterDbtTranslator | None = None,
    exclude: Iterable[str] = (),
    resources: Mapping[str, Any] | None = None,
    prefix: str | None = None,
    executor: dg.ExecutorDefinition | None = None,
) -> dg.Definitions:
    """Return the assets, jobs, schedules and sensors of a Meltano project.

    This reads files only. Streams and dbt models are known once `meltano-dagster prepare` has run.

    Args:
        project: A Meltano project, or its folder.
        environment: The Meltano environment. By default, the one that Meltano would choose.
        translator: Changes the keys, groups and other attributes of the streams' assets.
        dbt_translator: The same for dbt's models, as in dagster-dbt.
        exclude: Plugins, or pairs such as `"tap-a target-b"`, whose assets you define yourself.
            The project's jobs still run them.
        resources: Further resources, or your own `meltano` in place of the default one.
        prefix: Goes before every name and asset key, to keep two projects' definitions apart.
        executor: Runs every job, such as `celery_executor`. By default a job's steps share one
            process, unless they are shards.

    Example:
        >>> defs = dg.Definitions.merge(
        ...     build_meltano_definitions("example"),
        ...     build_meltano_definitions("example/postgres", prefix="postgres"),
        ... )
    """
    assets = ProjectAssets.of(project, environment, translator, prefix, dbt_translator)
    return definitions_of(assets, executor, exclude=exclude, resources=resources)


def definitions_of(
    assets: ProjectAssets,
    executor: dg.ExecutorDefinition | None = None,
    *,
    exclude: Iterable[str] = (),
    resources: Mapping[str, Any] | None = None,
) -> dg.Definitions:
    executor = executor and watching_workers(executor, RESOURCE_KEY)
    with without_beta_warnings():
        builder = _DefinitionsBuilder(assets, executor, _Excluded.of(assets.project, exclude))
        return builder.definitions({**_RESOURCES, **(resources or {})})


def _load_streams(context: dg.AssetExecutionContext, meltano: MeltanoResource) -> Iterator[Any]:
    yield from meltano.run(context=context)


class _Excluded(Struct, frozen=True):
    """The plugins and pairs that are to have no assets here."""

    plugins: Collection[Plugin]
    pairs: Collection[tuple[Plugin, Plugin]]

    @classmethod
    def of(cls, project: MeltanoProject, exclude: Iterable[str]) -> "_Excluded":
        plugins, pairs = [], []
        for text in [exclude] if isinstance(exclude, str) else exclude:
            match text.split():
                case [name]:
                    plugins.append(project.plugin(name))
                case [extractor, loader]:
                    source = project.plugin(extractor, PluginType.EXTRACTORS)
                    pairs.append((source, project.plugin(loader, PluginType.LOADERS)))
                case _:
                    raise ConfigurationError(
                        f"'{text}', in `exclude`, is neither a plugin nor a pair.",
                        "Write a plugin's name, or a pair as 'extractor loader', with no mappings.",
                    )
        return cls(plugins, pairs)

    def has_pair(self, planned: PlannedPair) -> bool:
        plugins = (planned.extractor, planned.loader)
        return plugins in self.pairs or any(plugin in self.plugins for plugin in plugins)

    def has_extractor(self, extractor: Plugin) -> bool:
        return extractor in self.plugins or any(extractor is each for each, _ in self.pairs)


class _DefinitionsBuilder:
    """The maker of one project's definitions. Assets come first, for the jobs to plan."""

    def __init__(
        self, assets: ProjectAssets, executor: dg.ExecutorDefinition | None, excluded: _Excluded
    ) -> None:
        self._assets, self._project = assets, assets.project
        self._executor, self._excluded = executor, excluded
        self._names = Names(assets.prefix)
        # What the user named asks for its name first, so that nothing of ours ever takes it.
        self._job_names = self._reserve("job", self._project.jobs)
        self._schedule_names = self._reserve("schedule", self._project.schedules)
        self._graphs = dbt_graphs(assets)
        self._dbt = [p for p in dbt_plugins(self._project.plugins) if p not in excluded.plugins]
        self._pairs = [
            assets.pair_asset(planned)
            for planned in assets.pairs.values()
            if not excluded.has_pair(planned)
        ]
        self._jobs: list[Any] = []
        self._schedules: list[dg.ScheduleDefinition] = []
        self._sensors: list[dg.SensorDefinition] = []

    def definitions(self, resources: Mapping[str, Any]) -> dg.Definitions:
        for problem in self._project.warnings:
            report(problem)
        _report_unknown_loaders(self._project)
        models = [each for plugin in self._dbt for each in self._dbt_assets(plugin)]
        lineage = self._lineage(models)
        streams = {pair: self._stream_assets(pair, lineage) for pair in self._pairs}
        defined = [*models, *(part for parts in streams.values() for part in parts)]
        specs = {spec.key: spec for each in defined for spec in each.specs}

        builder = JobBuilder(
            self._assets, self._names, self._graphs, self._executor, specs, _unpartitioned(defined)
        )
        self._add_jobs_and_schedules(builder)
        for plugin in self._dbt:
            self._add_commands(builder, plugin)
        for pair, parts in streams.items():
            self._add_pair_jobs(builder, pair, parts)
        self._jobs += filter(None, [first_choice_job(self._jobs)])
        if self._assets.pairs or self._graphs:
            name = self._names.reserve("sensor", outside_loads_name(self._assets))
            self._sensors.append(outside_loads_sensor(name, self._assets, self._graphs, specs))
        return dg.Definitions(
            assets=[*defined, *self._unpaired(specs)],
            jobs=self._jobs,
            schedules=self._schedules,
            sensors=self._sensors,
            resources=resources,
            executor=self._executor,
        )

    def _reserve(self, kind: str, names: Iterable[str]) -> dict[str, str]:
        """Dagster's name for each of these. One that is valid stays, whatever their order."""
        in_order = sorted(names, key=lambda name: (sanitized(name) != name, name))
        return {name: self._names.reserve(kind, name) for name in in_order}

    def _dbt_assets(self, plugin: Plugin) -> Sequence[dg.AssetsDefinition]:
        name = self._names.reserve("models", f"{plugin.name}-models")
        return build_dbt_assets(self._assets, plugin, self._graphs.get(plugin.name), name)

    def _lineage(self, models: Sequence[dg.AssetsDefinition]) -> Lineage:
        specs = {spec.key: spec for each in models for spec in each.specs}

        def built_by(block: CommandBlock) -> set[dg.AssetKey]:
            graph = self._graphs.get(block.plugin.name)
            if graph and not graph.error:
                return specs.keys() & graph.planned(block.command)[0]
            # With no graph, a dbt project is one asset.
            whole = self._assets.prefixed(dg.AssetKey(block.plugin.name))
            return {whole} if block.plugin in self._dbt and whole in specs else set()

        lineage = Lineage(self._pairs, specs.values())
        lineage.follow_jobs(self._project, built_by)
        return lineage

    def _stream_assets(self, pair: PairAsset, lineage: Lineage) -> list[dg.AssetsDefinition]:
        planned, definitions = pair.planned, []
        report_unmatched_globs(pair)
        if partitions := partitions_of(pair):
            is_timed = isinstance(partitions, dg.TimeWindowPartitionsDefinition)
            if not (is_timed and planned.extractor.annotations.backfill):
                _report_no_window(planned.extractor)
        for part in in_shards(pair):
            shard = f"-shard-{part.shard.index + 1}" if part.shard else ""
            route = route_of(planned.extractor, planned.loader)
            name = self._names.reserve(planned.key, f"load-{route}{shard}")
            definitions.append(pair_decorator(part, lineage, name)(_load_streams))
        return definitions

    def _unpaired(self, taken: Collection[dg.AssetKey]) -> Iterator[dg.AssetSpec]:
        for extractor in unpaired_extractors(self._project, self._assets.pairs.values()):
            if not self._excluded.has_extractor(extractor):
                specs = unpaired_specs(self._assets, extractor)
                yield from (spec for spec in specs if spec.key not in taken)

    def _add_jobs_and_schedules(self, builder: JobBuilder) -> None:
        project, reserve = self._project, self._names.reserve
        built = {
            name: [builder.of_job(self._job_names[name], job)] for name, job in project.jobs.items()
        }
        self._jobs += [own for own, *_ in built.values()]
        for schedule in project.schedules.values():
            name, cron = self._schedule_names[schedule.name], usable_cron(schedule)
            if cron and schedule.job in built:
                job = built[schedule.job][0]
            else:
                job_name = reserve("job", f"{schedule.name}_job") if cron else name
                self._jobs.append(job := builder.of_schedule(job_name, schedule))
                built.get(schedule.job or "", []).append(job)
            if cron:
                self._schedules.append(build_schedule(name, schedule, cron, job))
        for name, entry in project.jobs.items():
            if entry.annotations.after:
                sensor_name = reserve("sensor", f"{name}_after")
                if sensor := after_sensor(sensor_name, entry, project.jobs, built):
                    self._sensors.append(sensor)
            if entry.annotations.on_files:
                sensor_name = reserve("sensor", f"{name}_on_files")
                self._sensors.append(files_sensor(sensor_name, entry, built[name][0], project.root))

    def _add_commands(self, builder: JobBuilder, plugin: Plugin) -> None:
        for command in sorted(plugin.commands):
            if ends_by_itself(plugin, command):
                name = self._names.reserve("command", f"{plugin.name}:{command}")
                self._jobs.append(builder.of_command(name, plugin, command))

    def _add_pair_jobs(
        self, builder: JobBuilder, pair: PairAsset, parts: Sequence[dg.AssetsDefinition]
    ) -> None:
        planned = pair.planned
        extractor, loader = planned.extractor, planned.loader
        # dbt's tests of a source are checks on its stream too, but these jobs only load.
        selection = dg.AssetSelection.assets(*parts).without_checks()
        checks = [key for part in parts for key in part.check_keys]
        if pair.can_subset:
            checks = [key for key in checks if key.name != VERIFY_CHECK]
        if checks:
            selection |= dg.AssetSelection.checks(*checks)

        def name_of(ending: str) -> str:
            return self._names.reserve(planned.key, route_of(extractor, loader) + ending)

        def materializing(name: str) -> Any:
            return dg.define_asset_job(
                name,
                selection,
                description=f"Every stream, from `{extractor.name}` into `{loader.name}`.",
                executor_def=self._executor
                or (dg.in_process_executor if len(parts) == 1 else None),
                **job_owners_and_tags(extractor.annotations, extractor.location),
            )

        self._jobs.append(materializing(name_of("")))
        # An annotation that cannot be kept should fail in sight, and not be passed over.
        if (pair.prepared and pair.prepared.can_verify) or extractor.annotations.verify:
            self._jobs.append(verifying := builder.of_verification(name_of("-verify"), pair))
            schedule = verify_schedule(name_of("-verify-schedule"), extractor, verifying)
            self._schedules += filter(None, [schedule])
        if backfill := extractor.annotations.backfill:
            name = name_of("-backfill")
            is_partitioned = parts[0].partitions_def is not None
            job = (
                materializing(name)
                if is_partitioned
                else builder.of_backfill(name, planned, backfill)
            )
            self._jobs.append(job)


def _report_unknown_loaders(project: MeltanoProject) -> None:
    known = [plugin.name for plugin in project.plugins_of(PluginType.LOADERS)]
    for extractor in project.plugins_of(PluginType.EXTRACTORS):
        for name in extractor.annotations.loaders or ():
            if name not in known:
                message = f"The {extractor} is annotated with '{name}', which is no loader."
                report_fault(message, extractor.location, suggest(name, known))


def _unpartitioned(definitions: Sequence[dg.AssetsDefinition]) -> set[EntityKey]:
    """The assets and checks that a job may plan. Its tasks have no window, and mark none."""
    specs = [spec for each in definitions for spec in each.specs]
    partitioned = {spec.key for spec in specs if spec.partitions_def}
    checks = (key for each in definitions for key in each.check_keys)
    return {
        *(spec.key for spec in specs if spec.key not in partitioned),
        *(key for key in checks if key.asset_key not in partitioned),
    }


def _report_no_window(extractor: Plugin) -> None:
    report_fault(
        f"The translator partitions the streams of the {extractor}, but nothing would tell it "
        "which partition to load, so Dagster will refuse to run them.",
        extractor.location,
        "For windows of time, name its two settings in a `backfill` annotation. Otherwise, "
        "`exclude` the pair, and pass `settings` to `MeltanoResource.run` in a `@meltano_assets`.",
    )
