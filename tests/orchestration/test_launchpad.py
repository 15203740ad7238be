import threading

import dagster as dg
import pytest

from meltano_dagster.storage.session import StateSession
from tests.support.dagster import failure, materialize, rows, run_job
from tests.support.project import STATE_ID, wait_until
from tests.support.unruly import elt_log

SECRET = "s3cr3t-Value"


def stored_text(instance, result):
    run = instance.get_run_by_id(result.run_id)
    return "".join(map(dg.serialize_value, [run, *instance.all_logs(result.run_id)]))


def test_environment_and_suffix_choose_the_state(project, define):
    project.document["environments"].append({"name": "prod"})
    materialize(define(), environment="prod", state_id_suffix="eu")

    assert project.cli("state", "list").stdout.split() == ["prod:tap-shop-to-target-files:eu"]


def test_full_refresh_and_no_state_update(project, define):
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    assert rows(materialize(defs, no_state_update=True)) == {"users": 1, "orders": 0}
    assert project.bookmarks() == {"users": 3, "orders": 5}
    assert rows(materialize(defs, full_refresh=True)) == {"users": 4, "orders": 5}


def test_overrides_beat_the_project(project, define):
    project.tap["config"]["region"] = "$REGION"
    project.tap["env"] = {"REGION": "eu"}
    materialize(define(), env={"REGION": "us"}, settings={"tap-shop": {"auth": {"user": "me"}}})

    [call] = project.tap_calls()
    assert (call["config"]["region"], call["config"]["auth"]) == ("us", {"user": "me"})


@pytest.mark.parametrize(
    "override",
    [
        {"settings": {"tap-shop": {"key": SECRET}}},
        {"settings": {"tap-shop": {"url": f"https://me:{SECRET}@db.test/"}}},
        {"env": {"TAP_SHOP_KEY": SECRET}},
        {"env": {"OTHER_PASSWORD": SECRET}},
        {"env": {"VAULTED": SECRET}},
    ],
)
def test_a_secret_written_out_in_run_config_is_refused(project, define, override):
    project.tap["settings"] = [{"name": "key", "sensitive": True}]
    project.tap["config"]["key"] = "$VAULTED"
    result = materialize(define(prepare=False), ok=False, **override)

    assert "holds a secret" in failure(result)
    assert SECRET not in failure(result)
    assert project.tap_calls() == []


SCRATCH = {"target-files": {"destination": "out/scratch"}}


def test_a_load_to_another_place_is_complete_and_leaves_the_usual_bookmarks(project, define):
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    assert rows(materialize(defs, settings=SCRATCH)) == {"users": 4, "orders": 5}
    assert rows(materialize(defs, settings=SCRATCH)) == {"users": 0, "orders": 0}
    assert rows(materialize(defs)) == {"users": 1, "orders": 0}


@pytest.mark.parametrize(
    "override",
    [
        {"env": {"TAP_SHOP_REGION": "us"}},
        {"settings": {"tap-shop": {"region": "us"}}},
        {"settings": {"tap-shop": {"region": "us"}}, "environment": "dev"},
        {"mappings": {"tap-shop": ["hide"]}},
    ],
)
def test_overrides_move_the_usual_bookmarks_only_when_told_to(project, define, override):
    project.tap["settings"] = [{"name": "region"}]
    project.tap["annotations"] = {"dagster": {"mappings": []}}
    project.add_mappings(hide={"users": {"email": None}})
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    materialize(defs, **override)
    assert project.bookmarks() == {"users": 3, "orders": 5}
    materialize(defs, keep_usual_state=True, **override)
    assert project.bookmarks() == {"users": 4, "orders": 5}
    assert rows(materialize(defs)) == {"users": 0, "orders": 0}


def test_an_override_that_gives_the_usual_value_is_none(project, define):
    project.tap["config"]["region"] = "eu"
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    materialize(defs, settings={"tap-shop": {"region": "eu"}}, environment="dev")
    assert project.bookmarks() == {"users": 4, "orders": 5}


def test_a_wider_filter_in_the_project_stops_a_step_until_it_is_accepted(project, define):
    project.tap["config"]["start_date"] = "2024-01-01"
    materialize(define())
    project.tap["config"]["start_date"] = "2023-01-01"
    defs = define(prepare=False)

    assert "accept_changes: true" in failure(materialize(defs, ok=False))
    materialize(defs, accept_changes=True)
    assert rows(materialize(defs)) == {"users": 0, "orders": 0}


