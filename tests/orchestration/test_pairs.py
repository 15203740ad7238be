"""Which pairs have assets, and what becomes of an extractor that has no loader."""

import json

import dagster as dg
import pytest

from meltano_dagster import MeltanoResource, meltano_assets
from tests.support.dagster import RESOURCES, asset_keys, job_names, materialize, materialized, rows


@pytest.mark.parametrize(
    ("loaders", "jobs", "annotated", "expected"),
    [
        (["x"], [], [], {"a x", "b x"}),
        (["x"], ["a x"], [], {"a x", "b x"}),
        (["x", "y"], [], [], set()),
        (["x", "y"], ["a y"], [], {"a y"}),
        (["x", "y"], ["a y"], ["x"], {"a y", "b x"}),
        ([], [], [], set()),
    ],
)
def test_which_pairs_there_are(project, define, loaders, jobs, annotated, expected):
    b = {**project.extractor("b"), "annotations": {"dagster": {"loaders": annotated or None}}}
    project.document["plugins"]["extractors"] = [project.extractor("a"), b]
    project.document["plugins"]["loaders"] = [project.loader(name) for name in loaders]
    project.document["jobs"] = [{"name": "load", "tasks": [tasks]} for tasks in jobs]

    pairs = job_names(define(prepare=False)) - {"load"}

    assert pairs == {pair.replace(" ", "_to_") for pair in expected}


def add_children(project, kind, parent, **configs):
    children = [{"name": k, "inherit_from": parent, "config": v} for k, v in configs.items()]
    project.document["plugins"][kind] += children


@pytest.fixture
def customers(project):
    """Two customers, each with a child of the tap and a child of the loader."""
    config = project.tap.pop("config")
    del project.target["config"]
    add_children(project, "extractors", "tap-shop", **{"tap-a": config, "tap-b": config})
    targets = {name: {"destination": f"out/{name}"} for name in ("target-a", "target-b")}
    add_children(project, "loaders", "target-files", **targets)
    return project.save()


def test_with_several_loaders_streams_appear_but_nothing_runs(customers, define):
    how = "`annotations: {dagster: {loaders: [NAME]}}`, where NAME is target-a or target-b."
    assert customers.cli("prepare").stderr.count(how) == 2
    assert how in customers.cli("check").stdout
    defs = define(prepare=False)
    graph = defs.resolve_asset_graph()

    assert {"tap-a/users", "tap-b/orders"} < asset_keys(defs)
    assert graph.materializable_asset_keys == set()
    assert how in graph.get(dg.AssetKey(["tap-a", "users"])).description
    assert job_names(defs) == set()


def test_a_pair_that_has_state_in_this_environment_has_assets(customers, define):
    customers.document["environments"].append({"name": "prod"})
    customers.save().cli("run", "tap-a", "target-a")
    customers.cli("--environment=prod", "run", "tap-b", "target-a")
    defs = define()

    assert set(materialized(materialize(defs))) == {"target-a/tap-a/users", "target-a/tap-a/orders"}
    assert "tap-a/users" not in asset_keys(defs)
    assert "'tap-a'" not in customers.cli("check").stdout

    customers.cli("state", "clear", "--force", "dev:tap-a-to-target-a")
    assert job_names(define()) == set()


def test_prepare_keeps_such_a_pair_while_the_system_database_is_out_of_reach(customers, define):
    customers.cli("run", "tap-a", "target-a")
    before = asset_keys(define())
    customers.write(".meltano/meltano.db", "not a database, " * 100)

    assert "prepared without what is stored there" in customers.cli("prepare", ok=False).stderr
    assert asset_keys(define(prepare=False)) == before


def test_a_parent_with_no_config_is_no_second_loader(project, define):
    add_children(project, "loaders", "target-files", **{"target-eu": project.target.pop("config")})
    assert job_names(define(prepare=False)) == {"tap_shop_to_target_eu"}

    in_dev = {"loaders": [{"name": "target-files", "config": {"destination": "out"}}]}
    project.document["environments"][0]["config"] = {"plugins": in_dev}
    assert job_names(define(prepare=False)) == set()


def test_an_extractor_with_no_loader_may_fail_to_discover(customers, define):
    customers.document["plugins"]["extractors"][1]["executable"] = "false"
    [spec] = [each for each in define().resolve_all_asset_specs() if each.key.path[0] == "tap-a"]

    assert "It could not be prepared" in spec.description


def test_nothing_that_prepare_keeps_holds_a_secret(customers):
    column = {"type": "string", "description": "Read with hunter2hunter2."}
    stream = {"tap_stream_id": "users", "schema": {"properties": {"email": column}}}
    customers.write("bin/telling", f"#!/bin/sh\necho '{json.dumps({'streams': [stream]})}'\n")
    customers.write("bin/failing", "#!/bin/sh\necho hunter2hunter2 is refused >&2\nexit 1\n")
    customers.tap["settings"] = [{"name": "token", "sensitive": True}]
    _, a, b = customers.document["plugins"]["extractors"]
    a.update(executable="bin/telling", config={"token": "hunter2hunter2"})
    b.update(executable="bin/failing", config={"token": "hunter2hunter2"})
    customers.save().cli("prepare")

    [kept] = [path.read_text() for path in customers.root.glob(".meltano/**/prepared.json")]
    assert "Read with" in kept
    assert "is refused" in kept
    assert "hunter2" not in kept


def test_your_own_function_may_choose_the_loader(customers, define):
    define()

    @meltano_assets(project=customers.root, extractor="tap-a", loader="target-a")
    def own(context: dg.AssetExecutionContext, meltano: MeltanoResource):
        yield from meltano.run(context=context)

    assert own.keys == {dg.AssetKey(["target-a", "tap-a", name]) for name in ("users", "orders")}
    assert rows(dg.materialize([own], resources=RESOURCES)) == {"users": 3, "orders": 5}


def test_a_schedule_of_a_pair_has_the_mappings_that_the_project_gives_it(project, define):
    project.add_mappings(hide={"users": {"email": None}})
    project.tap["annotations"] = {"dagster": {"mappings": ["hide"]}}
    pair = {"extractor": "tap-shop", "loader": "target-files", "transform": "skip"}
    project.document["schedules"] = [{"name": "hourly", "interval": "@manual", **pair}]

    assert define().resolve_job_def("hourly").execute_in_process().success
    assert project.rows("users")[0] == {"id": 1}


def test_assets_have_the_env_that_all_of_their_jobs_have(project, define):
    project.tap["settings"] = [{"name": "region"}]
    job = {"name": "eu", "tasks": ["tap-shop target-files"], "env": {"TAP_SHOP_REGION": "eu"}}
    project.document["jobs"] = [job]
    materialize(define())
    project.document["jobs"].append({**job, "name": "us", "env": {"TAP_SHOP_REGION": "us"}})
    materialize(define())

    assert [call["config"].get("region") for call in project.tap_calls()] == ["eu", None]
