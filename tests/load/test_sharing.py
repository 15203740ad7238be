"""Runs that meet: ours with ours, and ours with Meltano's."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.environment import CLI, meltano
from tests.support.marks import further
from tests.support.project import STATE_ID, Project, wait_until
from tests.support.unruly import PAIR, output, rewrite


def holding(project, **settings):
    project.tap["config"]["hold"] = "release"
    return project.save(**settings)


def race(projects):
    """Start a run in each at once. One must hold the state ID, and all the others be refused."""
    with ExitStack() as stack:
        runs = [stack.enter_context(project.started(*PAIR)) for project in projects]
        wait_until(lambda: sum(run.poll() is not None for run in runs) >= len(runs) - 1, 60)
        for project in projects:
            project.write("release", "")
        assert sorted(run.wait(60) for run in runs) == [0] + [1] * (len(runs) - 1)
    assert sum(len(project.tap_calls()) for project in set(projects)) == 1
    refusals = sum(output(project).count("is in use by") for project in set(projects))
    assert refusals == len(runs) - 1


def test_runs_started_together_on_a_new_database_do_not_overlap(project):
    race([holding(project)] * 4)


@pytest.mark.slow
def test_two_copies_of_a_project_share_state_and_lock_on_postgres(tmp_path, postgres):
    copies = [holding(Project(tmp_path / name), database_uri=postgres.uri) for name in "ab"]
    race(copies * 2)
    for copy in copies:
        copy.cli(*PAIR)
    assert sum(len(copy.rows("orders")) for copy in copies) == 5


@pytest.mark.slow
def test_a_killed_run_on_another_host_frees_the_state_id_at_once(tmp_path, postgres):
    first, second = (Project(tmp_path / name).save(database_uri=postgres.uri) for name in "ab")
    first.tap["config"].update(hold="release", hold_after="users")
    with first.save().started(*PAIR) as run:
        wait_until(lambda: second.bookmarks() == {"users": 3}, 30)
        run.kill()
    second.cli(*PAIR)
    assert (len(second.rows("users")), len(second.rows("orders"))) == (0, 5)


def test_force_starts_beside_a_holder(project):
    with holding(project).started(*PAIR):
        project.held()
        project.cli(*PAIR, "--force", env={"TAP_SHOP_HOLD": "source.json"})
    assert project.bookmarks() == {"users": 3, "orders": 5}


def test_runs_of_one_tap_to_two_loaders_share_no_file(project):
    project.document["plugins"]["loaders"].append(project.loader("target-other"))
    loaders = ("target-files", "target-other")
    for loader in loaders:
        project.save().cli("run", "tap-shop", loader)
    rewrite(project, "tap", "say(' '.join(sys.argv[2::2]) + '\\n'); wait_for('go')")
    with ExitStack() as stack:
        for loader in loaders:
            stack.enter_context(project.started("run", "tap-shop", loader))
        wait_until(lambda: output(project).count("config.json") == 2, 30)
        files = [word for word in output(project).split() if word.endswith(".json")]
        assert len(set(files)) == 6
        assert {Path(file).stat().st_mode & 0o777 for file in files} == {0o600}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["meltano", further("us")])
def test_meltano_and_we_take_turns(project, first):
    project.tap["config"].update(hold="release", hold_after="orders")
    project.save()
    ours = [CLI]
    programs = [[meltano()], ours] if first == "meltano" else [ours, [meltano()]]
    options = {"cwd": project.root, "stderr": subprocess.PIPE, "text": True}
    options["env"] = {**os.environ, "XDG_STATE_HOME": str(project.root), "COLUMNS": "200"}

    for turn, (holder, other) in enumerate([programs, programs[::-1]], 1):
        project.source(users=2 * turn, orders=3 * turn)
        for path in project.root.glob("release*"):
            path.unlink()
        with subprocess.Popen([*holder, *PAIR], **options) as run:
            try:
                project.held()
                refused = subprocess.run([*other, *PAIR], timeout=60, **options)
            finally:
                project.write("release", "")
            log = run.communicate()[1]
        assert run.returncode == 0, log
        assert refused.returncode == 1
        assert ("in use by Meltano" if other is ours else "already running") in refused.stderr

    assert [row["id"] for row in project.rows("orders")] == [1, 2, 3, 4, 5, 6]
    theirs = subprocess.check_output([meltano(), "state", "get", STATE_ID], **options)
    assert json.loads(theirs) == json.loads(project.cli("state", "get", STATE_ID).stdout)
