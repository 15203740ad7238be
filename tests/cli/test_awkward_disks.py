"""Odd paths and full disks: a command works, or says why not and loses nothing."""

import resource
import subprocess

import pytest

from tests.support.environment import CLI
from tests.support.project import STATE_ID, Project

PAIR = ("run", "tap-shop", "target-files")


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    """Under `with_room_for`, Python would cut its bytecode short, and break every later test."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def with_room_for(size):
    """No file can grow past `size`, which a program meets as it would a full disk."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def test_a_path_with_spaces_and_accents(tmp_path):
    project = Project(tmp_path / "Données d'été" / "100% #1?")
    project.cli(*PAIR)
    project.source(users=4, orders=5)
    project.cli(*PAIR)
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3, 4]
    assert "2 streams" in project.cli("prepare").stdout


def test_an_edit_that_does_not_fit_leaves_the_file_whole(project):
    before = {path: path.read_bytes() for path in project.root.iterdir() if path.is_file()}
    failed = project.cli("job", "add", "all", "--tasks", "tool", ok=False, **with_room_for(100))
    assert "meltano.yml: The file cannot be written" in failed.stderr
    assert {path: path.read_bytes() for path in project.root.iterdir() if path.is_file()} == before


def test_a_database_with_no_room_keeps_its_state(project):
    project.cli(*PAIR)
    project.source(users=4, orders=5)
    assert "disk has room" in project.cli(*PAIR, ok=False, **with_room_for(4096)).stderr
    assert project.bookmarks() == {"users": 3, "orders": 5}
    project.cli(*PAIR)
    assert [row["id"] for row in project.rows("users")] == [1, 2, 3, 4]


def test_a_system_folder_elsewhere_leaves_the_project_unwritten(project, tmp_path):
    project.tap["config"].pop("calls")
    project.target["config"]["destination"] = str(tmp_path / "out")
    project.save()
    before = sorted(project.root.rglob("*"))
    elsewhere = {"MELTANO_SYS_DIR_ROOT": str(tmp_path / "system")}
    project.cli("prepare", env=elsewhere)
    project.cli(*PAIR, env=elsewhere)
    assert STATE_ID in project.cli("state", "list", env=elsewhere).stdout
    assert sorted(project.root.rglob("*")) == before


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_is_an_error(project, monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with (project.root / "output.txt").open("w") as output:
        result = subprocess.run(
            [CLI, "state", "export"],
            cwd=project.root,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            **with_room_for(1),
        )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: [failed] The output is incomplete")
    assert len(result.stderr.splitlines()) == 2


def test_a_path_that_the_system_refuses_is_named(project):
    name = "x" * 300
    failed = project.cli("--env-file", name, "state", "list", ok=False)
    assert f"{name}: It cannot be used: File name too long." in failed.stderr
