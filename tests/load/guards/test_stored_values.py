"""After a load, some rows are compared whole, and what the loader made of them is reported."""

import re

import pytest

from tests.support.awkward_keys import MOMENT, NUMBER

pytestmark = pytest.mark.slow


def on(*kinds):
    return pytest.mark.parametrize("replica", kinds, indirect=True)


def test_altered_columns_are_reported_by_name_and_kind_until_accepted(warehouse):
    columns = {"id": {"type": "integer"}, "total": NUMBER, "plain": NUMBER}
    rows = ['{"id": 1, "total": 1234567890123456.7891, "note": "", "plain": 1.5}']
    warehouse.source(orders={"columns": columns, "rows": rows})
    first = warehouse.run()
    rows.append({"id": 2, "total": 1, "note": "x", "plain": 2})
    warehouse.source(orders={"columns": columns, "rows": rows})
    later = warehouse.run()  # It sends only the second row, which is stored as it is.

    for output in (first, later):
        assert "`total` has values rounded to its type" in output
        assert "`note` has NULL for empty text" in output
        assert "`plain`" not in output
        assert "123456789" not in output

    warehouse.cli("accept", "tap-shop", warehouse.name)
    assert "`total`" not in warehouse.run("--full-refresh")


def test_what_was_done_to_a_table_before_it_was_compared_is_told_once_and_nothing_more(warehouse):
    columns = {"id": {"type": "integer"}, "city": {"type": ["string", "null"]}}
    rows = [{"id": 1, "note": ""}, {"id": 2, "note": ""}, {"id": 3, "note": "", "city": ""}]

    def load(**counts):
        warehouse.source(
            {name: {"columns": columns, "rows": rows[:n]} for name, n in counts.items()}
        )
        return warehouse.run()

    warehouse.annotate(warehouse.target, look_seconds=0)
    load(old=1)
    warehouse.annotate(warehouse.target)
    warehouse.tap["config"]["fail_after"] = "new"
    warehouse.source(old={"columns": columns, "rows": rows[:1]}, new=1)
    warehouse.run(ok=False)
    del warehouse.tap["config"]["fail_after"]

    told, warned = load(old=2, new=2).split("[column-altered]")
    assert re.search(r"taken as usual:\n.* old: `note` has NULL for empty text", told)
    assert "new: `note`" in warned
    assert "old: `note`" not in warned

    later = load(old=3, new=2)
    assert "old: `city` has NULL for empty text.\n" in later
    assert "taken as usual" not in later


@pytest.mark.parametrize("warehouse", ["postgres"], indirect=True)
def test_a_time_that_is_moved_to_the_zone_of_the_warehouse_is_reported(warehouse):
    columns, rows = (
        {"id": {"type": "integer"}, "at": MOMENT},
        [{"id": 1, "at": "2024-07-01T10:00:00Z"}],
    )
    warehouse.source(orders={"columns": columns, "rows": rows, "is_whole": True})
    assert "`at`" not in warehouse.run()
    warehouse.sql(f"ALTER DATABASE {warehouse.database.name} SET timezone = 'Europe/Berlin'")
    accepting = warehouse.run("--accept-changes").partition("Accepting what the loader makes")[2]
    assert "`at` has times moved to the session's time zone" in accepting
    assert "`at`" not in warehouse.run()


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
