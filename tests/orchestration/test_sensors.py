import json
import os
import sqlite3
import subprocess
from contextlib import closing

import dagster as dg
import pytest

from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from meltano_dagster.storage.connection import now, to_column
from tests.support.dagster import ROWS, Ticks, materializations, materialize, run_job
from tests.support.environment import meltano

USERS = dg.AssetKey(["target-files", "tap-shop", "users"])
VERSION = "dagster/data_version"
OUTSIDE_LOADS = "outside_loads_c7e1674c"


def reported(tick):
    return [
        (event.asset_key.path[-1], getattr(event.metadata.get(ROWS), "value", None))
        for event in materializations(tick.asset_events)
    ]


def test_loads_by_the_command_line_are_reported_once_each(project, define, instance):
    project.document["environments"].append({"name": "prod"})
    project.tap["settings"] = [{"name": "fail_in"}]
    defs = define()
    tick = Ticks(defs, OUTSIDE_LOADS, instance)
    assert reported(tick()) == []

    project.cli("run", "tap-shop", "target-files")
    project.source(users=4, orders=5)
    project.cli("el", "tap-shop", "target-files", "--select", "users")
    project.cli("--environment=prod", "run", "tap-shop", "target-files")
    project.cli("run", "tap-shop", "target-files", env={"TAP_SHOP_FAIL_IN": "users"}, ok=False)
    materialize(defs)

    events = tick()
    assert reported(events) == [("users", 3), ("orders", 5), ("users", 4)]
    failed = [each for each in events.asset_events if isinstance(each, dg.AssetObservation)]
    assert [each.asset_key.path[-1] for each in failed] == ["users", "orders"]
    assert tick().asset_events == []


@pytest.mark.slow
def test_a_load_by_meltano_is_reported_with_its_bookmark(project, define, instance, monkeypatch):
    tick = Ticks(define(), OUTSIDE_LOADS, instance)
    monkeypatch.setenv("MELTANO_JOB_TRIGGER", "dagster")  # As when a Dagster op calls Meltano.
    subprocess.run([meltano(), "run", "tap-shop", "target-files"], cwd=project.root, check=True)

    first = tick()

    assert reported(first) == [("users", None), ("orders", None)]
    assert first.asset_events[0].metadata["meltano/bookmark"].value == '{"offset": 3}'
    assert reported(tick()) == []


def test_a_first_tick_reports_no_load_that_a_later_one_has_overtaken(project, define, instance):
    defs = define()
    project.cli("run", "tap-shop", "target-files")
    materialize(defs, [USERS], instance)

    assert reported(Ticks(defs, OUTSIDE_LOADS, instance)()) == [("orders", 5)]


def test_a_load_that_dagster_has_overtaken_makes_nothing_out_of_date(project, define, instance):
    defs = define()
    tick = Ticks(defs, OUTSIDE_LOADS, instance)
    tick()
    project.cli("run", "tap-shop", "target-files")
    materialize(defs, instance=instance)
    own = instance.get_latest_materialization_event(USERS)

    users, _ = tick.stored()

    assert "It has been made again since" in users.description
    assert instance.get_latest_materialization_event(USERS) == own


def test_an_outside_load_with_no_rows_keeps_the_data_version(project, define, instance):
    tick, versions = Ticks(define(), OUTSIDE_LOADS, instance), []
    for users in (3, 3, 4):
        project.source(users=users)
        project.cli("run", "tap-shop", "target-files")
        [event] = materializations(tick.stored())
        versions.append(event.tags[VERSION])

    assert versions[0] == versions[1] != versions[2]


def as_an_earlier_release_stored_them(project, copies=0):
    """Leave the runs so far with their notes alone, and repeat the last."""
    with closing(sqlite3.connect(project.root / ".meltano/meltano.db")) as database, database:
        database.execute("DELETE FROM plugin_settings WHERE namespace LIKE '%.results'")
        database.execute("""UPDATE runs SET payload = replace(payload, 'mat": 2', 'mat": 1')""")
        columns = 'job_name, run_id, state, started_at, payload, payload_flags, "trigger"'
        for _ in range(copies):
            database.execute(
                f"INSERT INTO runs ({columns}, ended_at) "
                f"SELECT {columns}, ? FROM runs ORDER BY id DESC LIMIT 1",
                [to_column(now())],
            )


