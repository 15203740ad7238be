import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from meltano_dagster.orchestration.attributes import MeltanoProjectWarning
from tests.support.dagster import failure, job_names, materialize, rows, run_job
from tests.support.project import STATE_ID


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
        with dg.execute_job(job, instance) as failed:
            assert not failed.success
        assert project.lines("calls.txt") == ["first"]
        fails.unlink()
        options = dg.ReexecutionOptions.from_failure(failed.run_id, instance)
        with dg.execute_job(job, instance, reexecution_options=options) as resumed:
            assert resumed.success

    assert project.lines("calls.txt") == ["first", "first", "second"]
    assert len(project.tap_calls()) == 1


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


@pytest.mark.parametrize(
    ("loaders", "jobs", "annotated", "expected"),
    [
        (["x"], [], [], {"a x", "b x"}),
        (["x"], ["a x"], [], {"a x", "b x"}),
        (["x", "y"], [], [], set()),
        (["x", "y"], ["a y"], [], {"a y"}),
        (["x", "y"], ["a y"], ["x"], {"a y", "b x"}),
    ],
)
def test_which_pairs_there_are(project, define, loaders, jobs, annotated, expected):
    b = {**project.extractor("b"), "annotations": {"dagster": {"loaders": annotated or None}}}
    project.document["plugins"]["extractors"] = [project.extractor("a"), b]
    project.document["plugins"]["loaders"] = [project.loader(name) for name in loaders]
    for tasks in jobs:
        add_job(project, "load", tasks)

    pairs = job_names(define(prepare=False)) - {"load"}

    assert pairs == {pair.replace(" ", "_to_") for pair in expected}
