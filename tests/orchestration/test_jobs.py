import dagster as dg
import pytest
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run

from meltano_dagster import build_meltano_definitions
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import (
    ROWS,
    as_the_ui_has_them,
    failure,
    materialize,
    observed,
    planned,
    rows,
    run_job,
)
from tests.support.project import STATE_ID

USERS, ORDERS = (dg.AssetKey(["target-files", "tap-shop", name]) for name in ("users", "orders"))
VERSION = "dagster/data_version"
PLAN = [
    f"target-files/tap-shop/{stream}{check}"
    for stream in ("orders", "users")
    for check in ("", ":columns_unchanged")
]


def add_job(project, name, *tasks, **annotations):
    job = {"name": name, "tasks": list(tasks), "annotations": {"dagster": annotations}}
    project.document.setdefault("jobs", []).append(job)


def test_a_job_keeps_its_order_and_reports_to_the_assets(project, define):
    add_job(project, "nightly", "tool:two", "tap-shop target-files tool:one", "tool:two")
    result = run_job(define(), "nightly")

    assert project.lines("calls.txt") == ["second", "first", "second"]
    assert rows(result) == {"users": 3, "orders": 5}
    assert len(result.get_asset_check_evaluations()) == 2
    assert project.bookmarks() == {"users": 3, "orders": 5}


def test_a_job_plans_its_assets_which_list_it_and_gain_no_parent(project, define, instance):
    add_job(project, "nightly", "tool:one", "tap-shop target-files", "tool:two")
    project.document["schedules"] = [{"name": "at-night", "job": "nightly", "interval": "@daily"}]
    defs = define()
    result = run_job(defs, "nightly", instance)

    assert planned(instance, result.run_id) == PLAN
    assert [event.step_key for event in result.get_step_success_events()] == [
        "tool_one",
        "tap_shop_target_files",
        "tool_two",
    ]
    assert not [e for e in instance.all_logs(result.run_id) if "did not yield" in e.user_message]
    users = as_the_ui_has_them(defs)["target-files/tap-shop/users"]
    assert users.job_names == ["__ASSET_JOB", "nightly", "tap_shop_to_target_files"]
    assert users.parent_edges == []
    assert defs.resolve_schedule_def("at_night").job_name == "nightly"


def test_the_assets_of_a_failed_job_have_it_as_their_latest_run(project, define, instance):
    add_job(project, "nightly", "tool:one", "tap-shop target-files")
    defs = define()
    earlier = materialize(defs, instance=instance)
    project.write("first", "")

    failed = run_job(defs, "nightly", instance, ok=False)

    # The UI shows an asset as failed when the last run that planned it failed, and did not make it.
    [record] = instance.get_asset_records([USERS])
    assert record.asset_entry.last_run_id == failed.run_id
    assert record.asset_entry.last_materialization.run_id == earlier.run_id


def test_an_asset_of_two_tasks_is_made_only_once_both_have_succeeded(project, define, instance):
    project.write("bin/lose", "#!/bin/sh\n[ ! -e lose ] || rm source.json\n")
    project.document["plugins"]["utilities"].append(project.plugin("lose", "lose"))
    add_job(project, "twice", "tap-shop target-files", "lose", "tap-shop target-files")
    defs = define()
    earlier = materialize(defs, instance=instance)
    project.source(users=4, orders=5)

    result = run_job(defs, "twice", instance)
    assert planned(instance, result.run_id) == PLAN
    assert observed(result)["target-files/tap-shop/users"][ROWS] == 1
    assert rows(result) == {"users": 0, "orders": 0}
    latest, before = instance.fetch_materializations(USERS, limit=2).records
    assert before.run_id == earlier.run_id
    assert latest.asset_materialization.tags[VERSION] != before.asset_materialization.tags[VERSION]

    project.write("lose", "")
    assert rows(run_job(defs, "twice", instance, ok=False)) == {}


def test_a_stream_that_only_the_first_of_two_tasks_loads_is_still_made(project, define):
    project.add_mappings(no_users={"users": None}, no_orders={"orders": None})
    tasks = ["tap-shop no_users target-files", "tap-shop no_orders target-files"]
    project.tap["capabilities"].remove("state")
    add_job(project, "halves", *tasks)
    job = define().resolve_job_def("halves")

    assert rows(job.execute_in_process()) == {"users": 3, "orders": 5}
    assert rows(job.execute_in_process(asset_selection=[ORDERS])) == {"orders": 5}


def test_a_job_that_ran_for_some_of_its_assets_starts_no_other(project, define, instance):
    add_job(project, "load", "tool:one", "tap-shop target-files")
    add_job(project, "export", "tool:two", after="load")
    defs = define()

    def starts_export(**selection):
        run = instance.add_run(dg.DagsterRun("load", **selection))
        ended = dg.DagsterEvent(dg.DagsterEventType.RUN_SUCCESS.value, "load")
        context = dg.build_run_status_sensor_context("export_after", ended, instance, run)
        return isinstance(defs.resolve_sensor_def("export_after")(context), dg.RunRequest)

    assert starts_export()
    assert starts_export(asset_selection={USERS, ORDERS})
    assert not starts_export(asset_selection={USERS})
    assert not starts_export(asset_check_selection={dg.AssetCheckKey(USERS, "columns_unchanged")})


