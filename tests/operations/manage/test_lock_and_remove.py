import sqlite3

import pytest

from tests.support.hub import API
from tests.support.packages import wheel

pytestmark = pytest.mark.slow


def declare(project, *extractors):
    project.document["plugins"]["extractors"] += extractors
    return project.save()


@pytest.mark.parametrize("command", ["run tap-crm target-files", "prepare", "lock", "install"])
def test_a_missing_lock_is_fetched_and_its_variant_told(project, hub, command):
    stderr = declare(project, {"name": "tap-crm"}).cli(*command.split()).stderr
    assert "the variant 'acme', the Hub's default, of 'tap-crm'" in stderr
    assert list(project.locks()) == ["tap-crm--acme.lock"]


def test_the_only_lock_is_used_and_told_of_but_not_in_every_run(project, hub):
    declare(project, {"name": "tap-crm", "variant": "other"}).cli("lock")
    del project.document["plugins"]["extractors"][1]["variant"]
    project.save()
    hub.requests.clear()
    sentence = "names no variant, and uses 'other'"
    assert sentence in project.cli("prepare").stderr
    assert sentence in project.cli("check").stdout
    assert sentence not in project.cli("run", "tap-crm", "target-files").stderr
    assert hub.requests == []


@pytest.mark.parametrize("command", ["lock", "lock tap-old", "prepare", "add tap-old"])
@pytest.mark.parametrize("step", [1, -1])
def test_no_variant_means_the_default_beside_another_that_is_locked_too(
    project, hub, command, step
):
    old = {"name": "tap-old", "inherit_from": "tap-crm", "variant": "other"}
    declare(project, *[{"name": "tap-crm"}, old][::step]).cli(*command.split())
    rows = [line.split() for line in project.cli("plugin", "list").stdout.splitlines()]
    assert ["extractor", "tap-crm", "acme"] in rows
    assert ["extractor", "tap-old", "other", "tap-crm"] in rows


def test_an_update_keeps_the_variant_and_mends_a_damaged_lock(project, hub):
    declare(project, {"name": "tap-crm"}).cli("lock")
    hub.add("extractors", "tap-crm", "acme", default=False, executable="newer")
    hub.add("extractors", "tap-crm", "other")
    before = project.files()
    assert "nothing to lock" in project.cli("lock", "--all").stderr
    assert project.files() == before
    project.write("plugins/extractors/tap-crm--acme.lock", "{")
    project.cli("lock", "--update", "tap-crm")
    assert {k: v["executable"] for k, v in project.locks().items()} == {
        "tap-crm--acme.lock": "newer"
    }


def test_an_unknown_plugin_stops_no_other_but_a_failed_request_changes_nothing(project, hub):
    project.document["plugins"]["loaders"].append({"name": "target-disk"})
    declare(project, {"name": "tap-gone"}, {"name": "tap-crm"})
    page = hub.pages.pop(f"{API}/plugins/loaders/target-disk--acme")
    project.cli("lock", ok=False)
    project.cli("run", "tap-shop", "target-disk", ok=False)
    assert project.locks() == {}
    hub.pages[f"{API}/plugins/loaders/target-disk--acme"] = page
    assert "could not be locked: tap-gone." in project.cli("lock", ok=False).stderr
    assert len(project.locks()) == 2


def test_removing_takes_only_what_no_other_plugin_uses(project, hub, tmp_path):
    hub.add(
        "utilities", "greeter", pip_url=str(wheel(tmp_path, "greeter")), settings=[{"name": "size"}]
    )
    before = project.files()
    project.cli("add", "greeter", "--as", "first")
    project.cli("add", "greeter", "--as", "second")
    project.cli("add", "child", "--inherit-from", "second")
    project.cli("--environment=dev", "config", "first", "set", "colour", "red")
    project.cli("config", "first", "set", "--store=db", "size", "5")
    assert "inherits from 'second'" in project.cli("remove", "second", ok=False).stderr
    assert "Did you mean 'first'?" in project.cli("remove", "child", "frist", ok=False).stderr

    project.cli("remove", "utility", "first")
    assert project.cli("invoke", "--no-install", "child").stdout == "greeter 1.0\n"
    project.cli("remove", "second", "child")
    assert project.files() == before
    assert [path for path in project.root.glob(".meltano/utilities/*") if path.is_dir()] == []
    with sqlite3.connect(project.root / ".meltano/meltano.db") as database:
        assert database.execute("SELECT * FROM plugin_settings").fetchall() == []


def test_removing_keeps_state_and_tells_what_still_needs_the_plugin(project):
    project.save(jobs=[{"name": "sync", "tasks": ["tap-shop target-files"]}]).cli("run", "sync")
    assert "The job 'sync' still needs" in project.cli("remove", "tap-shop").stderr
    assert project.entries("extractors") == {}
    assert project.bookmarks() == {"users": 3, "orders": 5}