def test_an_override_that_chooses_the_state_id_is_usual_for_that_id(project, define):
    prod = {"name": "prod", "state_id_suffix": "$REGION", "env": {"TAP_SHOP_TIER": "gold"}}
    project.document["environments"].append(prod)
    project.tap["settings"] = [{"name": "tier"}]
    project.tap["config"]["region"] = "$REGION"
    defs, state_id = define(), "prod:tap-shop-to-target-files:us"
    launch = {"environment": "prod", "env": {"REGION": "us"}}

    materialize(defs, **launch)
    project.source(users=4, orders=5)
    materialize(defs, settings=SCRATCH, **launch)

    assert project.bookmarks(state_id) == {"users": 3, "orders": 5}


def test_another_environment_leaves_a_schedules_state_alone(project, define):
    loader = {"name": "target-files", "config": SCRATCH["target-files"]}
    scratch = {"name": "scratch", "config": {"plugins": {"loaders": [loader]}}}
    project.document["environments"].append(scratch)
    pair = {"extractor": "tap-shop", "loader": "target-files"}
    project.document["schedules"] = [{"name": "sync", "interval": "@daily", **pair}]
    defs = define()
    materialize(defs)
    project.source(users=4, orders=5)

    assert rows(materialize(defs, environment="scratch")) == {"users": 4, "orders": 5}
    assert rows(materialize(defs)) == {"users": 1, "orders": 0}


@pytest.mark.parametrize("job", ["tap_shop_to_target_files", "load"])
def test_resync_reloads_some_streams_while_the_others_resume(project, define, job):
    project.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]
    defs = define()
    run_job(defs, job)
    project.source(users=3, orders=6)

    assert rows(run_job(defs, job, resync={"tap-shop": ["users"]})) == {"users": 3, "orders": 1}
    assert "users" in failure(run_job(defs, job, ok=False, resync={"tap-shop": ["usres"]}))
    assert project.bookmarks() == {"users": 3, "orders": 6}


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ({"settings": {"target-files": {"default_target_shema": "x"}}}, "'default_target_schema'"),
        ({"settings": {"target-files": {"Destination": "x"}}}, "'destination'"),
        ({"settings": {"tap-shop": {"_selct": ["users.*"]}}}, "'_select'"),
        ({"settings": {"tap-shop": {"select": ["users.*"]}}}, "'_select'"),
        ({"settings": {"target-file": {"destination": "x"}}}, "'target-files'"),
        ({"env": {"TARGET_FILES_DESTINATON": "x"}}, "TARGET_FILES_DESTINATION"),
        ({"resync": {"tap-shops": ["users"]}}, "'tap-shop'"),
    ],
)
def test_a_misspelt_override_is_refused_with_the_nearest_name(project, define, override, meant):
    result = materialize(define(prepare=False), ok=False, **override)

    assert f"Did you mean {meant}?" in failure(result)
    assert project.tap_calls() == []


def test_a_new_destination_out_of_sight_waits_to_be_accepted(project, define):
    project.target["name"] = "target-snowflake"
    project.target["config"]["account"] = "old"
    materialize(define())
    project.target["config"]["account"] = "new"
    defs = define(prepare=False)

    assert "accept_destination" in failure(materialize(defs, ok=False))
    assert rows(materialize(defs, accept_destination=True)) == {"users": 0, "orders": 0}


def test_a_job_does_not_pass_over_a_mapping_that_its_launch_asks_for(project, define):
    project.add_mappings(hide={"users": {"email": None}})
    project.document["jobs"] = [{"name": "load", "tasks": ["tap-shop target-files"]}]

    result = run_job(define(), "load", ok=False, mappings={"tap-shop": ["hide"]})

    assert "would skip hide" in failure(result)
    assert project.rows("users") == []


def test_a_variable_that_only_looks_misspelt_is_taken(project, define):
    project.tap["config"]["region"] = "$TAP_SHOP_REGIONS"
    env = {"TAP_SHOP_REGIONS": 7, "TAP_SHOP__SELECT_FILTER": '["users"]', "TAP_SHOP_OTHER": True}

    assert rows(materialize(define(), env=env)) == {"users": 3}
    assert project.tap_calls()[0]["config"]["region"] == "7"


