"""Tokens that a tap rewrites in its config file."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import dagster as dg
import pytest

from meltano_dagster import build_meltano_definitions
from tests.storage.places import Place
from tests.support import rotating_tap
from tests.support.dagster import materialize
from tests.support.project import Project, wait_until

RUN = ("run", "tap-api", "target-files")


class Api(Project):
    """The tap `tap-api`, and an API at which `alice-0` and `bobby-0` are good."""

    def __init__(self, root):
        super().__init__(root)
        command = shlex.join([sys.executable, "-IS", rotating_tap.__file__])
        self.write("bin/api", f'#!/bin/sh\nexec {command} "$@"\n')
        secrets = ("refresh_token", "access_token", "client_secret")
        self.tap = self.plugin(
            "tap-api",
            "api",
            capabilities=["discover", "catalog", "state"],
            settings=[{"name": name, "sensitive": True} for name in secrets],
            config={},
        )
        self.config = self.tap["config"]
        self.extractors = self.document["plugins"]["extractors"] = [self.tap]
        self.write(".env", "TAP_API_REFRESH_TOKEN=alice-0\n")
        for token in ("alice-0", "bobby-0"):
            self.write(f"api/{token}", "")
        self.save()

    def configure(self, **values):
        self.config.update(values)
        return self.save()

    def given(self, key="refresh_token", mode=None):
        return [c["config"].get(key) for c in self.tap_calls() if mode in (None, c["mode"])]

    def current(self, *arguments, plugin="tap-api"):
        return json.loads(self.inline(*arguments, "config", "print", "--unsafe", plugin))


@pytest.fixture
def api(tmp_path):
    return Api(tmp_path / "project")


def test_each_launch_gets_the_newest_token_and_none_is_shown(api):
    api.document["plugins"]["loaders"].append(api.loader("target-other"))
    api.save()
    results = [api.cli(*RUN, "tap-api", "target-other"), api.cli(*RUN)]
    calls = api.tap_calls()
    assert api.given() == [call["variable"] for call in calls] == [f"alice-{n}" for n in range(6)]
    assert calls[0]["file"] == calls[1]["file"]
    assert api.current()["refresh_token"] == "alice-6"

    listed = api.cli("config", "list", "tap-api", "--filter=refresh")
    assert "from a rotated token that 'tap-api' wrote at" in listed.stdout
    assert "shadows '*****' (from TAP_API_REFRESH_TOKEN in" in listed.stdout
    assert "now using *****" in results[0].stderr
    for result in [*results, listed, api.cli("config", "print", "tap-api")]:
        assert "alice" not in result.stdout + result.stderr
    for path in (api.root / ".meltano").rglob("*"):
        assert path.is_dir() or b"alice" not in path.read_bytes(), path


def test_a_failed_run_keeps_its_token(api):
    assert "the source broke" in api.configure(then="fail").cli(*RUN, ok=False).stderr
    api.configure(then="").cli(*RUN)
    assert api.given()[2] == "alice-2"


def test_a_killed_run_has_kept_its_token(api):
    with api.configure(then="hold").started(*RUN) as run:
        wait_until(lambda: api.current()["refresh_token"] == "alice-2")
        run.kill()
    api.configure(then="").cli(*RUN)


def test_half_a_file_leaves_the_last_whole_token(api):
    api.configure(then="tear", rotate_in=["discover"]).cli(*RUN, ok=False)
    assert api.current()["refresh_token"] == "alice-1"


def test_it_is_used_until_the_user_gives_another(api):
    api.cli(*RUN)
    again = api.cli("config", "set", "tap-api", "refresh_token", "alice-0")
    assert "has been replaced" in again.stderr
    api.cli("config", "set", "tap-api", "client_secret", "renewed-secret")
    assert api.current()["refresh_token"] == "alice-2"

    api.cli("config", "set", "tap-api", "refresh_token", "bobby-0")
    api.cli(*RUN)
    assert api.given()[2:] == ["bobby-0", "bobby-1"]
    api.cli("config", "unset", "--store=db", "tap-api", "refresh_token")
    assert api.current()["refresh_token"] == "bobby-0"


def test_a_secret_that_was_never_given_is_kept_until_it_is_unset(api):
    api.configure(also={"access_token": "opens-{token}"}).cli(*RUN)
    assert api.current()["access_token"] == "opens-alice-2"
    api.cli("config", "unset", "tap-api", "access_token")
    assert api.current() == {**api.config, "refresh_token": "alice-2"}


def test_a_run_fails_if_its_token_cannot_be_kept(api):
    api.cli("state", "clear", "--force", "any")
    Place(api.root / ".meltano").sql(
        "CREATE TRIGGER full BEFORE INSERT ON plugin_settings WHEN NEW.namespace LIKE '%.tokens' "
        "BEGIN SELECT RAISE(FAIL, 'no room'); END"
    )
    stderr = " ".join(api.cli(*RUN, ok=False).stderr.split())
    assert "replaced its 'refresh_token', and the new value was not kept" in stderr
    assert "alice" not in stderr


def test_a_run_with_another_token_leaves_the_usual_one(api):
    api.cli(*RUN)
    for _ in range(2):
        api.cli(*RUN, env={"TAP_API_REFRESH_TOKEN": "bobby-0"})
    assert api.given()[-1] == "bobby-3"
    assert api.current()["refresh_token"] == "alice-2"


def test_those_who_are_given_one_token_share_it_and_no_others(api):
    api.extractors += [
        {"name": "tap-same", "inherit_from": "tap-api"},
        {"name": "tap-own", "inherit_from": "tap-api", "config": {"refresh_token": "bobby-0"}},
    ]
    api.document["environments"].append({"name": "prod"})
    api.configure(access_token="placeholder", also={"access_token": "opens-{token}"})
    api.cli(*RUN, "tap-same", "target-files", "tap-own", "target-files")
    api.cli("--environment=prod", *RUN)
    assert api.given(mode="discover") == ["alice-0", "alice-2", "bobby-0", "alice-4"]
    assert api.given("access_token", "discover") == ["placeholder"] * 4
    assert api.current(plugin="tap-own")["access_token"] == "opens-bobby-2"


def test_only_secrets_outlast_the_sync_that_wrote_them(api):
    api.document["plugins"]["loaders"].append(api.loader("target-other"))
    api.configure(start_date="long ago", also={"start_date": "today"}, rotate_in=["sync"])
    api.cli(*RUN, "tap-api", "target-other")
    assert set(api.given("start_date")) == {"long ago"}


def test_the_sync_gets_all_that_discovery_wrote(api):
    api.configure(also={"expires_at": "soon"}).cli(*RUN)
    assert api.given("expires_at") == [None, "soon"]


@pytest.mark.parametrize(
    ("settings", "config", "dotenv"),
    [
        ([], {"oauth": {"key": "x", "api_token": "alice-0"}}, ""),
        ([{"name": "oauth.api_token", "sensitive": True}], {}, "_API_TOKEN=alice-0"),
        (
            [{"name": "oauth", "kind": "object", "sensitive": True}],
            {},
            '={"key": "x", "api_token": "alice-0"}',
        ),
    ],
)
def test_a_token_may_lie_inside_an_object(api, settings, config, dotenv):
    api.tap["settings"] = settings
    api.write(".env", f"TAP_API_OAUTH{dotenv}\n" if dotenv else "")
    api.configure(at="oauth.api_token", **config)
    for _ in range(2):
        api.cli(*RUN)
    assert api.current()["oauth"] == {**api.given("oauth")[0], "api_token": "alice-4"}
    assert "alice" not in api.cli("config", "list", "tap-api").stdout


@pytest.mark.parametrize("modes", [["discover", "sync"], ["sync"]])
def test_shards_take_turns_with_it(api, modes):
    api.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    api.configure(rotate_in=modes).cli(*RUN)
    assert len(set(api.given(mode="sync"))) == 2
    assert len(api.rows("users")) == len(api.rows("orders")) == 1


def test_shards_run_at_once_when_the_token_is_known_to_last(api):
    api.tap["annotations"] = {"dagster": {"shards": 2, "independent_streams": True}}
    api.configure(rotate_in=[]).cli(*RUN)
    with api.configure(then="hold").started(*RUN) as run:
        wait_until(lambda: len(api.held()) == 2)
        api.write("release", "")
        assert run.wait() == 0


@pytest.mark.slow
def test_machines_that_share_the_database_share_it_and_take_turns(api, postgres, tmp_path):
    api.document["plugins"]["loaders"].append(api.loader("target-other"))
    api.configure(then="hold").save(database_uri=postgres.uri)
    other = Api(tmp_path / "other")
    shutil.copy(api.root / "meltano.yml", other.root)
    shutil.rmtree(other.root / "api")
    Path(other.root, "api").symlink_to(api.root / "api")
    other.write("release", "")
    with api.started(*RUN) as first:
        api.held()
        with other.started("run", "tap-api", "target-other") as second:
            wait_until(lambda: "same rotating token" in "".join(other.lines("output.txt")))
            api.write("release", "")
            assert (first.wait(), second.wait()) == (0, 0)
    assert other.given() == ["alice-2", "alice-3"]


@pytest.mark.slow
def test_a_token_from_the_launchpad_is_followed_in_dagster_and_never_stored(
    api, monkeypatch, capfd
):
    api.cli("prepare")
    monkeypatch.setenv("FROM_THE_VAULT", "bobby-0")
    settings = {"tap-api": {"refresh_token": "$FROM_THE_VAULT"}}
    defs = build_meltano_definitions(api.root)
    with dg.instance_for_test() as instance:
        runs = [materialize(defs, instance=instance, settings=settings) for _ in range(2)]
        logs = str([instance.all_logs(run.run_id) for run in runs])
    assert api.given()[1:] == [f"bobby-{number}" for number in range(4)]
    logs += capfd.readouterr().err
    assert "now using *****" in logs
    assert "bobby" not in logs
    assert b"bobby" not in b"".join(p.read_bytes() for p in api.root.glob(".meltano/meltano.db*"))
    assert api.current()["refresh_token"] == "alice-1"


def test_invoke_waits_for_a_load_that_uses_its_token(api):
    with api.configure(then="hold").started(*RUN) as run:
        api.held()
        with api.started("invoke", "tap-api", "--discover") as invoked:
            wait_until(
                lambda: invoked.poll() is not None or "Waiting" in str(api.lines("output.txt"))
            )
            assert len(api.tap_calls()) == 2
            api.write("release", "")
            assert (run.wait(), invoked.wait()) == (0, 0)
