import json
import subprocess
import sys

import pytest
import yaml

from tests.support.environment import meltano
from tests.support.hub import API
from tests.support.packages import git_repository, wheel

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "words",
    ["extractor tap-crm", "extractors tap-crm", "tap-crm", "--plugin-type extractor tap-crm"],
)
def test_either_order_writes_the_entry_and_the_lock(project, hub, words):
    before = "# Ours.\n" + (project.root / "meltano.yml").read_text()
    project.write("meltano.yml", before)
    assert "variant 'acme'" in project.cli("add", *words.split()).stderr
    after = (project.root / "meltano.yml").read_text()
    assert after.replace("  - name: tap-crm\n    variant: acme\n", "") == before != after
    assert list(project.locks()) == ["tap-crm--acme.lock"]


def test_meltano_runs_what_init_and_add_made(project, hub, tmp_path):
    pip_url = git_repository(tmp_path / "repository", "greeter")
    hub.add("utilities", "greeter", pip_url=pip_url)
    project.cli("init", ".", "--force")
    project.cli("add", "tap-crm", "target-disk", "greeter")
    project.cli("add", "tap-crm", "--as", "tap-old", "--variant", "other")
    project.cli("lock", "--packages")
    project.cli("install", "--frozen")
    assert project.cli("check", "--strict").stdout == "0 errors, 0 warnings.\n"
    files, hub.requests = project.files(), []
    words = ["run", "--no-install", "tap-crm", "target-disk", "tap-old", "target-disk", "greeter"]
    result = subprocess.run([meltano(), *words], cwd=project.root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "greeter 1.0" in result.stdout + result.stderr
    assert len(project.rows("users", "target-disk")) == 6
    assert files.items() <= project.files().items()
    assert hub.requests == []


def test_inheriting(project, hub):
    project.cli("add", "tap-crm", "--as", "tap-eu", "--variant", "other")
    project.cli("add", "tap-us", "--inherit-from", "tap-eu")
    project.cli("add", "second", "--inherit-from", "target-files")
    assert list(project.entries("extractors").values())[1:] == [
        {"name": "tap-eu", "inherit_from": "tap-crm", "variant": "other"},
        {"name": "tap-us", "inherit_from": "tap-eu"},
    ]
    project.cli("run", "tap-us", "second")
    assert len(project.rows("users")) == 3
    listed = json.loads(project.cli("plugin", "list", "--format=json").stdout)
    assert [(p["inherit_from"], p["variant"], p["custom"]) for p in listed[:3]] == [
        (None, None, True),
        ("tap-crm", "other", False),
        ("tap-eu", "other", False),
    ]


def test_a_second_variant_leaves_a_plugin_with_the_one_that_it_had(project, hub):
    project.document["plugins"]["extractors"].append({"name": "tap-crm", "variant": "other"})
    project.save().cli("lock")
    del project.document["plugins"]["extractors"][1]["variant"]
    project.save().cli("add", "tap-crm", "--as", "tap-new", "--variant", "acme")
    listed = json.loads(project.cli("plugin", "list", "--format=json").stdout)
    assert [plugin["variant"] for plugin in listed[1:3]] == ["other", "acme"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tap-crm tap-cmr", "Did you mean 'tap-crm'?"),
        ("nowhere", "The Hub has no plugin 'nowhere'"),
        ("tap-crm --variant acem", "Did you mean 'acme'?"),
        ("tap-crm --as ../out", "cannot be the name"),
        ("tap-crm --as a:b", "cannot be the name"),
        ("extractor", "Name the plugin"),
        ("loader tap-crm --plugin-type extractor", "different types"),
        ("tap-a tap-b --as tap-c", "one plugin at a time"),
        ("tap-shop --no-update", "already has"),
        ("tap-shop --inherit-from tap-crm", "does not inherit"),
        ("needy", "no 'files-gone'"),
        ("tap-odd", "'number' is not a kind"),
        ("transform tap-crm", "has no dbt"),
        ("--from-ref source.json", "not a plugin's definition"),
        ("--from-ref absent.yml", "cannot be read"),
    ],
)
def test_a_refusal_changes_no_file(project, hub, words, message):
    hub.add("utilities", "needy", requires={"files": [{"name": "files-gone"}]})
    hub.add("extractors", "tap-odd", settings=[{"name": "size", "kind": "number"}])
    hub.add("transforms", "tap-crm")
    before = project.files()
    assert message in project.cli("add", *words.split(), ok=False).stderr
    assert project.files() == before


def test_a_failed_request_changes_no_file(project, hub):
    del hub.pages[f"{API}/plugins/loaders/target-disk--acme"]
    before = project.files()
    assert "404" in project.cli("add", "tap-crm", "target-disk", ok=False).stderr
    readonly = {"MELTANO_PROJECT_READONLY": "true"}
    assert "read-only" in project.cli("add", "tap-crm", ok=False, env=readonly).stderr
    assert project.files() == before