@pytest.mark.parametrize("stored_by", ["this release", "an earlier release"])
def test_a_tick_does_bounded_work_and_the_next_goes_on(project, define, instance, stored_by):
    project.source({f"s{number}": 1 for number in range(300)})
    tick = Ticks(define(), OUTSIDE_LOADS, instance)

    def load(times):
        for _ in range(times if stored_by == "this release" else 0):
            project.inline("run", "tap-shop", "target-files")
        if stored_by == "an earlier release":
            as_an_earlier_release_stored_them(project, times)

    project.cli("run", "tap-shop", "target-files")
    load(2)
    assert len(reported(tick())) == 300
    load(7)
    counts = [len(reported(tick())) for _ in range(3)]

    assert max(counts) < 7 * 300
    assert (sum(counts), counts[-1]) == (7 * 300, 0)


@pytest.mark.parametrize("cursor_format", [1, 2])
def test_the_sensor_keeps_the_name_and_the_cursor_that_it_had(
    project, define, instance, cursor_format
):
    project.document["plugins"]["loaders"].append(project.loader("target-other"))
    project.save().cli("run", "tap-shop", "target-other")
    project.cli("run", "tap-shop", "target-other")
    as_an_earlier_release_stored_them(project)
    with closing(sqlite3.connect(project.root / ".meltano/meltano.db")) as database:
        [(started,)] = database.execute("SELECT started_at FROM runs WHERE id = 1")
    tick = Ticks(define(), OUTSIDE_LOADS, instance)
    tick.cursor = json.dumps([1, 1, started, []])
    if cursor_format == 2:
        tick.cursor = json.dumps({"format": 2, "loads": tick.cursor, "builds": "17"})

    assert reported(tick()) == [("users", 0), ("orders", 0)]


def test_a_schedules_load_is_reported_with_its_environment_and_no_secret(project, define, instance):
    env = {"MELTANO_ENVIRONMENT": "prod", "API_TOKEN": "s3cr3t-Value"}
    pair = {"extractor": "tap-shop", "loader": "target-files"}
    project.document["environments"].append({"name": "prod"})
    project.document["schedules"] = [{"name": "sync", "interval": "@daily", "env": env, **pair}]
    defs = define()
    state = '{"singer_state": {"bookmarks": {"users": {"offset": 3, "by": "s3cr3t-Value"}}}}'
    project.cli("state", "set", "--force", "sync", state)
    project.cli("schedule", "run", "sync")

    users, _ = materializations(Ticks(defs, OUTSIDE_LOADS, instance)().asset_events)

    assert users.metadata["meltano/environment"].value == "prod"
    assert users.metadata["meltano/bookmark"].value == '{"offset": 3, "by": "*****"}'


def test_a_job_starts_when_files_arrive(project, define, instance):
    annotations = {"dagster": {"on_files": "inbox/**/*.csv"}}
    project.document["jobs"] = [{"name": "load", "tasks": ["tool:one"], "annotations": annotations}]
    tick = Ticks(define(prepare=False), "load_on_files", instance)

    assert not tick().run_requests
    project.write("inbox/2024/a.csv", "1")
    assert len(tick().run_requests) == 1
    project.write("inbox/notes.txt", "1")
    assert not tick().run_requests
    os.utime(project.write("inbox/moved-in.csv", "1"), (0, 0))
    assert len(tick().run_requests) == 1
    (project.root / "inbox/2024/a.csv").unlink()
    assert not tick().run_requests


def test_jobs_that_would_start_each_other_for_ever_are_reported(project, define):
    project.document["jobs"] = [
        {"name": name, "tasks": ["tool:one"], "annotations": {"dagster": {"after": other}}}
        for name, other in ["ab", "ba"]
    ]
    with pytest.warns(MeltanoProjectWarning, match="comes after itself"):
        defs = define(prepare=False)

    assert [sensor.name for sensor in defs.sensors] == [OUTSIDE_LOADS]


@pytest.mark.parametrize("loaded_by", ["asset", "job", "sensor"])
def test_automation_downstream_fires_however_a_stream_was_loaded(
    project, define, instance, loaded_by
):
    @dg.asset(deps=[USERS], automation_condition=dg.AutomationCondition.eager())
    def report() -> None: ...

    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]
    defs = dg.Definitions.merge(define(), dg.Definitions(assets=[report]))
    tick, cursor = Ticks(defs, OUTSIDE_LOADS, instance), None

    for _ in range(2):
        before = dg.evaluate_automation_conditions(defs, instance, cursor=cursor)
        if loaded_by == "asset":
            materialize(defs, [USERS], instance)
        elif loaded_by == "job":
            run_job(defs, "load", instance)
        else:
            project.cli("run", "tap-shop", "target-files")
            tick.stored()
        after = dg.evaluate_automation_conditions(defs, instance, cursor=before.cursor)
        materialize(defs, [report.key], instance)
        cursor = after.cursor

        assert (before.total_requested, after.total_requested) == (0, 1)
