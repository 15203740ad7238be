import datetime as dt

import dagster as dg
import pytest

from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from meltano_dagster.project.intervals import MANUAL, PRESETS
from tests.support.dagster import job_names, materialize, run_job


@pytest.fixture(autouse=True)
def _job(project):
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]


@pytest.fixture
def instance():
    """A schedule's context takes no instance that is only in memory."""
    with dg.instance_for_test() as instance:
        yield instance


def tick(defs, name, instance):
    context = dg.build_schedule_context(
        instance,
        scheduled_execution_time=dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc),
        repository_def=defs.get_repository_def(),
    )
    return defs.resolve_schedule_def(name).evaluate_tick(context)


def test_a_schedule_is_stopped_and_has_its_time_zone_and_env(project, define, instance):
    project.tap["config"]["region"] = "$REGION"
    project.document["schedules"] = [
        {
            "name": "every-night",
            "interval": "@daily",
            "job": "load",
            "env": {"REGION": "eu-secret"},
            "annotations": {"dagster": {"timezone": "Asia/Tokyo"}},
        }
    ]
    defs = define()
    schedule = defs.resolve_schedule_def("every_night")
    [request] = tick(defs, "every_night", instance).run_requests
    run_job(defs, schedule.job_name, tags=request.tags)

    assert (schedule.cron_schedule, schedule.execution_timezone) == ("0 0 * * *", "Asia/Tokyo")
    assert schedule.default_status == dg.DefaultScheduleStatus.STOPPED
    assert project.tap_calls()[0]["config"]["region"] == "eu-secret"
    assert "eu-secret" not in dg.serialize_value(request)


def test_a_tick_is_skipped_while_the_last_run_is_going(project, define, instance):
    project.document["schedules"] = [{"name": "often", "interval": "@hourly", "job": "load"}]
    defs = define(prepare=False)
    job = defs.resolve_job_def("load")
    run = instance.create_run_for_job(job, status=dg.DagsterRunStatus.STARTED)

    assert f"{run.run_id}, is still going" in tick(defs, "often", instance).skip_message
    instance.report_run_failed(run)
    assert tick(defs, "often", instance).run_requests


def test_a_pair_known_from_a_schedule_has_its_state_id_and_env(project, define):
    del project.document["jobs"]
    project.document["schedules"] = [
        {
            "name": "sync",
            "interval": "@hourly",
            "extractor": "tap-shop",
            "loader": "target-files",
            "env": {"TAP_SHOP__SELECT": '["users.*"]'},
        }
    ]
    defs = define()
    run_job(defs, defs.resolve_schedule_def("sync").job_name)
    materialize(defs)

    assert [spec.key.path[-1] for spec in defs.resolve_all_asset_specs()] == ["users"]
    assert project.cli("state", "list").stdout.split() == ["sync"]
    assert len(project.rows("users")) == 3
    assert project.rows("orders") == []


def test_every_interval_that_meltano_takes(project, define):
    crons = ["*/5 * * * *", "0 9 ? JAN-MAR mon-fri", "0 0 L * *", "0 0 * * 7", " 1  2 * * 5-1 "]
    timed = [*PRESETS, *crons]
    project.document["schedules"] = [
        {"name": f"s{n}", "interval": interval, "job": "load"}
        for n, interval in enumerate([*timed, *MANUAL])
    ]
    defs = define(prepare=False)

    assert {schedule.name for schedule in defs.schedules} == {f"s{n}" for n in range(len(timed))}
    assert {f"s{len(timed) + n}" for n in range(len(MANUAL))} < job_names(defs)


@pytest.mark.parametrize("interval", ["0 0 0 * * *", "sometimes", "0 0 31 2 *"])
def test_an_unsupported_interval_is_reported_and_leaves_its_job(project, define, interval):
    project.document["schedules"] = [{"name": "odd", "interval": interval, "job": "load"}]
    with pytest.warns(MeltanoProjectWarning, match="cannot keep the interval"):
        defs = define(prepare=False)

    assert not defs.schedules
    run_job(defs, "odd")
    assert len(project.rows("users")) == 3
