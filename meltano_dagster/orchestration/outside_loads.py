"""The sensor that reports loads made by Meltano, or by our command line, as materializations."""

from collections.abc import Iterator

import dagster as dg

from meltano_dagster.orchestration.load_events import PairEvents
from meltano_dagster.orchestration.scope import Scope
from meltano_dagster.orchestration.step import TRIGGER
from meltano_dagster.processes.masking import Masker
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.pairs import PlannedPair, pair_key
from meltano_dagster.singer.state import bookmark_of
from meltano_dagster.storage.runs import Run, Runs, RunState

_FIRST_RUNS = 20


def outside_loads_sensor(name: str, scope: Scope) -> dg.SensorDefinition:
    @dg.sensor(
        name=name,
        default_status=dg.DefaultSensorStatus.RUNNING,  # It launches nothing.
        description="Reports each load that was made outside Dagster, such as by Meltano.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        with scope.workspace() as workspace:
            stored = workspace.storage.runs
            runs, cursor = (
                stored.successes_since(context.cursor) if context.cursor else _first(stored)
            )
            environment = workspace.environment_name
            outside = [run for run in runs if run.trigger != TRIGGER]
            masker = Masker(workspace.resolver.secrets() if outside else ())
        events = [event for run in outside for event in _events(scope, run, environment, masker)]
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


def _events(
    scope: Scope, run: Run, environment: str | None, masker: Masker
) -> Iterator[dg.AssetMaterialization | dg.AssetObservation]:
    if not (planned := _pair_of(scope, run, environment)):
        return
    events = PairEvents(scope, planned.extractor, planned.loader)
    # Meltano counts no rows, and does not say which streams it ran.
    rows = run.details.get("rows") if run.details else dict.fromkeys(events.known)
    streams = {
        name: StreamResult(name, count, bookmark_of(run.singer_state or {}, name))
        for name, count in (rows or {}).items()
    }
    seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
    names = (planned.extractor.name, planned.loader.name)
    load = LoadEnded(" ".join(names), *names, run.state_id, True, seconds, streams)
    description = (
        f"Loaded outside Dagster, by the run {run.run_id} at {run.ended_at:%Y-%m-%d %H:%M:%S} UTC."
    )
    yield from events.of_load(load, environment, masker.mask_values, description)


def _pair_of(scope: Scope, run: Run, environment: str | None) -> PlannedPair | None:
    """Our own runs say which pair they were. Meltano's are told by their state ID."""
    if details := run.details:
        is_here = details.get("environment") == environment
        return (
            scope.pairs.get(pair_key(details["extractor"], details["loader"])) if is_here else None
        )
    schedule = scope.project.schedules.get(run.state_id)
    if schedule and schedule.extractor and schedule.loader and schedule.transform != "only":
        return scope.pairs.get(pair_key(schedule.extractor, schedule.loader))
    parts = run.state_id.split(":")
    for planned in scope.pairs.values():
        extractor, loader = planned.extractor.name, planned.loader.name
        if parts[:2] == [environment, f"{extractor}-to-{loader}"] or run.state_id.endswith(
            f"--{extractor}--{loader}"
        ):
            return planned
    return None