def test_a_job_launched_for_all_its_assets_as_the_ui_does_runs_every_task(project, define):
    add_job(project, "nightly", "tool:one", "tap-shop target-files", "tool:two")
    job = define().resolve_job_def("nightly")

    for launch in (
        job.get_subset(asset_selection={USERS, ORDERS}).execute_in_process,
        lambda: job.execute_in_process(asset_selection=[USERS, ORDERS]),
    ):
        project.write("calls.txt", "")
        assert set(rows(launch())) == {"users", "orders"}
        assert project.lines("calls.txt") == ["first", "second"]


def test_a_job_launched_for_some_assets_loads_those_with_its_own_mappings_and_env(
    project, define, instance
):
    project.add_mappings(hide={"users": {"email": None}})
    add_job(project, "masked", "tool:one", "tap-shop hide target-files")
    add_job(project, "plain", "tap-shop target-files")
    project.document["jobs"][0]["env"] = {"TAP_SHOP_REGION": "eu"}
    project.tap["settings"] = [{"name": "region"}]
    job = define().resolve_job_def("masked")

    result = job.execute_in_process(asset_selection=[USERS], instance=instance)

    assert planned(instance, result.run_id) == PLAN[2:]
    assert rows(result) == {"users": 3}
    assert project.rows("users")[0] == {"id": 1}
    assert project.tap_calls()[-1]["config"]["region"] == "eu"
    assert project.lines("calls.txt") == []
    with pytest.raises(dg.DagsterInvalidSubsetError, match="does not make other"):
        job.get_subset(asset_selection={dg.AssetKey("other")})


def test_a_job_launched_for_a_check_alone_moves_no_data(project, define):
    add_job(project, "nightly", "tool:one", "tap-shop target-files")
    check = dg.AssetCheckKey(USERS, "columns_unchanged")
    job = define().resolve_job_def("nightly").get_subset(asset_check_selection={check})

    [evaluation] = job.execute_in_process().get_asset_check_evaluations()

    assert evaluation.asset_check_key == check
    assert project.tap_calls() == project.lines("calls.txt") == []


@pytest.mark.parametrize("name", ["Nightly", "01-load"])
def test_a_click_on_an_asset_never_falls_to_a_job_with_commands(project, define, name):
    add_job(project, name, "tap-shop target-files", "tool:one")
    defs = define()

    # The UI takes the first of an asset's jobs.
    first = as_the_ui_has_them(defs)["target-files/tap-shop/users"].job_names[0]

    assert rows(run_job(defs, first)) == {"users": 3, "orders": 5}
    assert project.lines("calls.txt") == []


def job_of_project(root):
    return build_meltano_definitions(root).resolve_job_def("nightly")


@pytest.mark.slow
def test_a_job_stops_at_its_first_failure_and_is_re_executed_from_it(project, define):
    add_job(project, "nightly", "tap-shop target-files", "tool:one", "tool:two")
    define()
    fails = project.write("first", "")
    job = dg.build_reconstructable_job(
        __name__, "job_of_project", reconstructable_args=(str(project.root),)
    )

    with dg.instance_for_test() as instance:
        with dg.execute_job(job, instance, asset_selection=[USERS, ORDERS]) as failed:
            assert not failed.success
        assert project.lines("calls.txt") == ["first"]
        fails.unlink()
        options = dg.ReexecutionOptions.from_failure(failed.run_id, instance)
        with dg.execute_job(job, instance, reexecution_options=options) as resumed:
            assert resumed.success

    assert project.lines("calls.txt") == ["first", "first", "second"]
    assert len(project.tap_calls()) == 1


def test_re_executing_from_asset_failure_does_the_tasks_that_are_left(project, define, instance):
    project.document["plugins"]["extractors"].append(project.extractor("tap-crm"))
    pairs = ["tap-shop target-files", "tap-crm target-files"]
    add_job(project, "nightly", "tool:two", pairs[0], "tool:one", pairs[1], "tool:two")
    job, fails = define().resolve_job_def("nightly"), project.write("first", "")

    def launch(job, parent=None):
        """As the UI does, which selects what the parent has planned and not made."""
        lineage = {}
        if parent:
            plan = instance.get_execution_plan_snapshot(parent.execution_plan_snapshot_id)
            assets, checks = instance.run_domain.get_keys_to_reexecute(parent.run_id, plan)
            job = job.get_subset(asset_selection=assets, asset_check_selection=checks)
            lineage = {"root_run_id": parent.root_run_id or parent.run_id}
            lineage["parent_run_id"] = parent.run_id
        project.write("calls.txt", "")
        run = instance.create_run_for_job(job, **lineage)
        execute_run(InMemoryJob(job), run, instance)
        return instance.get_run_by_id(run.run_id)

    again = launch(job, launch(job))
    assert (again.is_failure, project.lines("calls.txt")) == (True, ["first"])
    fails.unlink()
    assert launch(job, again).is_success
    assert project.lines("calls.txt") == ["first", "second"]
    assert len(project.tap_calls()) == 2

    # A launch for some assets was never to run the commands, so neither is its re-execution.
    source = (project.root / "source.json").rename(project.root / "away.json")
    some = launch(job.get_subset(asset_selection={USERS}))
    source.rename(project.root / "source.json")
    assert (some.is_failure, launch(job, some).is_success) == (True, True)
    assert project.lines("calls.txt") == []