def test_a_failed_install_leaves_a_plugin_that_can_be_mended(project, hub):
    hub.add("utilities", "greeter", pip_url="greeter --no-index --find-links wheels")
    (project.root / "wheels").mkdir()
    stderr = project.cli("add", "greeter", ok=False).stderr
    assert "Added, but not installed: greeter." in stderr
    assert "No solution found" in stderr
    wheel(project.root / "wheels", "greeter")
    project.cli("install", "greeter")
    assert project.cli("invoke", "--no-install", "greeter").stdout == "greeter 1.0\n"


def test_adding_again_updates_but_keeps_what_the_user_chose(project, hub):
    def add_again(pip_url):
        hub.add("utilities", "greeter", pip_url=pip_url)
        project.cli("add", "greeter", "--no-install")
        assert project.locks()["greeter--acme.lock"]["pip_url"] == pip_url
        return project.entries("utilities")["greeter"]

    add_again("./one")
    assert add_again("./two")["pip_url"] == "./two"
    mine = {"name": "greeter", "variant": "acme", "pip_url": "./mine", "config": {"a": 1}}
    project.document["plugins"]["utilities"].append(mine)
    project.save()
    assert add_again("./three") == mine
    stderr = project.cli("add", "greeter", "--variant", "other", ok=False).stderr
    assert "in the variant 'acme'" in stderr


def test_a_python_is_chosen_if_this_one_is_not_supported(project, hub):
    running = "{}.{}".format(*sys.version_info)
    hub.add("mappers", "old", supported_python_versions=["3.9", "3.8"])
    hub.add("mappers", "new", supported_python_versions=[running, "3.99"])
    project.cli("add", "old", "new")
    assert [each.get("python") for each in project.entries("mappers").values()] == [
        "python3.9",
        None,
    ]


def test_a_custom_plugin_is_asked_for(project, hub):
    answers = ["", "n", "bin/tap", "catalog, discover", "size:nubmer", "source, size:integer"]
    result = project.cli("add", "--custom", "extractor", "crm", input="\n".join([*answers, ""]))
    assert "'size:nubmer' is not" in result.stdout
    assert project.entries("extractors")["crm"] == {
        "name": "crm",
        "namespace": "crm",
        "executable": "bin/tap",
        "capabilities": ["catalog", "discover"],
        "settings": [{"name": "source"}, {"name": "size", "kind": "integer"}],
    }
    project.cli("run", "crm", "target-files", env={"CRM_SOURCE": "source.json"})
    assert (len(project.rows("orders")), hub.requests) == (5, [])


@pytest.mark.parametrize("by_address", [False, True])
def test_a_definition_from_a_reference(project, hub, by_address):
    definition = {**project.extractor("tap-ref"), "keywords": ["api"], "select": ["users.*"]}
    definition["settings"] = [{"name": "source", "value": definition.pop("config")["source"]}]
    hub.pages["/ref.yml"] = project.write("ref.yml", yaml.safe_dump(definition)).read_bytes()
    project.cli("add", "tap-ref", "--from-ref", f"{hub.url}/ref.yml" if by_address else "ref.yml")
    assert "warning" not in project.cli("run", "tap-ref", "target-files").stderr
    assert (len(project.rows("users")), project.rows("orders"), project.locks()) == (3, [], {})


def test_a_required_bundle_adds_files_and_replaces_none(project, hub, tmp_path):
    names = ["__init__.py", "new/a.txt", "mine.txt", "linked/b.txt", "dangling"]
    bundle = wheel(tmp_path, "files-kit", files={f"bundle/{name}": "theirs" for name in names})
    hub.add("files", "files-kit", pip_url=str(bundle))
    hub.add("utilities", "kit", requires={"files": [{"name": "files-kit", "variant": "acme"}]})
    project.write("mine.txt", "mine")
    (outside := tmp_path / "outside").mkdir()
    (project.root / "linked").symlink_to(outside)
    (project.root / "dangling").symlink_to(outside / "c.txt")
    stderr = project.cli("add", "kit").stderr
    assert "Kept your mine.txt" in stderr
    assert "Left out linked/b.txt" in stderr
    assert [project.lines(name) for name in names] == [[], ["theirs"], ["mine"], [], []]
    assert list(outside.iterdir()) == []
    assert project.entries("files") == {}

    hub.add("files", "files-kit", pip_url=str(bundle), update={"new/a.txt": True})
    project.cli("add", "files-kit")
    assert list(project.entries("files")) == ["files-kit"]


def test_a_package_that_is_no_bundle(project, hub, tmp_path):
    hub.add("files", "files-kit", pip_url=str(wheel(tmp_path, "files-kit")))
    assert "no `bundle` folder" in project.cli("add", "files", "files-kit", ok=False).stderr
