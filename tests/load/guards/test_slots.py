"""The rules for a replication slot that reading consumes, and that we cannot copy."""

import json

import pytest

from tests.support.project import STATE_ID, wait_until
from tests.support.timed import where
from tests.support.unruly import PAIR, rewrite

OTHER = ("run", "tap-shop", "target-other")


@pytest.fixture
def project(project):
    project.source(users={"rows": 2, "method": "LOG_BASED"}, orders=1)
    project.tap["config"].update(host="db", database="shop")
    project.document["plugins"]["loaders"].append(project.loader("target-other"))
    return project.save()


def add_child(project, **config):
    child = {"name": "tap-child", "inherit_from": "tap-shop", "config": config}
    project.document["plugins"]["extractors"].append(child)
    return project.save()


def test_a_second_state_id_is_refused_until_the_first_is_cleared(project):
    project.cli(*PAIR)
    refusal = project.cli(*OTHER, ok=False).stderr
    assert STATE_ID in refusal
    assert "replication_slot_name" in refusal
    assert len(project.tap_calls()) == 1
    project.cli(*PAIR)

    project.cli("state", "clear", "--force", STATE_ID)
    project.cli(*OTHER)
    assert "serves the state ID" in project.cli(*PAIR, ok=False).stderr


@pytest.mark.parametrize(
    ("config", "is_own"),
    [
        ({"replication_slot_name": "other"}, True),
        ({"tap_id": "other"}, True),
        ({"host": "replica"}, True),
        ({"user": "another", "replication_slot_name": "tappostgres"}, False),
        ({"sqlalchemy_url": "postgresql://me:hunter22@DB:5432/shop"}, False),
    ],
)
def test_a_slot_is_known_by_its_source_and_its_name(project, config, is_own):
    add_child(project, **config).cli(*PAIR)
    project.cli("run", "tap-child", "target-other", ok=is_own)


def test_a_state_from_before_there_was_a_record_holds_its_slot(project):
    state = {"singer_state": {"bookmarks": {"users": {"lsn": 5}}}}
    project.cli("state", "set", "--force", STATE_ID, json.dumps(state))
    assert STATE_ID in project.cli(*OTHER, ok=False).stderr


@pytest.mark.parametrize("arguments", [(*PAIR, "--no-state-update"), ("el", *PAIR[1:])])
def test_a_run_that_keeps_no_progress_may_not_read_it(project, arguments):
    project.cli(*PAIR)
    assert "consumes it" in project.cli(*arguments, ok=False).stderr
    assert len(project.tap_calls()) == 1


def test_other_streams_and_logs_that_are_not_consumed_are_free(project):
    project.cli(*PAIR)
    project.cli("el", *OTHER[1:], "--state-id", "orders", "--select", "orders")
    project.tap["executable"] = str(project.write("bin/tap-mysql", '#!/bin/sh\nexec bin/tap "$@"'))
    project.save().cli(*OTHER)


def test_an_id_that_has_gone_on_to_another_slot_frees_the_first(project):
    add_child(project, replication_slot_name="tappostgres").cli(*PAIR)
    project.tap["config"]["replication_slot_name"] = "new"
    project.save().cli("run", "tap-child", "target-other", ok=False)
    project.cli(*PAIR)
    project.cli("run", "tap-child", "target-other")


def test_the_folder_of_an_executable_says_nothing_of_its_source(project):
    project.tap["executable"] = str(project.write("maria/tap", '#!/bin/sh\nexec bin/tap "$@"'))
    project.save().cli(*PAIR)
    assert "consumes it" in project.cli(*OTHER, ok=False).stderr


def test_airbyte_reads_every_stream_from_the_slot_that_its_settings_name(project):
    project.source(users=2, orders=1)
    project.tap["config"]["airbyte_config"] = {"replication_method": {"replication_slot": "cdc"}}
    project.save().cli(*PAIR)
    for arguments in (OTHER, ("el", *PAIR[1:], "--state-id", STATE_ID, "--select", "users")):
        assert "consumes it" in project.cli(*arguments, ok=False).stderr


def test_no_stream_of_an_airbyte_slot_runs_while_another_is_held_back(project):
    project.source(users=2, orders=1)
    config = project.tap["config"]
    config["airbyte_config"] = {"replication_method": {"replication_slot": "cdc"}}
    config["stream_options"] = where("id > 1")
    project.save().cli(*PAIR)
    del config["stream_options"]
    assert "[filter-widened]" in project.save().cli(*PAIR, ok=False).stderr
    assert len(project.tap_calls()) == 1


def test_a_refresh_for_which_the_tap_would_not_copy_the_table_is_refused(project):
    project.tap.update(name="tap-postgres", variant="meltanolabs")
    pair = ("tap-postgres", "target-files")
    project.save().cli("run", *pair)
    project.cli("resync", *pair, "orders")
    assert (
        "auto_bootstrap_log_based: true" in project.cli("resync", *pair, "users", ok=False).stderr
    )
    project.tap["config"]["auto_bootstrap_log_based"] = True
    refusal = project.save().cli("run", *pair, "--full-refresh", ok=False).stderr
    assert "set `log_based_single_connection: true`" in refusal
    project.tap["config"]["log_based_single_connection"] = True
    assert "warning" not in project.save().cli("run", *pair, "--full-refresh").stderr


def test_a_failure_with_unconfirmed_changes_holds_only_their_streams_until_resync(project):
    project.cli(*PAIR)
    project.source(users={"rows": 4, "method": "LOG_BASED"}, orders=2)
    loader = (project.root / "bin/target").read_text()
    rewrite(project, "target", "sys.stdin.read(); sys.exit(1)")
    assert "[changes-consumed]" in project.cli(*PAIR, ok=False).stderr

    project.write("bin/target", loader)
    refusal = project.cli(*PAIR, ok=False).stderr
    assert "run `meltano-dagster resync tap-shop target-files users`" in refusal
    assert project.bookmarks() == {"users": 2, "orders": 2}
    project.cli("resync", *PAIR[1:], "users")
    project.cli(*PAIR)


def test_changes_that_a_trial_took_elsewhere_hold_their_streams_until_resync(project):
    project.cli(*PAIR)
    project.source(users={"rows": 4, "method": "LOG_BASED"}, orders=2)
    project.cli(*PAIR, "--full-refresh", env={"TARGET_FILES_DESTINATION": "out/scratch"})
    assert "[changes-consumed]" in project.cli(*PAIR, ok=False).stderr
    project.cli("resync", *PAIR[1:], "users")
    project.cli(*PAIR)


def test_a_failure_once_the_changes_are_confirmed_holds_nothing_back(project):
    project.tap["config"]["fail_in"] = "orders"
    project.save().cli(*PAIR, ok=False)
    del project.tap["config"]["fail_in"]
    project.save().cli(*PAIR)


def test_a_run_that_is_killed_with_changes_on_their_way_holds_their_streams(project):
    loader = (project.root / "bin/target").read_text()
    body = 'next(x for x in sys.stdin if "RECORD" in x); Path("got").touch(); wait_for("never")'
    rewrite(project, "target", body)
    with project.started(*PAIR) as run:
        wait_until((project.root / "got").exists)
        run.kill()
    project.write("bin/target", loader)
    assert "[changes-consumed]" in project.cli(*PAIR, ok=False).stderr