def test_names_that_dagster_refuses_get_stable_ones(project, define):
    for name in ["load-a", "load_a", "load.a", "config", "café", "tap-shop-to-target-files"]:
        add_job(project, name, "tool:one")

    def names():
        jobs = define(prepare=False).resolve_all_job_defs()
        return {
            j.metadata["meltano/job"].value: j.name for j in jobs if "meltano/job" in j.metadata
        }

    first = names()
    project.document["jobs"].reverse()

    assert names() == first
    assert len(set(first.values())) == 6
    assert (first["load_a"], first["café"], first["config"]) == ("load_a", "cafe", "meltano_config")
    assert "`load-a`" in define(prepare=False).resolve_job_def(first["load-a"]).description


def test_a_jobs_tag_may_hold_what_an_assets_may_not(project, define):
    tags = {"dagster-k8s/config": '{"pod_spec_config": {"node_selector": {"disk": "ssd"}}}'}
    add_job(project, "heavy", "tool:one", tags=tags)

    assert define(prepare=False).resolve_job_def("heavy").tags == tags


def test_a_broken_job_or_plugin_appears_and_hides_nothing(project, define):
    project.document["plugins"]["extractors"].append(
        {"name": "tap-loop", "inherit_from": "tap-pool"}
    )
    project.document["plugins"]["extractors"].append(
        {"name": "tap-pool", "inherit_from": "tap-loop"}
    )
    add_job(project, "typo", "tap-shop target-file")
    with pytest.warns(MeltanoProjectWarning, match="Did you mean 'target-files'"):
        defs = define(prepare=False)

    assert "no plugin, mapping or job 'target-file'" in failure(run_job(defs, "typo", ok=False))
    assert "in a circle" in failure(run_job(defs, "tap_loop_to_target_files", ok=False))
    assert rows(run_job(defs, "tap_shop_to_target_files"))["users"] == 3


def test_a_retry_resumes_from_the_last_checkpoint(project, define):
    project.tap["annotations"] = {"dagster": {"retries": 9}}
    project.tap["config"]["fail_in"] = "users"
    result = materialize(define())

    assert [call["state"] for call in project.tap_calls()] == [
        None,
        *({"bookmarks": {"users": {"offset": n}}} for n in (1, 2, 3)),
    ]
    assert rows(result) == {"users": 0, "orders": 5}
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3]


def test_a_configuration_error_is_not_retried(project, define):
    project.tap["settings"] = [{"name": "port", "kind": "integer"}]
    add_job(project, "load", "tap-shop target-files", retries=3)
    result = run_job(define(), "load", ok=False, env={"TAP_SHOP_PORT": "many"})

    assert "must be a whole number" in failure(result)
    assert not any(event.is_step_up_for_retry for event in result.all_events)


def test_a_backfill_gives_the_tap_its_window_and_leaves_state_alone(project, define):
    backfill = {
        "cadence": "daily",
        "start": "2024-03-01",
        "start_setting": "since",
        "end_setting": "until",
    }
    project.tap["annotations"] = {"dagster": {"backfill": backfill}}
    project.document["annotations"] = {"dagster": {"timezone": "Europe/Paris"}}
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    result = run_job(defs, "tap_shop_to_target_files_backfill", partition_key="2024-03-31")

    call = project.tap_calls()[-1]
    assert call["config"]["since"] == "2024-03-30T23:00:00Z"
    assert call["config"]["until"] == "2024-03-31T22:00:00Z"  # The clocks went forward.
    assert call["state"] is None
    assert rows(result) == {"users": 4, "orders": 5}
    assert project.bookmarks(STATE_ID) == {"users": 3, "orders": 5}


@pytest.mark.parametrize(
    ("cadence", "first"),
    [
        ("hourly", "2024-03-14-10:00"),
        ("daily", "2024-03-14"),
        ("weekly", "2024-03-14"),
        ("monthly", "2024-03-01"),
    ],
)
def test_the_first_window_of_a_backfill_holds_its_start(project, define, cadence, first):
    settings = {"start_setting": "since", "end_setting": "until"}
    backfill = {"cadence": cadence, "start": "2024-03-14T10:30:00", **settings}
    project.tap["annotations"] = {"dagster": {"backfill": backfill}}
    job = define(prepare=False).resolve_job_def("tap_shop_to_target_files_backfill")

    assert job.partitions_def.get_first_partition_key() == first
