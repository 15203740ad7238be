"""Each remedy that a refusal prints ends it, with the run's environment, state ID and mappings."""

import json
import re
import shlex
import sys

import pytest

from tests.support.environment import SUPPORT

pytestmark = pytest.mark.slow

COLUMNS = {"id": {"type": "integer"}, "age": {"type": ["integer", "null"]}}
USERS = {"rows": [{"id": n, "age": n} for n in range(1, 9)], "columns": COLUMNS}


def dropped_table(shop):
    shop.sql("DROP TABLE raw.users")


def dropped_table_with_no_catalog(shop):
    shop.tap["capabilities"] = ["state"]
    shop.sql("DROP TABLE raw.users")


def other_schema(shop):
    shop.config["default_target_schema"] = "landing"


def other_warehouse_out_of_sight(shop):
    shop.config["filepath"] = "other.duckdb"
    shop.annotate(shop.target, look_seconds=0)


def lost_key(shop):
    shop.source(users={**USERS, "keys": ["age"]})


def vanished_column(shop):
    shop.source(users={"rows": 8})


def blocked_stream(shop):
    shop.annotate(shop.tap, new_streams="block")
    shop.source(users=USERS, cards=2)


def earlier_start_date(shop):
    shop.tap["config"]["start_date"] = "2024-01-01"
    shop.save().inline("state", "clear", "--force", "--all")
    shop.inline(*words("run"))
    shop.tap["config"]["start_date"] = "2020-01-01"


def missing_row(shop):
    shop.sql("DELETE FROM raw.users WHERE id = 2")


def deleted_row(shop):
    shop.source(users={**USERS, "rows": USERS["rows"][:-1]})


def most_rows_deleted(shop):
    shop.source(users={**USERS, "rows": USERS["rows"][:2]})


def altered_column(shop):
    columns = COLUMNS | {"city": {"type": ["string", "null"]}}
    shop.source(users={"rows": [*USERS["rows"], {"id": 9, "city": ""}], "columns": columns})


def emptied_column(shop):
    shop.source(users={**USERS, "columns": COLUMNS | {"age": {"type": ["number", "null"]}}})
    shop.inline(*words("run"))


# What happens, the command that then has something to say, and how many remedies it prints.
CASES = [
    (dropped_table, "run", "rows-gone", 2),
    (dropped_table_with_no_catalog, "run", "rows-gone", 1),
    (other_schema, "run", "destination-moved", 2),
    (other_warehouse_out_of_sight, "run", "destination-unseen", 2),
    (lost_key, "run", "key-lost", 1),
    (vanished_column, "run", "source-changed", 1),
    (blocked_stream, "run", "source-changed", 1),
    (earlier_start_date, "run", "filter-widened", 2),
    (altered_column, "run", "column-altered", 1),
    (emptied_column, "run", "column-emptied", 1),
    (missing_row, "verify", "rows-differ", 1),
    (deleted_row, "verify", "rows-deleted", 1),
    (most_rows_deleted, "verify --deleted=remove", "deleted-most", 1),
]


@pytest.fixture
def shop(warehouse):
    """A pair that is loaded in `prod`, under a suffix and through a mapping, and never in `dev`."""
    warehouse.document["environments"].append({"name": "prod"})
    warehouse.source(users=USERS)
    warehouse.add_mappings(mask={"users": {"note": None}})
    script = shlex.join([sys.executable, "-IS", str(SUPPORT / "standins.py")])
    warehouse.write("bin/mapper", f'#!/bin/sh\nexec {script} mapper "$@"\n')
    warehouse.inline(*words("run"))
    return warehouse


def words(command):
    pair = "tap-shop mask target-duckdb"
    if command != "run":
        pair = "tap-shop target-duckdb --mapping mask"
    return f"--environment=prod --log-format=json {command} {pair} --state-id-suffix eu".split()


def problems(result):
    """By its code, the text of each warning and error."""
    records = map(json.loads, result.stderr.splitlines())
    return {each["code"]: each["event"] for each in records if each["level"] != "info"}


@pytest.mark.parametrize(
    ("change", "command", "code", "count", "number"),
    [
        pytest.param(*case, number, id=f"{case[0].__name__}-{number}")
        for case in CASES
        for number in range(case[-1])
    ],
)
def test_a_remedy_leads_to_a_green_run(shop, change, command, code, count, number):
    change(shop)
    found = problems(shop.save().cli(*words(command), ok=None))
    assert code in found, found
    remedies = re.findall("`meltano-dagster (--environment.*?)`", found[code])
    assert len(remedies) >= count
    assert found[code].count("`meltano-dagster ") == len(remedies)

    shop.cli(*shlex.split(remedies[number]))

    assert code not in problems(shop.cli(*words(command)))
    assert shop.inline("state", "list").split() == ["prod:tap-shop-to-target-duckdb:eu"]


def test_resync_and_verify_take_a_pair_as_run_does_beside_a_mapping_that_nothing_uses(warehouse):
    warehouse.add_mappings(unused={"users": {"note": None}})
    warehouse.run()
    warehouse.cli("resync", "tap-shop", warehouse.name, "users")
    assert list(warehouse.verify()) == ["users", "orders"]


def test_verify_leaves_a_blocked_stream_out_as_a_load_does(warehouse):
    warehouse.annotate(warehouse.tap, new_streams="block")
    warehouse.run()
    warehouse.source(users=3, orders=5, cards=2)
    assert list(warehouse.verify()) == ["users", "orders"]


def test_each_of_several_refusals_is_a_record_with_its_own_code(shop):
    shop.source(users=USERS, cards=2)
    shop.inline(*words("run"))
    shop.sql("DROP TABLE raw.cards")
    shop.source(users={**USERS, "keys": ["age"]}, cards=2)

    found = problems(shop.cli(*words("run"), ok=False))

    assert {"rows-gone", "key-lost"} <= found.keys()
    assert "cards" not in found["key-lost"]
