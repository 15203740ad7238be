"""After a load, some rows are compared whole, and what the loader made of them is reported."""

import re

import pytest

pytestmark = pytest.mark.slow


def on(*kinds):
    return pytest.mark.parametrize("replica", kinds, indirect=True)


@on("duckdb")
def test_altered_columns_are_reported_by_name_and_kind_until_accepted(replica):
    replica.source.query(
        "CREATE TABLE orders (id int PRIMARY KEY, total numeric(20, 4), memo text, plain numeric); "
        "INSERT INTO orders VALUES (1, 1234567890123456.7891, '', 1.5), (2, 1, 'x', 2)"
    )
    first = replica.replicate("INCREMENTAL", key="id").run()
    later = replica.run()  # It sends only the second row, which is stored as it is.

    for output in (first, later):
        assert "`total` has values rounded to its type" in output
        assert "`memo` has NULL for empty text" in output
        assert "`plain`" not in output
        assert "123456789" not in output
    replica.verify()

    replica.cli("accept", *replica.pair)
    assert "`total`" not in replica.run("--full-refresh")


def test_a_time_that_is_moved_to_the_zone_of_the_warehouse_is_reported(replica):
    replica.source.query(
        "CREATE TABLE orders (id int PRIMARY KEY, at timestamp); "
        "INSERT INTO orders VALUES (1, '2024-07-01 10:00')"
    )
    assert "`at`" not in replica.run()
    replica.sql(f"ALTER DATABASE {replica.database.name} SET timezone = 'Europe/Berlin'")
    assert "`at` has times moved to the session's time zone" in replica.run()
    assert "Accepting what the loader makes" in replica.run("--accept-changes")
    assert "`at`" not in replica.run()


@on("pipelinewise")
def test_updates_that_a_rule_swallows_leave_the_stream_unverified(replica):
    replica.source.query(
        "CREATE TABLE users (id int PRIMARY KEY, name text, age int); "
        "INSERT INTO users VALUES (1, 'Ann', 1), (2, 'Bob', 2)"
    )
    assert "raw.users (2 rows). Checked: all keys and values of the rows sent." in replica.run()
    replica.sql("CREATE RULE swallow AS ON UPDATE TO raw.users DO INSTEAD NOTHING")
    replica.source.query("UPDATE users SET name = 'Zelda' WHERE id = 1")

    output = replica.run()

    assert re.search(r"Not verified: public-users \(1 of 2 rows .* in `name`\)", output)
    assert "public-users --repair`" in output
    assert "Zelda" not in output


def test_the_summary_says_how_much_was_checked(warehouse):
    warehouse.config["primary_key_required"] = False
    warehouse.source(few=200, more=201, many=10_001, events={"keys": [], "rows": 3})
    output = warehouse.run()
    assert re.findall(r"raw\.(\w+) \([\d,]+ rows\)\. Checked: (.*)\.", output) == [
        ("few", "all keys and values of the rows sent"),
        ("more", "all keys, and a sample of the values, of the rows sent"),
        ("many", "a sample of the keys and values of the rows sent"),
        ("events", "the number of rows"),
    ]


def test_keys_that_the_loader_joins_into_one_are_blamed_on_that(warehouse):
    columns = {"a": {"type": "string"}, "b": {"type": "string"}, "n": {"type": "integer"}}
    rows = [{"a": "x,y", "b": "z", "n": 1}, {"a": "x", "b": "y,z", "n": 2}]
    warehouse.source(pairs={"columns": columns, "keys": ["a", "b"], "rows": rows})
    output = warehouse.run(ok=False)
    assert "joins the parts of a key with commas" in output
    assert "duckdb==" not in output


def test_a_column_that_the_loader_has_replaced_holds_its_stream_back_until_a_resync(mysql_replica):
    replica, source = mysql_replica, mysql_replica.source
    users, orders = (f"{source.name}-{table}" for table in ("users", "orders"))
    for table in ("users", "orders"):
        source.query(f"CREATE TABLE {table} (id int PRIMARY KEY, points int)")
        source.query(f"INSERT INTO {table} SELECT seq, seq FROM seq_1_to_100")
    replica.replicate("INCREMENTAL", key="id").run()
    source.query("ALTER TABLE users MODIFY points bigint")

    assert re.search(f"Not verified: {users} .*`points`", replica.run())

    source.query("INSERT INTO orders VALUES (101, 1)")
    source.query("DELETE FROM users WHERE id = 1")
    output = replica.run(ok=False)
    assert f"resync {' '.join(replica.pair)} {users}`" in output
    assert replica.bookmarks()[orders]["replication_key_value"] == 101

    replica.cli("resync", *replica.pair, users)
    assert replica.sql("SELECT count(points) FROM raw.users") == [(99,)]
    assert "Not verified" not in replica.run()
