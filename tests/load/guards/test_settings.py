"""A bookmark holds only for the settings that made it, and a sound pipeline just goes on."""

import json
import os
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from meltano_dagster.load.guards import limits
from meltano_dagster.load.resume.settings_switch import KEPT_FOR_SECONDS, switch_to
from meltano_dagster.load.stored.memory import Limits, LoadMemory, SettingsReceipt
from meltano_dagster.plugins.requirements import package_of
from meltano_dagster.singer.state_policy import StoredState
from tests.support.environment import meltano
from tests.support.project import STATE_ID
from tests.support.timed import Timed, where


@pytest.fixture
def timed(project):
    return Timed(project)


def pass_off_as_meltanos(project):
    with closing(sqlite3.connect(project.root / ".meltano/meltano.db")) as database, database:
        database.execute("UPDATE runs SET payload = json_remove(payload, '$.meltano_dagster')")


@pytest.mark.parametrize(
    "trial",
    [
        {"TAP_SHOP_BELOW": "4"},
        {"TAP_SHOP_START_DATE": "2020-01-06"},
        {"TAP_SHOP_STREAM_OPTIONS": json.dumps(where("id > 5"))},
        {"TARGET_FILES_DESTINATION": "out/scratch"},
    ],
    ids=["unknown", "start date", "clause", "destination"],
)
def test_settings_that_come_back_resume_from_their_own_state(timed, trial):
    timed.run()
    timed.add(4, 5, 6)
    timed.run(env=trial)
    assert "earlier settings" in timed.project.cli("state", "get", STATE_ID).stderr

    assert "warning" not in timed.run()
    assert timed.sent() == [3, 4, 5, 6]
    timed.run()
    assert timed.sent() == [6]


def test_a_run_that_saves_nothing_gets_the_earlier_state_too_and_changes_nothing(timed):
    timed.run()
    timed.add(4, 5, 6)
    timed.run(env={"TAP_SHOP_START_DATE": "2020-01-06"})
    for options in (["--no-state-update"], []):
        timed.run(*options)
        assert timed.sent() == [3, 4, 5, 6]


def test_a_refresh_under_other_settings_outdates_the_earlier_state_of_the_same_tables(timed):
    timed.run()
    timed.run("--full-refresh", env={"TARGET_FILES_DESTINATION": "out/scratch"})
    timed.run()
    assert timed.sent() == [3]
    timed.run("--full-refresh", env={"TAP_SHOP_BELOW": "2"})
    timed.run()
    assert timed.sent() == [1, 2, 3]


def test_shards_all_go_back_to_the_earlier_state(timed):
    timed.project.tap["annotations"] = {"dagster": {"shards": 2}}
    timed.run()
    timed.add(4, 5, 6)
    timed.run(env={"TAP_SHOP_START_DATE": "2020-01-06"})
    timed.run()
    for stream in timed.tables:
        assert {row["id"] for row in timed.project.rows(stream)} == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize("wider", [where(), where("id > 1")], ids=["gone", "wider"])
def test_a_wider_filter_holds_its_stream_back_until_a_resync(timed, wider):
    timed.config["stream_options"] = where("id > 2")
    timed.run()
    timed.config["stream_options"] = wider
    for _ in range(2):
        output = timed.run(ok=False)
        assert "[filter-widened]" in output
        assert "`meltano-dagster resync tap-shop target-files users`" in output
        assert (timed.sent(), timed.sent("orders")) == ([], [3])

    timed.project.cli("resync", "tap-shop", "target-files", "users")
    assert 2 in timed.sent()
    assert "warning" not in timed.run()


def test_a_wider_filter_holds_nothing_back_from_a_loader_that_replaces_its_tables(timed):
    timed.project.target["config"]["load_method"] = "overwrite"
    timed.config["stream_options"] = where("id > 2")
    timed.run()
    timed.config["stream_options"] = where()
    assert "warning" not in timed.run()
    assert timed.sent() == [1, 2, 3]


def test_an_earlier_start_date_can_be_accepted(timed):
    timed.config["start_date"] = "2020-01-03"
    timed.run()
    timed.config["start_date"] = "2019-01-01T00:00:00Z"
    assert "`start_date` may let more rows through" in timed.run(ok=False)
    timed.run("--accept-changes")
    timed.run()
    assert timed.sent() == [3]


def test_a_stream_that_a_mapping_dropped_is_held_back_when_it_is_let_through(timed):
    timed.project.add_mappings(quiet={"users": None})
    timed.run(blocks=["quiet"])
    assert "the map that dropped the stream is gone" in timed.run("--skip-mappings", ok=False)


def test_an_extractor_without_a_catalog_is_held_back_whole(project):
    project.tap["capabilities"] = ["state"]
    project.tap["config"]["start_date"] = "2024-01-01"
    project.save().cli("run", "tap-shop", "target-files")
    del project.tap["config"]["start_date"]
    refused = project.save().cli("run", "tap-shop", "target-files", ok=False)
    assert "--full-refresh" in refused.stderr
    project.cli("run", "--full-refresh", "tap-shop", "target-files")
    project.cli("run", "tap-shop", "target-files")


