"""When dbt is called, with a stand-in that notes it."""

import datetime as dt
import json
import os
import shutil

import dagster as dg
import pytest

from meltano_dagster import MeltanoProject
from meltano_dagster.operations.dev import Snapshot
from meltano_dagster.runtime.workspace import Workspace
from tests.support.dagster import failure, run_job
from tests.support.dbt import DbtProject, node
from tests.support.project import wait_until

# What dbt_invoker does. It finds dbt on PATH.
INVOKER = """\
#!/bin/sh
cd "$DBT_PROJECT_DIR" || exit
case "$DBT_EXT_SKIP_PRE_INVOKE" in [Tt]rue) ;; *) dbt clean && dbt deps ;; esac
exec dbt "$@"
"""


@pytest.fixture
def shop(tmp_path):
    project = DbtProject(tmp_path / "shop")
    project.write_manifest(node("model", "people"))
    return project


@pytest.fixture
def utility(shop, monkeypatch):
    monkeypatch.setenv("PATH", f"{shop.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    shop.write("bin/dbt_invoker", INVOKER)
    shop.write("transform/packages.yml", "packages: [{package: a/utils, version: 1.0.0}]\n")
    skip = {"name": "skip_pre_invoke", "env": "DBT_EXT_SKIP_PRE_INVOKE", "kind": "boolean"}
    folder = {"name": "project_dir", "env": "DBT_PROJECT_DIR"}
    settings = [{**skip, "value": False}, {**folder, "value": "$MELTANO_PROJECT_ROOT/transform"}]
    return shop.add_dbt(kind="utilities", executable="bin/dbt_invoker", settings=settings)


def test_deps_runs_only_when_packages_change_or_are_missing(shop, utility):
    def calls(*arguments):
        shop.cli(*arguments or ("run", "dbt-duckdb:run"))
        return shop.subcommands()

    assert calls() == ["deps", "run"]
    assert calls() == ["run"]
    assert calls("elt", "tap-shop", "target-files", "--transform", "only") == ["run"]
    shop.write("transform/packages.yml", "packages: [{package: a/utils, version: 2.0.0}]\n")
    assert calls("invoke", "dbt-duckdb", "run") == ["deps", "run"]
    shutil.rmtree(shop.root / "transform/dbt_packages/utils")
    assert calls() == ["deps", "run"]
    words = ["dbt-duckdb:clean", "dbt-duckdb:deps", "dbt-duckdb:run"]
    assert calls("run", *words) == ["clean", "deps", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("skip", "expected"),
    [(None, ["deps", "run"]), (True, ["run"]), (False, ["clean", "deps", "run"])],
)
def test_skip_pre_invoke_holds_as_the_user_set_it(shop, utility, skip, expected):
    utility["config"] = {} if skip is None else {"skip_pre_invoke": skip}
    defs = shop.define()
    assert shop.subcommands() == ["deps", "parse"]

    for version, launch in enumerate(
        [lambda: shop.cli("run", "dbt-duckdb:run"), lambda: run_job(defs, "dbt_duckdb_run")]
    ):
        shop.write("transform/packages.yml", f"packages: [{{package: a/b, version: {version}}}]\n")
        launch()
        assert shop.subcommands() == expected


def test_the_manifest_is_parsed_again_only_when_its_inputs_differ(shop, tmp_path):
    shop.add_dbt(
        kind="utilities", commands={"build": "build --project-dir transform --profiles-dir conf"}
    )
    shop.write("conf/profiles.yml", "shop: {target: one}\n")
    model = shop.write("transform/models/people.sql", "select {{ env_var('LIMIT', 1) }}")

    def parses(**env):
        shop.cli("prepare", env=env)
        return shop.subcommands() == ["parse"]

    assert parses()
    model.touch()
    shop.root = shop.root.rename(tmp_path / "moved")
    assert not parses(UNRELATED="1")
    shop.write("conf/profiles.yml", "shop: {target: two}\n")
    assert parses()
    assert parses(LIMIT="2")


@pytest.mark.parametrize(
    ("env", "folder"),
    [({}, "."), ({"DBT_PROFILES_DIR": "old", "DBT_ENGINE_PROFILES_DIR": "new"}, "new")],
)
def test_the_profiles_that_count_are_those_that_dbt_finds(shop, env, folder):
    shop.add_dbt(kind="utilities", commands={"build": "build --project-dir transform"}, env=env)
    for target in ("one", "two"):
        shop.write(f"{folder}/profiles.yml", f"shop: {{target: {target}}}\n")
        shop.cli("prepare")
        assert shop.subcommands() == ["parse"]


@pytest.mark.slow
def test_a_build_finds_the_freshness_that_an_earlier_command_left(shop):
    shop.add_dbt()
    defs = shop.define()
    shop.write("transform/target/sources.json", "fresher")
    shop.write("bin/dbt", '#!/bin/sh\ncat "$DBT_TARGET_PATH/sources.json" > "$CALLS"\n')
    run_job(defs, "dbt_duckdb_build")
    assert shop.calls() == ["fresher"]


@pytest.mark.slow
def test_a_failed_batch_fails_the_step_whatever_the_exit_code(shop):
    shop.add_dbt()
    defs = shop.define()
    about = {"unique_id": "model.shop.people", "node_status": "partial success"}
    event = {"info": {"name": "LogModelResult"}, "data": {"node_info": about}}
    shop.write("bin/dbt", f"#!/bin/sh\necho '{json.dumps(event)}'\n")
    assert "model.shop.people" in failure(run_job(defs, "dbt_duckdb_build", ok=False))


def test_a_failed_batch_fails_the_command_line_whatever_the_exit_code(shop):
    shop.add_dbt()
    results = [{"unique_id": "model.shop.people", "status": "partial success"}]
    shop.write("results.json", json.dumps({"metadata": {}, "results": results}))
    copy = "mkdir -p target && cp ../results.json target/run_results.json"
    shop.write("bin/dbt", f"#!/bin/sh\n{copy}\n")
    for command in ("run", "invoke"):
        failed = shop.cli(command, "dbt-duckdb:build", ok=False)
        assert "batches of model.shop.people" in failed.stderr

    shop.write("bin/dbt", "#!/bin/sh\n")
    shop.cli("run", "dbt-duckdb:build")  # An earlier run's results do not count.


def test_a_full_refresh_of_a_partitioned_model_needs_all_of_its_windows(shop):
    today = dt.datetime.now(dt.timezone.utc).date()
    first, second = (str(today - dt.timedelta(days)) for days in (2, 1))
    meta = {"dagster": {"partitioned": {"cadence": "daily", "start": first}}}
    config = {"materialized": "incremental", "meta": meta}
    shop.add_dbt()
    shop.write_manifest(node("model", "days", config=config, raw_code="var('window_start')"))
    defs = shop.define()
    defs = dg.Definitions.merge(defs, dg.Definitions(jobs=[dg.define_asset_job("days", ["days"])]))
    refresh = {"DBT_FULL_REFRESH": "true"}

    refused = run_job(defs, "days", ok=False, partition_key=second, env=refresh)
    assert "only this run's windows in model.shop.days" in failure(refused)
    assert "build" not in shop.subcommands()
    run_job(defs, "days", partition_key=second, env={"DBT_FULL_REFRESH": "false"})
    last = defs.resolve_job_def("days").partitions_def.get_last_partition_key()
    whole = {
        "dagster/asset_partition_range_start": first,
        "dagster/asset_partition_range_end": last,
    }
    run_job(defs, "days", tags=whole, env=refresh)


@pytest.mark.parametrize("words", ["run dbt-duckdb:build", "invoke dbt-duckdb run-operation tidy"])
def test_dbt_and_a_load_take_turns_at_one_duckdb_file(shop, words):
    shop.add_dbt(config={"path": "../warehouse.duckdb"})
    loader = shop.loader("target-duckdb")
    loader["config"]["filepath"] = "warehouse.duckdb"
    shop.document["plugins"]["loaders"].append(loader)
    shop.save()

    with shop.started(*words.split(), env={"HOLD": str(shop.root / "release")}) as dbt:
        shop.held()
        with shop.started("run", "tap-shop", "target-duckdb") as load:
            wait_until(lambda: "Waiting for another run" in "".join(shop.lines("output.txt")))
            assert shop.rows("users", "target-duckdb") == []
            shop.write("release", "")
            assert (dbt.wait(), load.wait()) == (0, 0)
    assert len(shop.rows("users", "target-duckdb")) == 3


def test_dev_watches_a_folder_of_models_that_is_named_like_one_of_dbts_own(shop):
    def watched():
        workspace = Workspace(MeltanoProject(shop.root))
        return Snapshot.take(workspace, [shop.root / "transform"])

    before = watched()
    shop.write("transform/target/compiled/shop/models/people.sql", "select 1")
    assert watched() == before
    shop.write("transform/models/logs/requests.sql", "select 1")
    assert watched() != before
