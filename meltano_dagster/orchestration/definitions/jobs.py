"""Jobs whose steps run in a fixed order: Meltano's jobs, its schedules, and dbt's commands.

They are chains of ops, since a job of assets neither keeps an order nor stops at a failure. The
ops report to the same asset keys as the assets' own steps do.
"""

import datetime as dt
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from meltano_dagster.dbt.commands import TransformBlock
from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.orchestration.attributes import (
    job_owners_and_tags,
    report,
    retry_policy,
    time_partitions,
    with_cause,
)
from meltano_dagster.orchestration.definitions.dbt_graph import DbtGraph
from meltano_dagster.orchestration.execution.io_manager import STATE_KEY
from meltano_dagster.orchestration.execution.resource import RESOURCE_KEY, Launch
from meltano_dagster.orchestration.execution.results import AssetEvent
from meltano_dagster.orchestration.execution.step import as_failure, op_context
from meltano_dagster.orchestration.names import Names
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.project.annotations import Annotations, Backfill
from meltano_dagster.project.blocks import Block, CommandBlock, Pair, parse_blocks
from meltano_dagster.project.entries import Job, Schedule
from meltano_dagster.project.pairs import PlannedPair, scheduled_pair
from meltano_dagster.project.plugin import Plugin

SCHEDULE_TAG = "meltano/schedule"


@dataclass(frozen=True)
class Task:
    """One step of a job. `annotations` are its plugin's, for retries that the job does not set."""

    label: str
    work: Callable[[Launch], Iterator[AssetEvent]]
    annotations: Annotations


