import json
import subprocess

import pytest

from meltano_dagster.project.project import MeltanoProject
from tests.support.environment import CLI
from tests.support.hub import StandInHub


def test_a_new_project_is_ready_to_prepare(project):
    assert "cd 'my shop'" in project.cli("init", input="my shop\n").stdout
    made = MeltanoProject(project.root / "my shop")
    assert (list(made.environments), made.warnings) == (["dev", "staging", "prod"], ())
    assert made.settings["send_anonymous_usage_stats"].value is False
    assert len(made.settings["project_id"].value) == 36
    project.cli("--cwd", "my shop", "prepare")


def test_it_replaces_a_project_only_by_force_and_extends_gitignore(project):
    project.write(".gitignore", "/.meltano/\nmine")
    before = project.files()
    assert "--force" in project.cli("init", ".", ok=False).stderr
    assert "cannot be edited" in project.cli("init", "source.json", ok=False).stderr
    assert project.files() == before
    project.cli("init", ".", "--force", "--no-usage-stats")
    assert project.lines(".gitignore") == ["/.meltano/", "mine", ".env", ".venv"]
    assert project.entries("extractors") == {}


@pytest.mark.slow
def test_discover_needs_no_project(hub, tmp_path):
    lines = subprocess.check_output([CLI, "discover"], cwd=tmp_path, text=True).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["extractor", "tap-crm", "acme,", "other"],
        ["loader", "target-disk", "acme"],
    ]


@pytest.mark.slow
def test_searching_the_hub(project, hub):
    assert "tap-crm" not in project.cli("discover", "loaders").stdout
    assert "Did you mean 'loaders'?" in project.cli("discover", "loaderz", ok=False).stderr
    listed = json.loads(project.cli("hub", "list", "CRM", "--all", "--format=json").stdout)
    assert [(p["variant"], p["default"]) for p in listed] == [("acme", True), ("other", False)]


@pytest.mark.slow
def test_the_project_names_its_hub_and_the_credentials(project, monkeypatch):
    monkeypatch.delenv("MELTANO_HUB_URL")
    with StandInHub(auth="Bearer sesame") as hub:
        project.save(hub_url=hub.url)
        assert "hub_url_auth" in project.cli("hub", "ping", ok=False).stderr
        project.write(".env", "MELTANO_HUB_URL_AUTH='Bearer sesame'")
        project.cli("hub", "ping")
