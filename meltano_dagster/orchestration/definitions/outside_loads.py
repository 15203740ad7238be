"""The sensor that reports loads made by Meltano, or by our command line, as materializations."""

from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.request import StateKey
from meltano_dagster.masking.masker import Masker
from meltano_dagster.orchestration.execution.results import ENVIRONMENT, PairEvents
from meltano_dagster.orchestration.execution.step import TRIGGER, as_failure
from meltano_dagster.orchestration.names import digest
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.project.pairs import PlannedPair, pair_key
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.storage.runs import Run, Runs, RunState

_FIRST_RUNS = 20


def outside_loads_name(project_assets: ProjectAssets) -> str:
    """After the pair that is declared first, which no other project in a code location can have.

    A folder's name would not do: two projects may share one, and each release may have another.
    """
    position = {plugin: number for number, plugin in enumerate(project_assets.project.plugins)}
    first = min(
        project_assets.pairs.values(), key=lambda p: (position[p.extractor], position[p.loader])
    )
    return f"outside_loads_{digest(first.key)}"


def outside_loads_sensor(name: str, project_assets: ProjectAssets) -> dg.SensorDefinition:
    @dg.sensor(
        name=name,
        default_status=dg.DefaultSensorStatus.RUNNING,  # It launches nothing.
        description=(
            f"Reports each load of `{project_assets.project.root.name}` that was made outside "
            "Dagster, such as by Meltano."
        ),
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        with as_failure(), project_assets.workspace() as workspace:
            stored = workspace.storage.runs
            runs, cursor = (
                stored.successes_since(context.cursor) if context.cursor else _first(stored)
            )
            # Meltano takes any trigger from MELTANO_JOB_TRIGGER, but writes no notes.
            outside = [run for run in runs if not (run.trigger == TRIGGER and run.notes)]
            masker = Masker(_secrets(workspace) if outside else ())
        events = [
            event
            for run in outside
            for event in _events(project_assets, run, masker)
            if context.cursor or _is_news(context.instance, event.asset_key, run)
        ]
        if not events:
            return dg.SensorResult(skip_reason="Nothing was loaded outside Dagster.", cursor=cursor)
        return dg.SensorResult(asset_events=[*events], cursor=cursor)

    return sensor


def _first(stored: Runs) -> tuple[list[Run], str]:
    """Of a history that may be years long, only the latest runs are news."""
    cursor = stored.cursor_at_end()
    latest = stored.latest(limit=_FIRST_RUNS)
    # One that has ended meanwhile is in both, and is still reported once.
    later, cursor = stored.successes_since(cursor)
    runs = {run.id: run for run in [*latest, *later] if run.state is RunState.SUCCESS}
    return [runs[number] for number in sorted(runs)], cursor


def _is_news(instance: dg.DagsterInstance, key: dg.AssetKey, run: Run) -> bool:
    """With no cursor, a load may have been reported before, or overtaken by one of Dagster's."""
    latest = instance.get_latest_materialization_event(key)
    return latest is None or latest.timestamp < (run.ended_at or run.started_at).timestamp()


def _secrets(workspace: Workspace) -> Iterator[str]:
    yield from workspace.resolver.secrets()
    for schedule in workspace.project.schedules.values():
        with suppress(ConfigurationError):  # Such a schedule has not run.
            yield from workspace.for_schedule(schedule).resolver.secrets() if schedule.env else ()


def _events(
    project_assets: ProjectAssets, run: Run, masker: Masker
) -> Iterator[dg.AssetMaterialization | dg.AssetObservation]:
    if not (planned := _pair_of(project_assets, run)):
        return
    events = PairEvents(project_assets, planned.extractor, planned.loader)
    if not _ran_in(events.environment, run, project_assets):
        return
    # Meltano counts no rows, and does not say which streams it ran.
    rows = run.details.get("rows") if run.details else dict.fromkeys(events.known)
    streams = {
        name: StreamResult(
            name, count, masker.mask_values(bookmark_of(run.singer_state or {}, name))
        )
        for name, count in (rows or {}).items()
    }
    ended = run.ended_at or run.started_at
    seconds = (ended - run.started_at).total_seconds()
    names = (planned.extractor.name, planned.loader.name)
    load = LoadEnded(" ".join(names), *names, run.state_id, True, seconds, streams)
    description = f"Loaded outside Dagster, by the run {run.run_id} at {ended:%F %T} UTC."
    yield from events.of_load(load, {ENVIRONMENT: events.environment}, description)


def _pair_of(project_assets: ProjectAssets, run: Run) -> PlannedPair | None:
    """Our own runs say which pair they were. Meltano's are told by their state ID."""
    if details := run.details:
        return project_assets.pairs.get(pair_key(details["extractor"], details["loader"]))
    schedule = project_assets.project.schedules.get(run.state_id)
    if schedule and schedule.extractor and schedule.loader and schedule.transform != "only":
        return project_assets.pairs.get(pair_key(schedule.extractor, schedule.loader))
    for planned in project_assets.pairs.values():
        if StateKey(run.state_id).names(planned.extractor, planned.loader):
            return planned
    return None


def _ran_in(environment: str | None, run: Run, project_assets: ProjectAssets) -> bool:
    """Meltano records the environment only in the state ID of its `run`."""
    if run.details:
        return bool(run.details.get("environment") == environment)
    if schedule := project_assets.project.schedules.get(run.state_id):
        return schedule.env.get("MELTANO_ENVIRONMENT", environment) == environment
    return StateKey(run.state_id).environment in (None, environment)
