"""Before a load, a stream that resumes has its earlier rows at the destination."""

import json
import re
import shlex

import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import failure, materialize, materialized, pasted
from tests.support.environment import SUPPORT
from tests.support.marks import further

pytestmark = pytest.mark.slow


def on(*kinds):
    return pytest.mark.parametrize("warehouse", kinds, indirect=True)


def follow_remedy(project, output):
    project.cli(*shlex.split(re.search("`meltano-dagster (.*?)`", output)[1]))


@on("duckdb", further("sqlite"), "postgres")
def test_a_dropped_or_emptied_table_holds_its_stream_back_until_it_is_resynced(warehouse):
    warehouse.source(users=3, orders=5, items=2, rates={"rows": 2, "is_whole": True}, none=0)
    warehouse.run()
    for change in ("DROP TABLE {}users", "DELETE FROM {}orders", "DROP TABLE {}rates"):
        warehouse.sql(change.format(warehouse.schema))
    warehouse.source(users=4, orders=6, items=3, rates={"rows": 2, "is_whole": True}, none=0)

    output = warehouse.run(ok=False)

    assert re.search(r"users: \S*users does not exist", output)
    assert re.search(r"orders: \S*orders is empty", output)
    assert f"resync tap-shop {warehouse.name} orders users`" in output
    assert [warehouse.count(table) for table in ("items", "rates", "orders")] == [3, 2, 0]
    assert warehouse.offsets() == {"users": 3, "orders": 5, "items": 3, "rates": None, "none": 0}
    follow_remedy(warehouse, output)
    assert [warehouse.count(table) for table in ("users", "orders")] == [4, 6]


def test_another_schema_stops_each_stream_until_it_is_loaded_there(warehouse):
    warehouse.run()
    warehouse.config["default_target_schema"] = "landing"
    output = warehouse.run(ok=False)
    assert re.search(
        r"last loaded into dev\.raw\.\w+, and is now set to load into dev\.landing", output
    )

    warehouse.cli("resync", "tap-shop", warehouse.name, "users")
    assert "resync tap-shop target-duckdb orders`" in warehouse.run(ok=False)
    warehouse.source(users=4, orders=5)
    warehouse.run("--full-refresh")

    warehouse.config["default_target_schema"] = "raw"
    assert "Resuming from the state that these settings last had" in warehouse.run()
    assert warehouse.count("users") == 4


@on("pipelinewise")
def test_a_renamed_host_goes_on_since_the_tables_are_there(warehouse):
    warehouse.run()
    warehouse.config["host"] = "localhost"
    warehouse.source(users=4, orders=5)
    assert "resync" not in warehouse.run()
    assert warehouse.count("users") == 4


def test_a_load_that_saves_no_state_does_not_hide_that_a_table_was_dropped(warehouse):
    warehouse.run()
    warehouse.sql("DROP TABLE raw.users")
    for rows in (1, 3):
        warehouse.source(users=rows, orders=5)
        warehouse.run("--full-refresh", "--no-state-update")
        output = warehouse.run(ok=rows == 3)
        assert ("users: dev.raw.users lacks 2 of the 3 rows" in output) is (rows == 1)


def test_under_state_that_no_look_came_with_a_missing_table_is_loaded_again(warehouse):
    warehouse.source(orders=5)
    warehouse.save().cli("el", "tap-shop", warehouse.name)
    marks = {"users": {"offset": 2}, "orders": {"offset": 5}, "void": {"offset": 1}}
    state = json.dumps({"singer_state": {"bookmarks": marks}})
    warehouse.cli("state", "set", "--force", warehouse.state_id, state)
    warehouse.source(users=3, orders=5, void=0)

    output = warehouse.run()

    assert re.search(r"warning.*have no table.*\n.*users: dev\.raw\.users does not exist", output)
    assert warehouse.count("users") == 3
    assert warehouse.tap_calls()[-1]["state"] == {"bookmarks": {"orders": {"offset": 5}}}
    assert warehouse.offsets() == {"users": 3, "orders": 5, "void": 0}
    # No table that has only been seen empty has lost rows at a new address.
    warehouse.config["filepath"] = (warehouse.root / "dev.duckdb").as_posix()
    assert "resync" not in warehouse.run()


def test_a_table_that_may_have_another_name_is_not_loaded_twice(warehouse):
    warehouse.config["primary_key_required"] = False
    users = {"rows": 3, "keys": [], "id": "db-public-users", "listed_as": "users"}
    warehouse.source(public_users=users)
    warehouse.save().cli("el", "tap-shop", warehouse.name)
    state = json.dumps({"singer_state": {"bookmarks": {"db-public-users": {"offset": 3}}}})
    warehouse.cli("state", "set", "--force", warehouse.state_id, state)
    warehouse.run()
    assert warehouse.count("public_users") == 3


def test_a_bookmark_that_may_be_no_streams_only_warns_of_its_table(warehouse):
    warehouse.tap["capabilities"] = ["state"]
    state = {"bookmarks": {"account": {"offset": 1}, "users": {"offset": 2}}}
    stored = json.dumps({"singer_state": state})
    warehouse.save().cli("state", "set", "--force", warehouse.state_id, stored)
    assert "seem to have no table" in warehouse.run()
    assert warehouse.tap_calls()[-1]["state"] == state


def test_a_state_that_is_moved_still_knows_its_tables_and_columns(warehouse):
    warehouse.annotate(warehouse.tap, new_columns="block")
    warehouse.run()
    warehouse.cli("state", "move", "--force", warehouse.state_id, f"{warehouse.state_id}:new")
    warehouse.sql("DELETE FROM raw.users")
    warehouse.source(users=3, orders={"rows": 5, "columns": {"id": {}, "card": {}}})
    output = warehouse.run("--state-id-suffix=new", ok=False)
    assert "dev.raw.users is empty" in output
    assert "`card` is new, and is left out" in output


