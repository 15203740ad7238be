"""Each earlier release loads a project, and this code goes on with it."""

import json
import os
import re
import shutil

import pytest
import yaml

from tests.support.environment import REPOSITORY
from tests.support.marks import further
from tests.support.project import STATE_ID
from tests.support.releases import COMMITS, Release, installed, variables_of

pytestmark = pytest.mark.slow


@pytest.fixture(params=COMMITS)
def release(request, tmp_path_factory):
    return installed(request.param, tmp_path_factory.getbasetemp())


def releases(release, tmp_path, example):
    project = shutil.copytree(release / "source" / example, tmp_path / "project")
    # Compiling all of each plugin would take longer than the few runs that follow.
    settings = project / "meltano.yml"
    settings.write_text(re.sub("pip_url: .*", r"\g<0> --no-compile-bytecode", settings.read_text()))
    (home := tmp_path / "dagster").mkdir()
    env = {"DAGSTER_HOME": str(home)}
    old = Release(project, env | variables_of(release))
    return old, Release(project, env)


def go_on(old, new, pair, state_id, add_a_row, *, first, after_a_row, unchanged):
    """`first`, `after_a_row` and `unchanged` are the rows that a load sends of each stream."""
    old.cli("prepare")
    before = old.dagster("tick", "materialize", "tick")
    assert before["package"].startswith(old.env["PYTHONPATH"].split(os.pathsep)[0])
    assert before["steps"] == [[], {"rows": first, "alarms": []}, []]
    add_a_row()
    old.cli(f"run {pair}")  # The sensor has yet to report this one.
    stored = ("state export", f"state history {state_id} --format=json", "logs list --format=json")
    expected = [old.json(words) for words in stored]
    history = expected[1]
    assert len(history) == 2

    export, *others = (new.json(words) for words in stored)
    export[state_id].pop("meltano_dagster", None)  # What we remember now goes along.
    assert [export, *others] == expected
    [status] = new.json("status --check --format=json")
    assert (status["state_id"], status["outcome"]) == (state_id, "succeeded")
    assert "Running" in new.cli(f"logs show {history[0]['run_id']}").stdout
    after = new.dagster("tick", "tick", "materialize", "tick")
    assert after["package"].startswith(str(REPOSITORY))
    assert after["steps"] == [after_a_row[0], [], {"rows": unchanged, "alarms": []}, []]
    for same in ("warnings", "assets", "automation"):
        assert after[same] == before[same]

    for words in ("check", "prepare"):
        new.quietly(words)
    add_a_row()
    logged = map(json.loads, new.cli(f"--log-format=json run {pair}").stderr.splitlines())
    assert [each for each in logged if each["level"] != "info"] == []
    assert new.dagster("tick")["steps"] == [after_a_row[1]]
    assert new.json(f"state history {state_id} --format=json")[2:] == history
    extractor, *_, loader = pair.split()
    new.quietly(f"verify {extractor} {loader}")
    new.quietly("status --check")

    # Until every host has been upgraded, the two take turns.
    assert old.json(f"state get {state_id}") == new.json(f"state get {state_id}")
    new.cli(f"state rollback --force {state_id} {history[1]['run_id']}")
    assert old.json(f"state get {state_id}") == {"singer_state": history[1]["state"]}


@pytest.mark.parametrize("release", [further("0.1.0"), "0.2.0"], indirect=True)
def test_the_example(release, tmp_path):
    old, new = releases(release, tmp_path, "example")
    orders = old.project / "data/orders.csv"
    numbers = iter(range(21, 30))

    def add_a_row():
        with orders.open("a") as file:
            file.write(f"{next(numbers)},2,3,1,,placed,2024-07-04 09:00:00,\n")

    def sent(orders, customers=0, products=0):
        return [["customers", customers], ["orders", orders], ["products", products]]

    go_on(
        *(old, new, "tap-spreadsheets hash-emails target-duckdb"),
        *("dev:tap-spreadsheets-to-target-duckdb", add_a_row),
        first=sent(20, 10, 8),
        after_a_row=[sent(21), sent(22)],  # The tap sends all of a file that has changed.
        unchanged=sent(0),
    )


@pytest.mark.long
def test_a_project_on_postgres(release, tmp_path, postgres_server):
    """The source, the destination and the system database are all PostgreSQL."""
    old, new = releases(release, tmp_path, "example/postgres")
    shop, warehouse, system = (postgres_server.create_database() for _ in range(3))
    shop.query((old.project / "seed.sql").read_text())
    document = yaml.safe_load((old.project / "meltano.yml").read_text())
    del document["plugins"]["transformers"], document["jobs"][0]["tasks"][1]
    (old.project / "meltano.yml").write_text(yaml.safe_dump(document))
    variables = [f"MELTANO_DATABASE_URI={system.uri}"]
    for plugin, database in (("TAP", shop), ("TARGET", warehouse)):
        given = {"PORT": database.port, "USER": database.user, "PASSWORD": database.password}
        variables += [
            f"{plugin}_POSTGRES_{k}={v}" for k, v in {**given, "DATABASE": database.name}.items()
        ]
    (old.project / ".env").write_text("\n".join(variables))

    def add_a_row():
        shop.query(
            "insert into orders (id, customer_id, amount) select max(id) + 1, 1, 5 from orders"
        )

    def sent(orders, customers=1):  # The tap sends the row at its bookmark again.
        return [["public-customers", customers], ["public-orders", orders]]

    go_on(
        *(
            old,
            new,
            "tap-postgres target-postgres",
            "dev:tap-postgres-to-target-postgres",
            add_a_row,
        ),
        first=sent(8, 5),
        after_a_row=[sent(2), sent(2)],
        unchanged=sent(1),
    )
    assert warehouse.query("select count(*) from raw.orders") == [(10,)]


@pytest.mark.parametrize("backend", ["systemdb", further("file://${MELTANO_PROJECT_ROOT}/state")])
def test_shards_subsets_failures_and_edits(release, project, backend):
    old = Release(project.root, variables_of(release))
    new, run = Release(project.root, {}), "run tap-shop target-files"
    subset = "el tap-shop target-files --select users --state-id users-only"
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.tap["config"]["fail_in"] = "orders"
    project.save(state_backend={"uri": backend})
    project.cli(*run.split(), ok=False, env=old.env)
    project.tap["config"]["fail_in"] = "nothing"
    project.save()
    for words in (subset, run, f"state rollback --force {STATE_ID}"):
        old.cli(words)
    history = f"state history {STATE_ID} --format=json"
    assert new.json(history) == old.json(history)
    assert [each["outcome"] for each in new.json(history)] == ["STATE_EDIT", "SUCCESS", "FAIL"]

    before = {stream: len(project.rows(stream)) for stream in ("users", "orders")}
    project.source(users=4, orders=5)
    for words in (run, subset, run, subset):
        new.quietly(words)
    assert [row["id"] for row in project.rows("users")[before["users"] :]] == [4, 4]
    assert [row["id"] for row in project.rows("orders")[before["orders"] :]] == [2, 3, 4, 5]
