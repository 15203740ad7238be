"""The jobs that are chains of tasks, such as Meltano's jobs and schedules, and dbt's commands."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt.commands import TransformBlock
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.orchestration.attributes import (
    executor_tags,
    job_owners_and_tags,
    report,
    retry_policy,
    step_options,
    time_partitions,
    with_cause,
)
from meltano_dagster.orchestration.definitions.ordered_job import ordered_job, ordered_step
from meltano_dagster.orchestration.execution.dbt_steps import launch_events
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY
from meltano_dagster.orchestration.execution.launch import Launch
from meltano_dagster.orchestration.execution.overrides import RESOURCE_KEY
from meltano_dagster.orchestration.execution.results import column_check_spec
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.internals import EntityKey, assets_of
from meltano_dagster.orchestration.names import Names
from meltano_dagster.orchestration.project import DbtGraph, PairAsset, ProjectAssets
from meltano_dagster.project.annotations import Annotations, Backfill
from meltano_dagster.project.blocks import Block, CommandBlock, Pair, parse_blocks
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.pairs import PlannedPair, scheduled_pair
from meltano_dagster.project.plugin import Plugin

SCHEDULE_TAG = "meltano/schedule"

Work = Callable[[Launch], Iterator[Any]]


class Task(Struct, frozen=True):
    """One step of a job: what it does, with which plugins, and what it is expected to make."""

    label: str
    work: Work
    plugins: Sequence[Plugin] = ()
    """They give the step its pool and tags, and the first its retries, unless the job has some."""
    makes: Collection[EntityKey] = ()


class JobBuilder(Struct, frozen=True):
    """The maker of one project's ordered jobs."""

    assets: ProjectAssets
    names: Names
    graphs: Mapping[str, DbtGraph]
    executor: dg.ExecutorDefinition | None
    specs: Mapping[dg.AssetKey, dg.AssetSpec]
    plannable: Collection[EntityKey]
    """The assets and checks that these definitions have, less those with partitions."""

    def of_job(self, name: str, job: Job, schedule: Schedule | None = None) -> dg.JobDefinition:
        """The job for a Meltano job. Given a schedule, it always runs with that one's `env`."""
        scheduled = f", as the schedule `{schedule.name}` runs it" if schedule else ""
        return self._chain(
            name,
            f"The Meltano job `{job.name}`{scheduled}",
            lambda: [self._task(block) for block in self._blocks(job)],
            job.annotations,
            job.location,
            schedule=schedule,
            job=job,
            metadata={"meltano/job": job.name},
        )

    def of_schedule(self, name: str, schedule: Schedule) -> dg.JobDefinition:
        if job := self.assets.project.jobs.get(schedule.job or ""):
            return self.of_job(name, job, schedule)
        return self._chain(
            name,
            f"The Meltano schedule `{schedule.name}`",
            lambda: self._schedule_tasks(schedule),
            schedule.annotations,
            schedule.location,
            schedule=schedule,
            metadata={SCHEDULE_TAG: schedule.name},
        )

    def of_command(self, name: str, plugin: Plugin, command: str) -> dg.JobDefinition:
        block = CommandBlock(plugin, command)
        return self._chain(
            name,
            f"The command `{block}`",
            lambda: [self._task(block)],
            plugin.annotations,
            plugin.location,
            metadata={"meltano/command": str(block)},
        )

    def of_backfill(self, name: str, planned: PlannedPair, backfill: Backfill) -> dg.JobDefinition:
        """A partitioned job that loads one window of time, and leaves incremental state alone."""
        timezone = planned.extractor.annotations.timezone
        return self._of_pair(
            name,
            f"One {backfill.cadence} window, which neither reads nor writes state",
            planned,
            lambda launch: launch.load(launch.window_request(planned)),
            partitions_def=time_partitions(backfill.cadence, backfill.start, timezone),
        )

    def of_verification(self, name: str, asset: PairAsset) -> dg.JobDefinition:
        """A job that checks each stream against its source, and fails if any differs."""
        title = "A comparison of the source's rows with the destination's"
        return self._of_pair(name, title, asset.planned, lambda launch: launch.verify(asset))

    def _of_pair(
        self, name: str, title: str, planned: PlannedPair, work: Work, **options: Any
    ) -> dg.JobDefinition:
        extractor, loader = planned.extractor, planned.loader
        return self._chain(
            name,
            title,
            lambda: [Task(f"{extractor.name} {loader.name}", work, [extractor, loader])],
            extractor.annotations,
            extractor.location,
            schedule=planned.schedule,
            job=planned.job,
            **options,
        )

    def _chain(
        self,
        name: str,
        title: str,
        make_tasks: Callable[[], Sequence[Task]],
        annotations: Annotations,
        location: Location | None,
        *,
        schedule: Schedule | None = None,
        job: Job | None = None,
        **options: Any,
    ) -> dg.JobDefinition:
        """A job of tasks. If they cannot be made, it still appears, and fails with the cause."""
        try:
            tasks = make_tasks()
            description = f"{title}: {', then '.join(f'`{task.label}`' for task in tasks)}."
        except ConfigurationError as error:
            report(error.problem)
            tasks = [Task("invalid", _raiser(error))]
            description = f"{title}. {with_cause('It cannot run', error)}"

        labels, steps = Names(None), []
        for number, task in enumerate(tasks, 1):
            own = task.plugins[0].annotations if task.plugins else annotations
            step = ordered_step(
                labels.reserve(str(number), task.label),
                self._in_step(task.work, schedule, job),
                [key for key in task.makes if key in self.plannable],
                {key for later in tasks[number:] for key in later.makes},
                op_name=self.names.reserve("op", f"{name}_step_{number}"),
                description=f"`{task.label}`",
                required_resource_keys={RESOURCE_KEY, STATE_KEY},
                retry_policy=retry_policy(annotations) or retry_policy(own),
                **step_options(*task.plugins),
            )
            steps.append(step)
        # Its steps share the run's process, and a run launcher reads only the run's tags.
        where = executor_tags(*(plugin for task in tasks for plugin in task.plugins))
        annotations = replace(annotations, tags={**where, **annotations.tags})
        return ordered_job(
            name,
            steps,
            description=description,
            executor_def=self.executor or dg.in_process_executor,
            **job_owners_and_tags(annotations, location),
            **options,
        )

    def _in_step(
        self, work: Work, bound: Schedule | None, job: Job | None
    ) -> Callable[[dg.OpExecutionContext], Iterator[Any]]:
        def step(context: dg.OpExecutionContext) -> Iterator[Any]:
            with as_failure():
                # A tag rather than run config, which is stored: `env` may hold secrets.
                tagged = context.run.tags.get(SCHEDULE_TAG)
                schedule = bound or (self.assets.project.schedule(tagged) if tagged else None)
                resource = getattr(context.resources, RESOURCE_KEY)
                launch = resource.launch(context, self.assets, schedule, job=job)
                for event in work(launch):
                    if isinstance(event, dg.AssetMaterialization) and event.asset_key in self.specs:
                        event = launch.history.with_inputs(event, self.specs[event.asset_key])
                    yield event

        return step

    def _blocks(self, job: Job) -> list[Block]:
        if blocks := parse_blocks(self.assets.project, [job.name]):
            return blocks
        raise ConfigurationError(f"The job '{job.name}' has no tasks.", location=job.location)

    def _schedule_tasks(self, schedule: Schedule) -> list[Task]:
        project = self.assets.project
        if schedule.job:
            project.job(schedule.job, schedule.location)
        pair = scheduled_pair(project, schedule)
        tasks = [] if schedule.transform == "only" else [self._load_task(pair, schedule)]
        if schedule.transform != "skip":
            block = TransformBlock.after(project, pair)
            tasks.append(self._command_task(block, block.transformer))
        return tasks

    def _task(self, block: Block) -> Task:
        if isinstance(block, Pair):
            return self._load_task(block, None)
        return self._command_task(block, block.plugin)

    def _load_task(self, pair: Pair, schedule: Schedule | None) -> Task:
        mappings = tuple(mapping.name for mapping in pair.mappings)
        asset = self.assets.pair_asset(PlannedPair(pair.extractor, pair.loader, mappings, schedule))
        keys = [spec.key for spec in asset.specs()]
        ids = dict(zip(keys, (stream.id for stream in asset.streams), strict=False))

        def load(launch: Launch) -> Iterator[Any]:
            context, request = launch.context, launch.request(pair, schedule)
            selected = assets_of(context.job_def) & set(keys)
            if context.has_assets_def and not selected:
                return launch.materialize(asset)  # Only its checks.
            if not selected or all(key in selected for key in keys if key in self.plannable):
                return launch.load(request)
            return launch.load(launch.narrowed(request, asset, [ids[key] for key in selected]))

        checks = [column_check_spec(key).key for key in ids]
        return Task(str(pair), load, [pair.extractor, pair.loader], [*keys, *checks])

    def _command_task(self, block: CommandBlock | TransformBlock, plugin: Plugin) -> Task:
        graph = self.graphs.get(plugin.name)

        def report_nodes(launch: Launch) -> Iterator[Any]:
            for node in launch.dbt_nodes(block):
                if graph:
                    yield from launch_events(graph, launch, node)

        models, tests = graph.planned(block.command) if graph else ((), ())
        return Task(str(block), report_nodes, [plugin], [*models, *tests])


def _raiser(error: ConfigurationError) -> Work:
    def fail(_: Launch) -> Iterator[Any]:
        raise error

    return fail
