"""The secrets that dbt was given, and the files that a stand-in leaves them in."""

import json
import os

import pytest

from tests.support.dbt import DbtProject

SECRET = 'hunter2 "of" dbt'
LEAVES_FILES = """\
#!/bin/sh
mkdir -p logs target && cp -R ../left/target . && cat ../left/dbt.log >> logs/dbt.log
exit 1
"""
HOLDS = "touch ../release.$$ && exec sleep 600"


@pytest.fixture
def shop(tmp_path):
    project = DbtProject(tmp_path / "shop")
    dbt = project.add_dbt()
    dbt["settings"] += [{"name": "password", "sensitive": True}, {"name": "url"}]
    dbt["commands"]["build"] = "build --vars \"{key: '$DBT_DUCKDB_PASSWORD'}\""
    project.write("bin/dbt", LEAVES_FILES)
    project.write("left/dbt.log", "")
    return project.save()


def leave(shop, words, password, files, **env):
    """Have dbt write these files and fail, and return what is then in its target."""
    for name, text in files.items():
        shop.write(f"left/target/{name}", text if isinstance(text, str) else json.dumps(text))
    shop.cli(*words.split(), ok=False, env={"DBT_DUCKDB_PASSWORD": password, **env})
    paths = {name: shop.root / "transform/target" / name for name in files}
    return {name: path.read_text() for name, path in paths.items() if path.exists()}


@pytest.mark.parametrize("words", ["run dbt-duckdb:build", "invoke dbt-duckdb:build"])
def test_dbts_own_files_lose_every_secret_and_stay_usable(shop, words):
    log = f"first\n{json.dumps(SECRET)} é\nin inner-sesame, {SECRET}\nlast\n"
    shop.write("left/dbt.log", log)
    run = {"metadata": {}, "results": [], "args": {"vars": {"key": SECRET, "day": 1}}}
    files = {
        "run_results.json": run,
        "catalog.json": {"comment": f"by {SECRET}"},
        "run/shop/models/a.sql": f"select '{SECRET}', 'inner-sesame'",
        "partial_parse.msgpack": f"DBT_DUCKDB_PASSWORD {SECRET}",
        "graph.gpickle": SECRET,
        "dev.duckdb": SECRET,
    }
    left = leave(shop, words, SECRET, files, DBT_DUCKDB_URL="postgres://me:inner-sesame@db/shop")

    assert json.loads(left.pop("run_results.json"))["args"]["vars"] == {"day": 1}
    assert left == {
        "catalog.json": '{"comment": "by *****"}',
        "run/shop/models/a.sql": "select '*****', '*****'",
        "dev.duckdb": SECRET,
    }
    masked = (shop.root / "transform/logs/dbt.log").read_text()
    assert list(map(str.strip, masked.splitlines())) == [
        *("first", '"*****" é', "in *****, *****", "last")
    ]
    assert len(masked) == len(log), "another dbt may be adding to it"


def test_a_password_that_is_also_a_name_garbles_no_target(shop):
    people = {"unique_id": "model.shop.people", "database": "postgres"}
    files = {
        "manifest.json": {"metadata": {}, "nodes": {"people": people}, "sources": {}},
        "compiled/shop/models/a.sql": 'select * from "postgres".public.users',
        "partial_parse.msgpack": "postgres",
    }
    left = leave(shop, "run dbt-duckdb:run", "postgres", files)
    assert left == {**files, "manifest.json": json.dumps(files["manifest.json"])}


def test_what_a_killed_run_left_is_removed_by_the_next_use_of_dbt_but_not_before(shop):
    shop.write("left/dbt.log", SECRET)
    shop.write("left/target/compiled/a.sql", SECRET)
    shop.write("left/target/dev.duckdb", "rows")
    os.utime(shop.write("transform/target/compiled/old.sql", "select 1"), (0, 0))
    waits = '[ "$1" = build ] || exit 0\nmkdir'
    shop.write("bin/dbt", LEAVES_FILES.replace("mkdir", waits).replace("exit 1", HOLDS))
    written = {"transform/logs/dbt.log", "transform/target/compiled/a.sql"}

    def holders():
        return {name for name in shop.files_with("hunter2") if not name.startswith("left/")}

    with shop.started("run", "dbt-duckdb:build", env={"DBT_DUCKDB_PASSWORD": SECRET}) as run:
        shop.held()
        shop.cli("run", "dbt-duckdb:run")
        assert holders() == written
        run.kill()

    shop.cli("run", "dbt-duckdb:run")  # It is not given the secret.
    assert holders() == set()
    kept = {path.name for path in (shop.root / "transform/target").rglob("*.*")}
    assert kept == {"old.sql", "dev.duckdb"}