@dataclass(frozen=True)
class JobBuilder:
    """The maker of one project's ordered jobs."""

    project_assets: ProjectAssets
    names: Names
    graphs: Mapping[str, DbtGraph]
    executor: dg.ExecutorDefinition | None

    def of_job(self, name: str, job: Job, schedule: Schedule | None = None) -> dg.JobDefinition:
        """With a schedule, a job that always has that schedule's `env`."""
        scheduled = f", as the schedule `{schedule.name}` runs it" if schedule else ""
        return self.chain(
            name,
            f"The Meltano job `{job.name}`{scheduled}",
            lambda: [self._task(block) for block in self._blocks(job)],
            job.annotations,
            job.location,
            schedule=schedule,
            metadata={"meltano/job": job.name},
        )

    def of_schedule(self, name: str, schedule: Schedule) -> dg.JobDefinition:
        if job := self.project_assets.project.jobs.get(schedule.job or ""):
            return self.of_job(name, job, schedule)
        return self.chain(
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
        return self.chain(
            name,
            f"The command `{block}`",
            lambda: [self._task(block)],
            plugin.annotations,
            plugin.location,
            metadata={"meltano/command": str(block)},
        )

    def chain(
        self,
        name: str,
        title: str,
        make_tasks: Callable[[], Sequence[Task]],
        annotations: Annotations,
        location: Location | None,
        *,
        schedule: Schedule | None = None,
        **options: Any,
    ) -> dg.JobDefinition:
        """A job whose tasks cannot be made still appears, and fails with the cause."""
        try:
            tasks = make_tasks()
            description = f"{title}: {', then '.join(f'`{task.label}`' for task in tasks)}."
        except ConfigurationError as error:
            report(error.problem)
            tasks = [Task("invalid", _raiser(error), Annotations())]
            description = f"{title}. {with_cause('It cannot run', error)}"

        # Each step is shown by its task's words. The op behind it needs a name of its own.
        steps = Names(None)
        ops = [
            self._op(
                self.names.reserve("op", f"{name}_step_{number}"), task, annotations, schedule
            ).alias(steps.reserve(str(number), task.label))
            for number, task in enumerate(tasks, 1)
        ]

        @dg.job(
            name=name,
            description=description,
            executor_def=self.executor or dg.in_process_executor,
            **job_owners_and_tags(annotations, location),
            **options,
        )
        def job() -> None:
            previous = None
            for step in ops:
                previous = step() if previous is None else step(after=previous)

        return job

    def _op(
        self, name: str, task: Task, of_job: Annotations, bound: Schedule | None
    ) -> dg.OpDefinition:
        @dg.op(
            name=name,
            description=f"`{task.label}`",
            ins={"after": dg.In(dg.Nothing)},
            out=dg.Out(dg.Nothing),
            required_resource_keys={RESOURCE_KEY, STATE_KEY},
            retry_policy=retry_policy(of_job) or retry_policy(task.annotations),
        )
        def step(context: dg.OpExecutionContext) -> Iterator[Any]:
            with as_failure():
                # A tag rather than run config, which is stored: `env` may hold secrets.
                tagged = context.run.tags.get(SCHEDULE_TAG)
                schedule = bound or (
                    self.project_assets.project.schedule(tagged) if tagged else None
                )
                resource = getattr(context.resources, RESOURCE_KEY)
                yield from task.work(resource.launch(context, self.project_assets, schedule))
            yield dg.Output(None)

        return step

    def _blocks(self, job: Job) -> list[Block]:
        if blocks := parse_blocks(self.project_assets.project, [job.name]):
            return blocks
        raise ConfigurationError(f"The job '{job.name}' has no tasks.", location=job.location)

    def _task(self, block: Block) -> Task:
        if isinstance(block, Pair):
            return _load_task(block, None)
        return self._command_task(block, block.plugin)

    def _schedule_tasks(self, schedule: Schedule) -> list[Task]:
        project = self.project_assets.project
        if schedule.job:
            project.job(schedule.job, schedule.location)
        pair = scheduled_pair(project, schedule)

        tasks = [] if schedule.transform == "only" else [_load_task(pair, schedule)]
        if schedule.transform != "skip":
            block = TransformBlock.after(project, pair)
            tasks.append(self._command_task(block, block.transformer))
        return tasks

    def _command_task(self, block: CommandBlock | TransformBlock, plugin: Plugin) -> Task:
        def report_nodes(launch: Launch) -> Iterator[AssetEvent]:
            graph = self.graphs.get(plugin.name)
            for node in launch.dbt_nodes(block):
                yield from graph.events(node) if graph else ()

        return Task(str(block), report_nodes, plugin.annotations)


def _load_task(pair: Pair, schedule: Schedule | None) -> Task:
    return Task(
        str(pair),
        lambda launch: launch.load(launch.request(pair, schedule)),
        pair.extractor.annotations,
    )


def _raiser(error: ConfigurationError) -> Callable[[Launch], Iterator[AssetEvent]]:
    def fail(_: Launch) -> Iterator[AssetEvent]:
        raise error

    return fail


def backfill_job(
    builder: JobBuilder, name: str, planned: PlannedPair, backfill: Backfill
) -> dg.JobDefinition:
    """A partitioned job that loads one window of time, and leaves incremental state alone."""
    extractor = planned.extractor

    def load_window(launch: Launch) -> Iterator[AssetEvent]:
        window = op_context(launch.context).partition_time_window
        bounds = {
            backfill.start_setting: _as_setting(window.start),
            backfill.end_setting: _as_setting(window.end),
        }
        return launch.load(LoadRequest(launch.pair(planned), None, launch.options, window=bounds))

    label = f"{extractor.name} {planned.loader.name}"
    return builder.chain(
        name,
        f"One {backfill.cadence} window, which neither reads nor writes state",
        lambda: [Task(label, load_window, extractor.annotations)],
        extractor.annotations,
        extractor.location,
        schedule=planned.schedule,
        partitions_def=time_partitions(
            backfill.cadence, backfill.start, extractor.annotations.timezone
        ),
    )


def _as_setting(moment: dt.datetime) -> str:
    return moment.astimezone(dt.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
