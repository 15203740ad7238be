"""What is remembered for a state ID goes wherever its state goes."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.project import STATE_ID

PAIR = ("run", "tap-shop", "target-files")


def sql(project, statement):
    path = project.root / ".meltano/meltano.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def remembered(project):
    where = "namespace = 'meltano-dagster.loads'"
    rows = sql(project, f"SELECT description FROM plugin_settings WHERE {where}")
    return sorted(json.loads(text)["key"] for (text,) in rows)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["copy", "import"])
def test_a_state_that_is_copied_or_imported_still_knows_its_rows(warehouse, way):
    warehouse.source(users=10)
    warehouse.run()
    new = f"{warehouse.state_id}:new"
    if way == "copy":
        warehouse.cli("state", "copy", "--force", warehouse.state_id, new)
    else:
        export = warehouse.cli("state", "export").stdout.replace(warehouse.state_id, new)
        warehouse.cli("state", "import", warehouse.write("export.json", export))
    warehouse.sql("DELETE FROM raw.users")
    warehouse.source(users=12)
    assert "dev.raw.users is empty" in warehouse.run("--state-id-suffix=new", ok=False)


def test_it_is_moved_and_cleared_with_the_state(project):
    for suffix in ("a", "b", "c"):
        project.inline(*PAIR, "--state-id-suffix", suffix)
    project.cli("state", "move", "--force", f"{STATE_ID}:a", "moved")
    project.cli("state", "clear", "--force", f"{STATE_ID}:b")
    assert remembered(project) == [f"{STATE_ID}:c", "moved"]
    project.cli("state", "clear", "--force", "--all")
    assert remembered(project) == []


def test_a_record_of_the_wrong_shape_is_named_with_its_remedy(project):
    project.inline(*PAIR)
    record = json.dumps({"format": 1, "key": STATE_ID, "record": {"receipts": [1]}})
    where = "namespace = 'meltano-dagster.loads'"
    sql(project, f"UPDATE plugin_settings SET description = '{record}' WHERE {where}")
    output = project.cli(*PAIR, ok=False).stderr
    assert "[record-damaged] The record of loads in the system database is damaged" in output
    sql(project, f"DELETE FROM plugin_settings WHERE {where}")
    project.cli(*PAIR)


def test_an_export_with_a_faulty_memory_stores_nothing(project):
    entry = {"completed": {"singer_state": {"a": 1}}, "meltano_dagster": {"format": 1, "memory": 7}}
    path = project.write("export.json", json.dumps({"one": entry}))
    assert "is not valid" in project.cli("state", "import", path, ok=False).stderr
    assert project.inline("state", "list") == ""