def test_any_other_change_is_said_once_and_reloads_nothing(timed):
    timed.config.update(host="old", page_size=10)
    timed.run()
    timed.config.update(host="new", page_size=500)

    output = timed.run()
    assert "[settings-changed]" in output
    assert "host, page_size" in output
    assert "meltano-dagster resync tap-shop target-files orders users" in output
    assert timed.sent() == [3]
    assert "warning" not in timed.run()


def test_a_new_secret_is_no_change_and_no_digest_depends_on_it(timed):
    for word in ("first-word", "second-word"):
        timed.config.update(password=word, url=f"https://me:{word}@db.test/", api_token=word)
        assert "warning" not in timed.run()
    assert "earlier settings" not in timed.project.cli("state", "get", STATE_ID).stderr


def test_a_start_date_that_is_declared_a_secret_is_left_out_like_any_other(timed):
    timed.project.tap["settings"][0].update(sensitive=True, kind="date_iso8601")
    timed.config["start_date"] = "2019-12-01T00:00:00Z"
    timed.run()
    assert "2019-12-01" not in timed.project.inline("state", "export")


def test_a_start_date_that_moves_on_raises_no_alarm_even_after_a_trial(timed):
    for day in (1, 2):
        timed.config["start_date"] = f"2019-12-0{day}"
        assert "warning" not in timed.run()
    timed.add(4, 5, 6)
    timed.run(env={"TAP_SHOP_START_DATE": "2020-01-06"})
    timed.config["start_date"] = "2019-12-03"
    assert "warning" not in timed.run()
    assert timed.sent() == [3, 4, 5, 6]


def test_a_trial_that_borrows_the_usual_state_leaves_it_for_the_usual_settings(timed):
    timed.run()
    timed.add(4, 5, 6)
    timed.run(env={"TAP_SHOP_BELOW": "5"})
    assert "Resuming from the state" in timed.run(env={"TAP_SHOP_START_DATE": "2020-01-06"})
    assert "warning" not in timed.run()
    assert timed.sent() == [3, 4, 5, 6]


@pytest.mark.parametrize("how", ["meltano", "set", "rollback"])
def test_a_state_that_has_no_receipt_goes_on(timed, how):
    timed.run()
    timed.add(4)
    timed.run(env={"TAP_SHOP_START_DATE": "2020-01-02"})
    if how == "meltano":
        pass_off_as_meltanos(timed.project)
    else:
        state = [timed.project.inline("state", "get", STATE_ID)] if how == "set" else []
        timed.project.inline("state", how, "--force", STATE_ID, *state)
    assert "warning" not in timed.run()
    assert timed.sent() == ([3, 4] if how == "rollback" else [4])


@pytest.mark.slow
def test_turns_with_the_real_meltano_neither_stop_nor_reload(timed):
    project = timed.project
    project.tap["annotations"] = {"dagster": {"lookback": "15m"}}
    for plugin in (project.tap, project.target):
        plugin["executable"] = str(project.root / plugin["executable"])

    def meltanos_turn(*ids):
        timed.add(*ids)
        project.save().write("source.json", json.dumps(timed.tables))
        command = [meltano(), "run", "tap-shop", "target-files"]
        env = {**os.environ, "XDG_STATE_HOME": str(project.root)}
        subprocess.run(command, cwd=project.root, env=env, check=True, capture_output=True)

    timed.config["start_date"] = "2020-01-02"
    timed.run()
    timed.config.update(start_date="2019-01-01", page_size=5)
    meltanos_turn(4, 5)
    assert "warning" not in timed.run()
    assert timed.sent() == [5]

    meltanos_turn(6)
    timed.add(7, 8)
    timed.run(env={"TAP_SHOP_START_DATE": "2020-01-08"})
    timed.run()
    assert timed.sent() == [6, 7, 8]


def test_an_earlier_state_is_forgotten_once_other_settings_alone_have_run_for_three_days():
    usual, other = (SettingsReceipt({"region": name}, "here") for name in ("eu", "us"))

    def state_after(*runs):
        stored, memory = StoredState({"at": 1}), LoadMemory(settings=usual)
        for settings, now in runs:
            switch = switch_to(settings, stored, memory, now=now, run_id="")
            state = {"at": 2} if settings == other else switch.stored.state
            stored, memory = StoredState(state, switch.stored.aside), switch.memory
        return stored.state

    now, late = time.time(), time.time() + KEPT_FOR_SECONDS + 1
    assert state_after((other, now), (usual, late)) == {"at": 1}
    assert state_after((other, now), (other, late - 2), (usual, late)) == {"at": 1}
    assert state_after((other, now), (other, late), (usual, late)) == {"at": 2}


