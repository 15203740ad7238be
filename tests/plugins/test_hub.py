import json
import os
import subprocess
from pathlib import Path

import pytest

from meltano_dagster.errors import ConfigurationError, InstallError
from meltano_dagster.plugins.hub import MAX_BYTES, Hub, fetch_reference
from meltano_dagster.plugins.lock_files import lock_content, lock_path, lock_text
from tests.support.environment import free_port, meltano
from tests.support.hub import API, StandInHub, hub_entry, real_entries
from tests.support.project import wait_until

INDEX = f"{API}/plugins/extractors/index"
TAP = f"{API}/plugins/extractors/tap-a--acme"
ENTRIES = [
    hub_entry("extractors", "tap-a", "other", default=False),
    hub_entry("extractors", "tap-a", pip_url="tap-a"),
]
# What the real Hub adds to the definitions in ../shared, and the rarer keys.
ORNATE = hub_entry(
    "extractors",
    "tap-ornate",
    domain_url="https://example.com",
    label="Ornaté",
    description="Reads.",
    logo_url="/a.png",
    docs="https://example.com/docs",
    repo="https://example.com/repo",
    hidden=False,
    deprecated=True,
    select=[],
    env={"A": "1"},
    requires_meltano=">=3",
    settings=[
        {"value": "", "name": "a", "kind": "hidden", "unknown": 1, "description": ""},
        {"name": "b", "kind": "password", "sensitive": False, "value": 0, "aliases": []},
        {"name": "c", "kind": "hidden", "hidden": True, "sensitive": False, "value": None},
    ],
    commands={
        "a": {"args": "x"},
        "b": {"executable": "y", "args": ""},
        "c": {"args": "z", "container_spec": {"ports": {}, "command": "c", "image": "i"}},
    },
)


@pytest.fixture
def server():
    with StandInHub(ENTRIES) as server:
        yield server


def test_the_index_is_fetched_once(server):
    hub = Hub(server.url + "/")
    (entry,) = hub.index("extractors")
    assert (entry.name, entry.default_variant, entry.variants) == (
        "tap-a",
        "acme",
        ("acme", "other"),
    )
    hub.definition("extractors", "tap-a")
    assert [request.path for request in server.requests] == [INDEX, TAP]


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [(None, "acme"), ("default", "acme"), ("original", "acme"), ("other", "other")],
)
def test_variants(server, asked, chosen):
    hub = Hub("http://127.0.0.1:9", api_root=server.url + API)
    assert hub.definition("extractors", "tap-a", asked)["variant"] == chosen


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        (("extractor", "tap-a"), "extractors"),
        (("extractors", "tap-b"), "tap-a"),
        (("extractors", "tap-a", "acne"), "acme"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(server, arguments, nearest):
    with pytest.raises(ConfigurationError, match=f"Did you mean '{nearest}'"):
        Hub(server.url).definition(*arguments)


def test_passing_trouble_is_retried(server):
    server.fail(503, times=1)
    server.stall(times=1)
    assert Hub(server.url, timeout=3).index("extractors")


@pytest.mark.parametrize(("status", "tries"), [(500, 4), (404, 1), (None, 4)])
def test_lasting_trouble_is_reported_without_the_password(server, status, tries):
    server.fail(status) if status else server.stall()
    hub = Hub(server.url.replace("//", "//me:hunter2@"), timeout=60 if status else 0.1)
    with pytest.raises(InstallError, match=str(status or "timed out")) as raised:
        hub.index("extractors")
    assert "hunter2" not in str(raised.value)
    wait_until(lambda: len(server.requests) >= tries)
    assert len(server.requests) == tries


@pytest.mark.parametrize(
    ("url", "auth", "message"),
    [
        ("http://me:hunter2@127.0.0.1:{closed}", None, "could not be fetched"),
        ("me:hunter2@127.0.0.1:{port}", None, "not an HTTP address"),
        ("http://127.0.0.1:{port}", "Bearer hunter2\nmore", "characters"),
        ("http://127.0.0.1:{port}", "Bearer hunter2é", "characters"),
    ],
)
def test_bad_settings(server, url, auth, message):
    url = url.format(closed=free_port(), port=server.url.rpartition(":")[2])
    with pytest.raises(InstallError, match=message) as raised:
        Hub(url, auth=auth).index("extractors")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "page", "message"),
    [
        (INDEX, b"<html>", "JSON"),
        (INDEX, {"tap-a": []}, "an index"),
        (INDEX, "large", "larger than the limit"),
        (TAP, [], "not a mapping"),
        (TAP, {**ENTRIES[1]["definition"], "settings": ["a"]}, "'settings' is not a list"),
        (TAP, {**ENTRIES[1]["definition"], "name": "tap-b"}, "the definition of 'tap-a'"),
        (TAP, {**ENTRIES[1]["definition"], "variant": "../../a"}, "cannot be the name"),
    ],
)
def test_bad_replies(server, path, page, message):
    server.pages[path] = b" " * (MAX_BYTES + 1) if page == "large" else page
    with pytest.raises(InstallError, match=message):
        Hub(server.url).definition("extractors", "tap-a")


