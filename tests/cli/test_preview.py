"""`preview` shows a stream's first rows as a loader would get them, and leaves no trace."""

import hashlib
import json
from decimal import Decimal

import pytest

from tests.settings.test_rotation import Api
from tests.support.personal_data import EMAIL, set_source, stream, users
from tests.support.terminal import in_terminal
from tests.support.unruly import PAIR, assert_nothing_survives, rewrite

PREVIEW = ("preview", "tap-shop")
# Each stream that is selected has as many rows as its name's entry says, or never ends.
ENDLESS = """
from itertools import count
chosen = option("--catalog")
for name, size in json.loads(Path("source.json").read_text()).items():
    if chosen and not any(s["selected"] and s["stream"] == name for s in chosen["streams"]):
        continue
    emit({"type": "SCHEMA", "stream": name, "schema": {}, "key_properties": ["id"]})
    for number in range(size["rows"]) if size["rows"] is not None else count():
        record(number, name)
    if size.get("hangs"):
        forever()
"""


def rows(project, *arguments, extractor="tap-shop", **options):
    result = project.cli("preview", extractor, *arguments, "--format=json", **options)
    return json.loads(result.stdout, parse_float=Decimal)


def counts(found):
    return {name: len(records) for name, records in found.items()}


def test_it_needs_no_loader_and_stores_nothing(project):
    del project.document["plugins"]["loaders"]
    project.source(users=3, orders=30, empty=0)
    found = rows(project.save())
    assert counts(found) == {"users": 3, "orders": 10, "empty": 0}
    assert found["users"][0] == {"id": 1, "email": "user1@example.com"}
    assert counts(rows(project, "o*", "--limit=2")) == {"orders": 2}
    assert not [path for path in project.root.glob(".meltano/**/*") if path.is_file()]


def test_it_reads_from_the_start_and_leaves_the_state_and_the_status_alone(project):
    project.cli(*PAIR)
    stored = [("state", "export"), ("logs", "list"), ("status", "--format=json")]
    before = [project.inline(*words) for words in stored]
    project.source(users=4, orders=5)
    assert counts(rows(project)) == {"users": 4, "orders": 5}
    assert [project.inline(*words) for words in stored] == before


@pytest.mark.parametrize("named", [(), ("--loader=target-files",)])
def test_it_hides_what_only_the_loaders_own_maps_mask(project, named):
    project.target["config"]["stream_maps"] = {
        "users": {"email": "md5(email)"},
        "staff": {"__filter__": "id > 1"},
    }
    project.source(users=1, orders=1, staff=1)
    found = rows(project.save(), *named)
    assert found["staff"] == [{"id": "*****", "email": "*****"}]
    assert found["users"][0] == {"id": 1, "email": "*****"}
    assert found["orders"][0] == {"id": 1, "email": "user1@example.com"}


def test_with_no_pair_the_maps_of_any_loader_count(project):
    other = project.loader("target-other")
    other["config"]["stream_maps"] = {"users": {"email": None}}
    project.document["plugins"]["loaders"].append(other)
    assert rows(project.save(), "users")["users"][0] == {"id": 1, "email": "*****"}


def test_it_waits_for_no_stream_that_goes_on(project):
    long, hanging = {"rows": None}, {"rows": 12, "hangs": True}
    project.source(small=2, first=long, second=hanging, third=long, last=3)
    rewrite(project, "tap", ENDLESS)
    found = rows(project)
    assert counts(found) == {"small": 2, "first": 10, "second": 10, "third": 10, "last": 3}
    assert [row["id"] for row in found["third"]] == list(range(10))
    assert_nothing_survives(project)


def test_streams_that_end_soon_cost_no_further_start(project):
    project.source({f"stream_{number}": 15 for number in range(5)})
    assert set(counts(rows(project)).values()) == {10}
    assert len(project.tap_calls()) == 1


def test_a_tap_that_cannot_skip_is_waited_for_only_if_a_stream_is_named(project):
    project.tap["capabilities"] = []
    project.save().source(small=2, large=500, endless={"rows": None}, never=1)
    rewrite(project, "tap", ENDLESS)
    assert counts(rows(project, "large")) == {"large": 10}
    result = project.cli(*PREVIEW, "--format=json")
    assert counts(json.loads(result.stdout)) == {"small": 2, "large": 10, "endless": 10}
    assert "[preview-incomplete]" in result.stderr


def test_a_stream_that_is_sent_under_another_name(project):
    set_source(project, {"db-shop-users": ("shop-users", users())}, **{"db-shop-users": users()})
    assert counts(rows(project, "db-shop-users", "--limit=1")) == {"shop-users": 1}


def test_what_is_excluded_or_blocked_is_not_shown(project):
    project.tap["select"] = ["*.*", "!users.ssn"]
    project.tap["annotations"] = {"dagster": {"new_columns": "block", "new_streams": "block"}}
    set_source(project, users=users(profile=None))
    project.save().cli(*PAIR)
    set_source(project, users=users(profile=None, card="4111"), staff=users())
    result = project.cli(*PREVIEW, "--format=json")
    assert json.loads(result.stdout) == {"users": [{"id": 1, "email_address": EMAIL}]}
    assert "`meltano-dagster accept tap-shop target-files`" in result.stderr
    assert "is left out" in project.cli(*PAIR).stderr


