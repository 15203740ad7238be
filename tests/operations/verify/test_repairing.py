"""`verify --repair` sends the loader just the rows that are missing or different."""

import os
from hashlib import md5
from random import Random

import pytest

from tests.support.awkward_keys import AWKWARD
from tests.support.awkward_tables import damage, draw_table
from tests.support.marks import further
from tests.support.project import wait_until

pytestmark = pytest.mark.slow

FIRST_SEED = int(os.environ.get("VALUES_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("VALUES_ROUNDS", "1")))


def on(*kinds):
    return pytest.mark.parametrize("warehouse", kinds, indirect=True)


def notes(*texts):
    return {"rows": [{"id": number, "note": text} for number, text in enumerate(texts, 1)]}


@pytest.mark.seeded
@pytest.mark.parametrize("seed", SEEDS)
@on(further("postgres"), "duckdb", further("pipelinewise"))
def test_drawn_tables_raise_no_alarm_and_just_their_damage_is_found_and_mended(warehouse, seed):
    random = Random(seed)
    streams = {f"t{number}": draw_table(random) for number in range(6)}
    if hasattr(warehouse, "database"):
        zone = random.choice(["Europe/Berlin", "America/St_Johns", "UTC"])
        warehouse.sql(f"ALTER DATABASE {warehouse.database.name} SET timezone = '{zone}'")
    warehouse.config.update(primary_key_required=False, use_copy=seed % 2 == 1)
    warehouse.source(streams, keyless=draw_table(random) | {"keys": []})
    assert "Not verified" not in warehouse.run()
    expected = {name: damage(random, warehouse, name, each) for name, each in streams.items()}

    found = warehouse.verify(ok=False)

    assert {n: {field: found[n][field] for field in its} for n, its in expected.items()} == expected

    mended = warehouse.verify("--repair", "--deleted=remove")

    for name, its in expected.items():
        wrong = len(its["missing_keys"]) + len(its["different_keys"])
        assert (mended[name]["repaired"], mended[name]["removed"]) == (
            wrong,
            len(its["deleted_keys"]),
        )
        assert warehouse.count(name) == 30


@on(further("sqlite"), "postgres")
def test_rows_are_mended_and_removed_by_each_kind_of_key(warehouse):
    keyed = {name: each for name, each in AWKWARD.items() if name != "events"}
    warehouse.source(keyed)
    warehouse.run()
    for table in keyed:
        warehouse.sql(f"UPDATE {warehouse.schema}{table} SET note = 'wrong'")
    warehouse.source({name: {**each, "rows": each["rows"][1:]} for name, each in keyed.items()})

    mended = warehouse.verify("--repair", "--deleted=remove")

    for table, each in mended.items():
        left = warehouse.sql(f"SELECT note FROM {warehouse.schema}{table}")
        assert (each["repaired"], each["removed"]) == (len(left), 1), table
        assert {note for (note,) in left} <= {"kept", "", "again"}


@on("postgres")
def test_it_sends_no_other_row_and_leaves_state_alone(warehouse):
    activate = {"message": {"type": "ACTIVATE_VERSION", "version": 1}}
    users = notes("a", "b", "c") | {"fields": {"version": 1}}
    users["rows"].append(activate)
    warehouse.config["hard_delete"] = True
    warehouse.source(users=users)
    warehouse.run()
    warehouse.sql("UPDATE raw.users SET note = 'x' WHERE id = 2")
    written = "SELECT id, xmin::text FROM raw.users WHERE id <> 2 ORDER BY id"
    before, state = warehouse.sql(written), warehouse.state(warehouse.state_id)
    activate["message"]["version"] = 2
    warehouse.source(users=users | {"fields": {"version": 2}}, orders=2)

    mended = warehouse.verify("--repair")

    assert {name: each["repaired"] for name, each in mended.items()} == {"users": 1, "orders": 2}
    assert warehouse.sql("SELECT note FROM raw.users ORDER BY id") == [("a",), ("b",), ("c",)]
    assert warehouse.sql(written) == before
    assert warehouse.state(warehouse.state_id) == state


@on("sqlite")
def test_the_loaders_own_maps_are_followed_and_a_random_column_is_left_out(warehouse):
    maps = {"__filter__": "id > 1", "note": "note.upper()", "luck": "int(id + randint(10**9))"}
    warehouse.config["stream_maps"] = {"users": {"__alias__": "people", **maps}}
    warehouse.source(users=notes("a", "b", "c"))
    assert "Not verified" not in warehouse.run()
    warehouse.sql("UPDATE people SET note = 'c' WHERE id = 3")

    mended = warehouse.verify("--repair")["users"]

    assert (mended["repaired"], list(mended["left_out"])) == (1, ["luck"])
    assert warehouse.sql("SELECT note FROM people ORDER BY id") == [("B",), ("C",)]


def test_rows_are_mended_as_the_mappings_leave_them(warehouse, published):
    maps = {"users": {"note": "md5(note)", "name": "fake.name()"}}
    config = {"stream_maps": maps, "faker_config": {"locale": "en_US"}}
    mapper = published.document["plugins"]["mappers"][0]
    mapper = {**mapper, "mappings": [{"name": "mask", "config": config}]}
    warehouse.document["plugins"]["mappers"] = [mapper]
    columns = {"id": {"type": "integer"}, "name": {"type": "string"}}
    rows = [{"id": key, "name": "Ann", "note": "secret"} for key in (1, 2)]
    warehouse.source(users={"columns": columns, "rows": rows})
    warehouse.save().cli("run", "tap-shop", "mask", warehouse.name)
    warehouse.sql("UPDATE raw.users SET note = NULL WHERE id = 2")

    mended = warehouse.verify("--repair", "--mapping=mask")["users"]

    assert (mended["repaired"], list(mended["left_out"])) == (1, ["name"])
    assert warehouse.sql("SELECT DISTINCT note FROM raw.users") == [(md5(b"secret").hexdigest(),)]


def test_the_next_load_goes_on_after_a_lost_table_is_repaired_or_its_newest_rows_removed(warehouse):
    warehouse.source(users=10, orders=5)
    warehouse.run()
    warehouse.source(users=12, orders=5)
    warehouse.run()
    warehouse.sql("DROP TABLE raw.orders")
    assert "[rows-gone]" in warehouse.run(ok=False)
    warehouse.source(users=10, orders=5)

    mended = warehouse.verify("--repair", "--deleted=remove")

    assert (mended["orders"]["repaired"], mended["users"]["removed"]) == (5, 2)
    assert "warning" not in warehouse.run()


@on("sqlite")
def test_a_repair_that_does_not_hold_fails(warehouse):
    warehouse.source(users=notes("a", "lost"))
    warehouse.run()
    warehouse.sql("DELETE FROM users")
    warehouse.lose_rows("users")
    left = warehouse.verify("--repair", ok=False)["users"]
    assert (left["repaired"], left["missing_keys"]) == (1, [["2"]])


@on("sqlite")
def test_what_a_repair_would_harm_is_refused(warehouse):
    warehouse.source(users=3, events={"keys": [], "rows": 3})
    warehouse.run()
    warehouse.sql("DELETE FROM users WHERE id = 1")
    warehouse.sql("DELETE FROM events WHERE id = 1")
    warehouse.config["load_method"] = "overwrite"

    result = warehouse.save().cli("verify", "tap-shop", warehouse.name, "--repair", ok=False)

    assert "replaces the table" in result.stderr
    assert "has no key" in result.stderr
    assert (warehouse.count("users"), warehouse.count("events")) == (2, 2)


def test_it_takes_the_lock_of_the_state_id(warehouse):
    warehouse.run()
    warehouse.tap["config"]["hold_after"] = "users"
    pair = ("tap-shop", warehouse.name)
    with warehouse.save().started("verify", *pair, "--repair") as repair:
        wait_until(lambda: len(warehouse.tap_calls()) == 2)
        assert "is in use by" in warehouse.cli("run", *pair, ok=False).stderr
        repair.terminate()