@pytest.mark.parametrize("name", ["..", "../a", "a/../../b", "/a", "a\0"])
def test_no_name_leads_out_of_the_plugins_folder(server, tmp_path, name):
    server.publish(hub_entry("loaders", name))
    assert Hub(server.url).index("loaders") == []
    with pytest.raises(ConfigurationError):
        lock_path(tmp_path, "loaders", "target-a", name)
    with pytest.raises(ConfigurationError):
        lock_content("loaders", {"name": name, "namespace": "a"})


@pytest.mark.parametrize("by_redirect", [False, True])
def test_the_auth_header_goes_only_to_the_hub(server, by_redirect):
    with StandInHub(ENTRIES, auth="Bearer 1") as private:
        if by_redirect:
            private.redirects[TAP] = server.url + TAP
        else:
            private.pages[INDEX] = server.pages[INDEX]
        with pytest.raises(InstallError, match=r"401 Unauthorized: Log in first.\n.*hub_url_auth"):
            Hub(private.url).index("extractors")
        assert Hub(private.url, auth="Bearer 1").definition("extractors", "tap-a")["pip_url"]
    assert ["Authorization" in request.headers for request in server.requests] == [False]


def test_a_password_in_the_address_also_opens_the_definitions():
    with StandInHub(ENTRIES, auth="Basic bWU6cHc=") as private:
        assert Hub(private.url.replace("//", "//me:pw@")).definition("extractors", "tap-a")


def test_an_at_sign_after_the_host_neither_hides_the_address_nor_shows_a_token(server):
    with pytest.raises(InstallError, match=r"127\.0\.0\.1:\d+/tap@main/a\.yml answered 404"):
        fetch_reference(f"{server.url}/tap@main/a.yml?user=me@example.com&token=hunter2")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("all_proxy", "ftp://me:hunter2@127.0.0.1:9"), ("SSL_CERT_FILE", "gone")],
)
def test_a_proxy_or_certificate_that_cannot_be_used_is_named(server, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InstallError, match=variable.upper()) as raised:
        fetch_reference(server.url)
    assert "hunter2" not in str(raised.value)


def test_a_reference_is_fetched_as_text(server):
    server.pages["/tap.yml"] = "\ufeffname: é\n".encode()
    server.redirects |= {"/moved": "/tap.yml", "/loop": "/loop"}
    assert fetch_reference(f"{server.url}/moved") == "name: é\n"
    with pytest.raises(InstallError, match="redirects more than"):
        fetch_reference(f"{server.url}/loop")
    with pytest.raises(InstallError, match=r"/absent answered 404"):
        fetch_reference(f"{server.url}/absent?token=hunter2")


@pytest.mark.slow
def test_meltano_add_writes_the_same_lock_files(tmp_path):
    (tmp_path / "meltano.yml").write_text("{}")
    with StandInHub([*real_entries(), ORNATE]) as server:
        environ = {**os.environ, "MELTANO_HUB_URL": server.url, "XDG_CACHE_HOME": str(tmp_path)}
        command = [meltano(), "add", "--no-install", "tap-github", "tap-ornate", "target-postgres"]
        subprocess.run([*command, "airflow"], cwd=tmp_path, env=environ, check=True)
        locks = list(tmp_path.glob("plugins/*/*.lock"))
        assert len(locks) >= 4
        for path in locks:
            plugin_type, name = path.parent.name, path.name.partition("--")[0]
            content = Hub(server.url).definition(plugin_type, name)
            assert lock_path(tmp_path, plugin_type, name, content["variant"]) == path
            assert lock_text(content) == path.read_text()


@pytest.mark.slow
def test_every_real_definition_locks_as_in_meltano(tmp_path):
    script = """
import json, sys
from meltano.core.plugin.base import PluginDefinition, StandalonePlugin
locks = []
for entry in json.load(sys.stdin):
    plugin = PluginDefinition(entry["type"], **entry["definition"])
    locks.append(json.dumps(StandalonePlugin.from_variant(plugin.variants[0], plugin).canonical()))
json.dump(locks, open("locks.json", "w"))
"""
    entries = real_entries()
    command = [Path(meltano()).with_name("python"), "-c", script]
    subprocess.run(command, input=json.dumps(entries), text=True, cwd=tmp_path, check=True)
    ours = [json.dumps(lock_content(entry["type"], entry["definition"])) for entry in entries]
    assert ours == json.loads((tmp_path / "locks.json").read_text())