def test_a_misspelt_setting_in_the_project_is_a_warning_of_the_run(project, define, instance):
    project.target["config"]["default_target_shema"] = "scratch"
    del project.target["config"]["default_target_schema"]
    with pytest.warns(UserWarning, match="default_target_shema"):
        defs = define(prepare=False)

    logs = instance.all_logs(materialize(defs, instance=instance).run_id)

    assert sum("Did you mean 'default_target_schema'?" in each.user_message for each in logs) == 1


def test_the_environment_cannot_be_chosen_through_env(project, define):
    result = materialize(define(prepare=False), ok=False, env={"MELTANO_ENVIRONMENT": "prod"})

    assert "Give it as `environment`" in failure(result)
    assert project.tap_calls() == []


def test_what_only_sounds_like_a_secret_is_taken(project, define):
    settings = {"tap-shop": {"token_url": "https://auth.test/token"}}
    materialize(define(prepare=False), env={"USE_PASSWORD": "true"}, settings=settings)

    assert project.tap_calls()[0]["config"]["token_url"] == "https://auth.test/token"


def test_an_unexpected_error_is_stored_without_its_secrets(project, define, instance, monkeypatch):
    def broken(*_, **__):
        raise ValueError(f"cannot use {SECRET}")

    project.tap["config"]["password"] = SECRET
    monkeypatch.setattr(StateSession, "follow", broken)
    result = materialize(define(prepare=False), None, instance, ok=False)

    assert "ValueError: cannot use *****" in failure(result)
    assert SECRET not in stored_text(instance, result)


def test_a_secret_given_by_name_reaches_the_plugin_and_nothing_else(
    project, define, instance, capfd
):
    project.write(".env", f"VAULTED={SECRET}\n")
    project.tap["settings"] = [{"name": "key", "sensitive": True}]
    project.tap["config"] |= {"say": ["ERROR bad key $VAULTED"], "exit": 3}
    defs = define(prepare=False)

    result = materialize(defs, None, instance, ok=False, settings={"tap-shop": {"key": "$VAULTED"}})

    assert project.tap_calls()[0]["config"]["key"] == SECRET
    assert "ERROR bad key *****" in stored_text(instance, result)
    assert SECRET not in stored_text(instance, result) + capfd.readouterr().err


def test_only_a_few_of_a_plugins_warnings_reach_the_event_log(project, define, instance, capfd):
    defs = define()
    lines = [f"\x1b[33mWARNING\x1b[0m number {n}" for n in range(100)] + ["INFO all is well"]
    result = materialize(defs, None, instance, settings={"tap-shop": {"say": lines}})

    messages = [entry.user_message for entry in instance.all_logs(result.run_id)]
    assert sum("WARNING number" in message for message in messages) == 20
    assert not any("all is well" in message for message in messages)
    assert "tap-shop | WARNING number 99" in capfd.readouterr().err


def test_a_step_waits_for_the_state_id_unless_forced(project, define, instance):
    defs = define()
    project.tap["config"]["hold"] = "release"
    project.save()
    waiting = f"Waiting for the run that holds '{STATE_ID}'"

    def release_once_it_waits():
        # Not from the instance, whose database in memory refuses a second thread at random.
        wait_until(lambda: waiting in elt_log(project))
        project.write("release", "")

    with project.started("run", "tap-shop", "target-files") as outside:
        project.held()
        forced = materialize(defs, force=True, no_state_update=True)
        threading.Thread(target=release_once_it_waits, daemon=True).start()
        waited = materialize(defs, instance=instance)
        assert outside.wait() == 0

    assert rows(forced) == {"users": 3, "orders": 5}
    assert rows(waited) == {"users": 0, "orders": 0}
    assert any(waiting in entry.user_message for entry in instance.all_logs(waited.run_id))


def test_every_option_is_described(define):
    job = define(prepare=False).resolve_job_def("tap_shop_to_target_files")
    fields = job.resource_defs["meltano"].config_schema.as_field().config_type.fields

    assert len(fields) == 15
    assert all(field.description for field in fields.values())
    assert ">>>" not in "".join(each.description or "" for each in job.resource_defs.values())
