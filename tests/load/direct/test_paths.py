"""Which path each stream takes, and what a copy leaves out."""

import json
import re

import pytest

from tests.support.large_tables import ROWS, create_large, is_copied

pytestmark = pytest.mark.slow


def _paths(replica):
    lines = re.findall(r"public-(\w+) -> \S+ \((.*)\)", replica.run("--dry-run"))
    return {name: path.removeprefix("through the plugins: ") for name, path in lines}


def test_a_dry_run_says_which_path_each_stream_takes_and_why(replica):
    source = replica.source
    for name in ("plain", "mapped", "retyped", "rekeyed", "parent"):
        create_large(source, name)
    create_large(source, "small", 4999)
    create_large(source, "keyless", key="")
    create_large(source, "odd", more=", wait interval")
    create_large(source, "odd_left_out", more=", wait interval")
    create_large(source, "nested", more=", extra jsonb")
    source.query("CREATE TABLE child () INHERITS (parent); CREATE VIEW seen AS TABLE plain")
    source.query(
        "CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY HASH (id); CREATE SCHEMA other; "
        "CREATE TABLE other.part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0); "
        f"INSERT INTO parts SELECT generate_series(1, {ROWS})"
    )
    replica.config["stream_maps"] = {"*-map?ed": {"note": None}}
    replica.tap["schema"] = {"public-retyped": {"note": {"type": ["string", "null"]}}}
    replica.tap["metadata"]["public-rekeyed"] = {"table-key-properties": ["note"]}
    replica.tap["metadata"]["public-seen"] = {"table-key-properties": ["id"]}
    replica.tap["select"] = ["*.*", "!*-child.*", "!*-odd_left_out.wait", "!*-nested.extra.email"]

    assert _paths(replica) == {
        **dict.fromkeys(["plain", "odd_left_out", "parts"], "direct copy"),
        **dict.fromkeys(
            ["rekeyed", "seen", "parent"], "its key is not a primary key at the source"
        ),
        "small": "fewer than 5,000 rows wait",
        "keyless": "it has no key",
        "odd": "its column 'wait' is of the type interval",
        "mapped": "a stream map touches it",
        "retyped": "the extractor's `schema` overrides its columns",
        "nested": "`select` excludes something that the extractor sends all the same",
    }


def test_a_setting_that_is_not_known_to_be_safe_rules_the_copy_out(replica):
    create_large(replica.source)
    replica.tap["config"]["max_record_count"] = 10**6
    assert "has the setting `max_record_count`" in _paths(replica)["orders"]

    replica.tap["config"]["max_record_count"] = None
    replica.config.update(flattening_enabled=True, flattening_max_depth=1)
    assert "has the setting `flattening_enabled`" in _paths(replica)["orders"]


def test_a_copy_heeds_exclusions_clauses_and_blocked_columns(replica):
    source = replica.source
    create_large(source, rows=12_000, more=", email text DEFAULT 'ann@example.com'")
    create_large(source, "either", 5100)
    create_large(source, "small", 3)
    replica.replicate("INCREMENTAL", key="updated_at")
    replica.annotate(replica.tap, new_columns="block")
    replica.tap["select"] = ["*.*", "!public-orders.email"]
    replica.tap["config"]["stream_options"] = {
        "public-orders": {"custom_where_clauses": ["id % 2 = 0", "note NOT LIKE 'x\\:y%'"]},
        "public-either": {"custom_where_clauses": ["id > 50 OR id = 1"]},
    }
    output = replica.run()

    assert "Copied directly: public-orders." in output
    assert "Through the plugins: public-small (fewer than 5,000 rows wait)." in output
    assert "public-either (one of its `custom_where_clauses` has an OR outside brackets)" in output
    assert replica.sql("SELECT count(*), sum(id % 2) FROM raw.orders") == [(6000, 0)]
    assert replica.count("either") == 5051

    replica.sql("CREATE VIEW raw.notes AS SELECT note FROM raw.orders")
    source.query(
        "ALTER TABLE orders ADD ssn text DEFAULT '078-05-1120'; UPDATE orders SET note = 'new'"
    )
    replica.save()
    resync = replica.cli("--log-format=json", "resync", *replica.pair, "public-orders")
    summary = json.loads(resync.stderr.splitlines()[-1])

    [orders] = [each for each in summary["streams"] if each["stream"] == "public-orders"]
    assert (orders["rows"], orders["direct_copy"]) == (6000, True)
    assert orders["verification"]["is_verified"]
    assert replica.sql("SELECT note, count(*) FROM raw.notes GROUP BY 1") == [("new", 6000)]
    [(row,)] = replica.sql("SELECT to_json(orders) FROM raw.orders LIMIT 1")
    assert not row.keys() & {"email", "ssn"}


def test_a_stream_that_no_map_touches_is_copied_beside_one_that_is_masked(replica):
    source = replica.source
    for name in ("orders", "users"):
        create_large(source, name, more=", k integer")  # The copy's own SQL has a `k` too.
    for setting in (
        "client_encoding = LATIN1",
        "datestyle = YMD",
        "standard_conforming_strings = 0",
    ):
        source.query(f"ALTER DATABASE {source.name} SET {setting}")
    replica.sql(f"ALTER DATABASE {replica.database.name} SET datestyle = German")
    source.query("UPDATE orders SET note = 'Groß' WHERE id > 5000")
    replica.with_mapping({"public-users": {"note": "md5(note)"}})
    output = replica.run()

    assert "Copied directly: public-orders." in output
    assert "Through the plugins: public-users (a stream map touches it)." in output
    assert "not compared" not in output
    assert is_copied(replica, "orders")
    notes = "SELECT note FROM {}users"
    assert set(replica.sql(notes.format("raw."))).isdisjoint(source.query(notes.format("")))