def test_a_stream_that_is_unknown_gets_a_hint(project):
    assert "Did you mean 'users'?" in project.cli(*PREVIEW, "userz", ok=False).stderr
    assert "`--loader target-files`" in project.cli(*PREVIEW, "target-files", ok=False).stderr


def test_a_secret_in_a_row_is_hidden(project):
    project.tap["config"]["password"] = "Zebra42Quokka"
    set_source(project.save(), users=stream(note="made with Zebra42Quokka"))
    assert rows(project)["users"] == [{"id": 1, "note": "made with *****"}]


def test_mappings_that_the_pairs_disagree_on_must_be_chosen(project):
    project.document["plugins"]["loaders"].append(project.loader("target-other"))
    project.add_mappings(mask={"users": {"email": None}})
    tasks = ["tap-shop mask target-files", "tap-shop target-other"]
    project.save(jobs=[{"name": "all", "tasks": tasks}])
    assert "--loader" in project.cli(*PREVIEW, ok=False).stderr
    for option, is_shown in [
        ("--loader=target-files", False),
        ("--loader=target-other", True),
        ("--mapping=mask", False),
        ("--skip-mappings", True),
    ]:
        assert ("email" in rows(project, "users", option)["users"][0]) == is_shown


def test_a_tap_that_fails_has_its_rows_so_far_shown(project):
    project.source(users=3, orders=5, unreached=1)
    project.tap["config"]["fail_in"] = "orders"
    result = project.save().cli(*PREVIEW, "--format=json", ok=False)
    assert "the source broke in orders" in result.stderr
    assert counts(json.loads(result.stdout)) == {"users": 3, "orders": 1}


def test_a_stream_that_is_held_back_fails_only_a_preview_that_wants_it(project):
    set_source(project, orders=stream(total=5), users=users())
    project.cli(*PAIR)
    set_source(project, orders=stream(id=None), users=users())
    assert counts(rows(project, "users")) == {"users": 1}
    assert counts(rows(project, ok=False)) == {"users": 1}


def test_a_rotated_token_is_kept(tmp_path):
    api = Api(tmp_path / "project")
    api.cli("preview", "tap-api")
    api.cli("run", "tap-api", "target-files")
    assert api.given() == [f"alice-{number}" for number in range(4)]


def test_a_wide_stream_fits_a_terminal_and_its_values_stay_text(project):
    columns = {f"column_{number}": "x" * 50 for number in range(4)}
    set_source(project, wide=stream(**columns, odd="a\n\x1b[2Jb", name="Zoë"))
    lines = in_terminal(project, *PREVIEW)
    assert lines[0] == "wide (1 row)"
    assert max(map(len, lines)) <= 80
    assert {*columns, "integer", "string", r'"a\n\u001b[2Jb"', "Zoë"} <= set(
        " ".join(lines).split()
    )
    assert "x" * 50 in project.cli(*PREVIEW).stdout


@pytest.mark.slow
def test_the_example_is_shown_through_its_mapping(example):
    example.document["plugins"]["loaders"][0]["pip_url"] = "target-duckdb ./not-to-be-installed"
    found = rows(example.save(), "--limit=3", extractor="tap-spreadsheets")
    assert counts(found) == {"customers": 3, "products": 3, "orders": 3}
    email = example.lines("data/customers.csv")[1].split(",")[2]
    assert found["customers"][0]["email_hash"] == hashlib.sha256(email.encode()).hexdigest()
    assert "@" not in str(found)

    shown = example.cli("preview", "tap-spreadsheets", "customers", "--loader=target-duckdb").stdout
    assert shown.startswith("customers -> raw.customers (first 10 rows)")

    path = example.root / "data/customers.csv"
    path.write_text(path.read_text().replace("email", "contact", 1))
    assert "@" not in example.cli("preview", "tap-spreadsheets", "customers", ok=False).stdout


@pytest.mark.slow
def test_a_tap_on_the_sdk_can_leave_out_a_stream_that_its_own_maps_match(example):
    [tap] = example.document["plugins"]["extractors"]
    tap["config"]["stream_maps"] = {"orders": {"note": None}, "p*": {"name": "name.upper()"}}
    found = rows(example.save(), "products", "--skip-mappings", extractor="tap-spreadsheets")
    assert list(found) == ["products"]
    assert all(row["name"].isupper() for row in found["products"])


@pytest.mark.slow
def test_a_log_based_stream_is_read_as_a_table_and_its_slot_stays(replica):
    replica.source.query(
        "CREATE TABLE big AS SELECT generate_series(1, 100000) AS id;"
        "CREATE TABLE users (id int PRIMARY KEY, amount numeric(30, 10));"
    )
    replica.capture_changes("public-users").save()
    replica.source.query("INSERT INTO users VALUES (1, 12345678901234567890.0123456789)")
    slots = (
        "SELECT slot_name, confirmed_flush_lsn FROM pg_replication_slots "
        "WHERE database = current_database()"
    )
    before = replica.source.query(slots)

    found = rows(replica, extractor="tap-postgres")

    assert counts(found) == {"public-big": 10, "public-users": 1}
    assert found["public-users"][0]["amount"] == Decimal("12345678901234567890.0123456789")
    assert replica.source.query(slots) == before