def test_tables_may_be_emptied_on_purpose(warehouse):
    warehouse.run()
    warehouse.sql("DELETE FROM raw.users; DROP TABLE raw.orders")
    warehouse.annotate(warehouse.target, emptied_tables=True)
    warehouse.source(users=4, orders=5)
    assert "resync" not in warehouse.run()
    assert warehouse.count("users") == 1


def test_a_table_that_the_source_emptied_stops_nothing(warehouse):
    warehouse.config["hard_delete"] = True
    rows = [{"id": 1}, {"id": 1, "_sdc_deleted_at": "2024-01-01T00:00:00Z"}]
    for sent in (1, 2, 2):
        warehouse.source(users={"rows": rows[:sent]})
        warehouse.run()
    assert warehouse.count("users") == 0


def test_a_tap_that_takes_no_state_is_never_stopped(warehouse):
    warehouse.tap["capabilities"].remove("state")
    warehouse.run()
    warehouse.sql("DROP TABLE raw.users")
    warehouse.run()
    assert warehouse.count("users") == 3


@pytest.mark.parametrize("capabilities", [["discover", "catalog", "state"], ["state"]])
def test_a_stream_is_found_under_the_name_that_it_is_sent_under(warehouse, capabilities):
    warehouse.tap["capabilities"] = capabilities
    warehouse.source(users={"rows": 3, "id": "crm.people"} if len(capabilities) > 1 else 3)
    assert "raw.users (3 rows" in warehouse.run()
    warehouse.sql("DROP TABLE raw.users")
    output = warehouse.run(ok=False)
    assert "dev.raw.users does not exist" in output
    assert ("--full-refresh" in output) is ("catalog" not in capabilities)


def test_a_child_that_resumes_from_its_parent_needs_its_table_too(warehouse):
    source = SUPPORT / "sdk_tap.py"
    warehouse.write("bin/tap", f"#!/usr/bin/env python\n{source.read_text()}")
    warehouse.tap.update(name="tap-tracker", pip_url="singer-sdk==0.54.9")
    warehouse.config["primary_key_required"] = False
    warehouse.save().write("source.json", "2")
    warehouse.cli("run", "tap-tracker", warehouse.name)
    warehouse.sql("DROP TABLE raw.notes")

    output = warehouse.cli("run", "tap-tracker", warehouse.name, ok=False).stderr

    follow_remedy(warehouse, output)
    assert warehouse.count("notes") == 2

    warehouse.cli("run", "tap-tracker", warehouse.name)
    # The same state with no record of where it loaded, as Meltano leaves it.
    state = warehouse.cli("state", "get", f"dev:tap-tracker-to-{warehouse.name}").stdout
    warehouse.cli("state", "set", "--force", f"dev:tap-tracker-to-{warehouse.name}:old", state)
    warehouse.sql("DROP TABLE raw.notes")
    issues = warehouse.count("issues")
    output = warehouse.cli("run", "--state-id-suffix=old", "tap-tracker", warehouse.name).stderr
    # The child may never have had a row, and its parent's rows would be loaded twice.
    assert re.search(r"seem to have no table.*\n.*notes: dev\.raw\.notes does not exist", output)
    assert warehouse.count("issues") == issues
    output = warehouse.cli("run", "--state-id-suffix=old", "tap-tracker", warehouse.name).stderr
    assert "no table" not in output


def test_a_warehouse_that_has_moved_out_of_sight_waits_for_a_word(project):
    project.target["name"] = "target-snowflake"
    project.target["config"] |= {"account": "old", "database": "shop", "password": "s3cret-word"}
    run = ("run", "tap-shop", "target-snowflake")
    project.save().cli(*run)
    project.target["config"]["password"] = "other-s3cret"
    project.save().cli(*run)

    project.target["config"]["account"] = "new"
    # A load that saves no state does not vouch for the new destination.
    project.save().cli(*run, "--no-state-update", "--accept-destination")
    output = project.cli(*run, ok=False).stderr
    assert "last loaded into old/shop, and is now set to load into new/shop" in output
    assert "resync tap-shop target-snowflake" in output
    project.cli(*run, "--accept-destination")
    project.cli(*run)


def test_in_dagster_an_asset_tells_of_its_table_and_a_deleted_warehouse_fails(warehouse):
    warehouse.save().cli("prepare")
    defs = build_meltano_definitions(warehouse.root)
    users = materialized(materialize(defs))["target-duckdb/tap-shop/users"]
    assert (users["dagster/row_count"], users["dagster/table_name"]) == (3, "dev.raw.users")
    assert users["meltano/verified"] is True

    (warehouse.root / "dev.duckdb").unlink()
    result = materialize(defs, ok=False)
    remedy = pasted(failure(result))["resources"]["meltano"]["config"]
    assert remedy == {"environment": "dev", "resync": {"tap-shop": ["orders", "users"]}}
    assert materialized(result) == {}

    materialize(defs, **remedy)
    assert warehouse.count("orders") == 5


def test_dagster_materializes_the_streams_that_lost_no_rows(warehouse):
    # target-duckdb takes the first row of a stream that is all text for a header.
    texts = {"columns": {"id": {"type": "string"}}, "rows": [{"id": "a", "note": "b"}]}
    warehouse.source(users=3, texts=texts)
    warehouse.save().cli("prepare")
    result = materialize(build_meltano_definitions(warehouse.root), ok=False)
    assert "1 of 1 keys is missing" in failure(result)
    assert list(materialized(result)) == ["target-duckdb/tap-shop/users"]