@pytest.mark.parametrize(
    ("old", "new", "is_wider"),
    [
        ("id > 9", "id>10", False),
        ("at >= '2024-01-01'", "at >= '2024-01-02 10:00:00'", False),
        ("region = 'eu'", "region  =  'eu'", False),
        ("id > 10", "id > 9", True),
        ("id > 10", "id >= 10", True),
        ("id > 10", "id > 11 or true", True),
        ("region = 'eu'", "region = 'us'", True),
    ],
)
def test_a_condition_is_known_to_be_narrower_only_by_its_lower_bound(old, new, is_wider):
    before, now = (Limits((limits.filter_of("it", each),)) for each in (old, new))
    assert bool(limits.widened(before, now)) is is_wider


@pytest.mark.parametrize(
    ("pip_url", "is_other"),
    [
        ("psycopg2-binary MeltanoLabs_Target_Postgres[extra]~=0.9", False),
        ("-i https://index.test/simple meltanolabs-target-postgres", False),
        ("git+https://me:$TOKEN@github.com/MeltanoLabs/target-postgres.git@v0.9", False),
        ("git+https://github.com/datamill-co/target-postgres.git", True),
        ("--no-deps pipelinewise-target-postgres==2.1.2 six", True),
    ],
)
def test_a_loaders_package_is_the_same_at_any_version_and_from_its_repository(pip_url, is_other):
    old, new = (Limits(loader=package_of(u)) for u in ("meltanolabs-target-postgres==0.8", pip_url))
    assert bool(limits.other_loader(old, new)) is is_other


# With the published plugins.


def add_users(replica, first, last):
    replica.source.query(
        "CREATE TABLE IF NOT EXISTS users (id int PRIMARY KEY, name text, updated_at timestamptz); "
        "INSERT INTO users SELECT n, 'old', timestamptz '2024-01-01Z' + n * interval '1 day' "
        f"FROM generate_series({first}, {last}) n"
    )
    replica.replicate("INCREMENTAL", key="updated_at")


def run_with(replica, env, *options):
    replica.save().cli("run", *options, *replica.pair, env=env)


@pytest.mark.slow
def test_no_run_with_a_start_date_a_clause_a_schema_or_a_mapping_costs_the_usual_one_rows(replica):
    replica.tap["settings"] += [
        {"name": "start_date"},
        {"name": "stream_options", "kind": "object"},
    ]
    add_users(replica, 1, 100)
    run_with(replica, {"TAP_POSTGRES_START_DATE": "2024-03-31T00:00:00Z"})
    assert replica.count("users") == 11
    assert "`start_date` is gone" in replica.run(ok=False)
    replica.cli("resync", *replica.pair, "public-users")
    assert replica.count("users") == 100

    add_users(replica, 101, 200)
    clause = where("id > 190", stream="public-users")
    run_with(replica, {"TAP_POSTGRES_STREAM_OPTIONS": json.dumps(clause)})
    assert replica.count("users") == 110
    replica.run()
    assert replica.count("users") == 200

    replica.source.query(
        "UPDATE users SET name = 'new', updated_at = updated_at + interval '1 year' WHERE id <= 50"
    )
    run_with(replica, {"TARGET_POSTGRES_DEFAULT_TARGET_SCHEMA": "scratch"}, "--full-refresh")
    assert replica.sql("SELECT count(*) FROM scratch.users") == [(200,)]
    assert "warning" not in replica.run()
    assert replica.sql("SELECT count(*) FROM raw.users WHERE name = 'new'") == [(50,)]

    add_users(replica, 501, 600)
    replica.with_mapping({"public-users": {"__filter__": "id > 590"}})
    replica.run()
    assert replica.count("users") == 210

    replica.mappings = []
    assert "warning" not in replica.run("--skip-mappings")
    assert replica.count("users") == 300


@pytest.mark.slow
def test_another_loader_package_is_held_back_before_it_can_delete_rows(mysql_replica):
    replica = mysql_replica
    replica.source.query("CREATE TABLE users (id int PRIMARY KEY)")
    replica.source.query("INSERT INTO users SELECT seq FROM seq_1_to_500")
    replica.replicate("INCREMENTAL", key="id").config["hard_delete"] = True
    replica.run()

    replica.source.query("INSERT INTO users VALUES (501), (502)")
    replica.target["pip_url"] = "meltanolabs-target-postgres==0.8.1"
    replica.config["database"] = replica.config.pop("dbname")
    # Or it would be installed in place of the other tests' loader.
    (replica.root / ".meltano/loaders").unlink()
    assert "[loader-changed]" in replica.run(ok=False)
    assert replica.count("users") == 500


@pytest.mark.slow
def test_a_slot_goes_on_when_a_harmless_setting_is_changed_back(replica):
    replica.source.query("CREATE TABLE users (id int PRIMARY KEY)")
    replica.capture_changes()
    for number, seconds in enumerate([600, 601, 600]):
        replica.source.query(f"INSERT INTO users VALUES ({number})")
        replica.tap["config"]["replication_max_run_seconds"] = seconds
        replica.run()
    assert replica.count("users") == 3
