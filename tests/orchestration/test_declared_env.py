"""What the `env` of a schedule or a job does to a run in Dagster, and the plugins' versions."""

import json

import pytest

from tests.support.dagster import failure, materialize, materialized, rows, run_job
from tests.support.packages import wheel
from tests.support.project import STATE_ID

PAIR = {"extractor": "tap-shop", "loader": "target-files"}


def run_schedule(defs, name, **options):
    job = defs.resolve_schedule_def(name).job.name
    return run_job(defs, job, tags={"meltano/schedule": name}, **options)


def schedule(name, runs=None, **env):
    env = {f"MELTANO_RUN_{key}": value for key, value in env.items()}
    return {"name": name, "interval": "@daily", **(runs or {"job": "load"}), "env": env}


def state_ids(project):
    return project.cli("state", "list").stdout.split()


def test_a_schedules_env_drives_the_options_and_the_daemons_does_not(project, define, monkeypatch):
    run_id = "0190c1a2-7b3e-7c4d-8e5f-123456789abc"
    project.document["jobs"] = [{"name": "load", "tasks": "tap-shop target-files"}]
    project.document["schedules"] = [
        schedule("trial", NO_STATE_UPDATE="true"),
        schedule("plain"),
        schedule("fresh", FULL_REFRESH=True),
        schedule("eu", STATE_ID_SUFFIX="eu", ID=run_id),
        schedule("pair", PAIR, FULL_REFRESH="1", STATE_ID_SUFFIX="eu", NO_STATE_UPDATE="1"),
    ]
    defs = define()
    monkeypatch.setenv("MELTANO_RUN_FULL_REFRESH", "true")
    names = ["trial", "plain", "plain", "fresh", "eu", "pair", "pair"]
    assert [rows(run_schedule(defs, name))["users"] for name in names] == [3, 3, 0, 3, 3, 3, 3]
    assert sorted(state_ids(project)) == [STATE_ID, f"{STATE_ID}:eu", "pair"]
    history = project.cli("state", "history", "--format=json", f"{STATE_ID}:eu").stdout
    assert json.loads(history)[0]["run_id"] == run_id


def test_a_schedules_timeout_fails_its_run(project, define):
    project.document["jobs"] = [{"name": "load", "tasks": "tap-shop target-files"}]
    project.document["schedules"] = [schedule("brief", TIMEOUT=1)]
    project.tap["config"]["hold"] = "release"
    assert "its timeout of 1 s" in failure(run_schedule(define(), "brief", ok=False))


def test_a_jobs_env_yields_to_its_schedules_and_both_to_the_launchpad(project, define):
    env = {"MELTANO_RUN_STATE_ID_SUFFIX": "job", "TARGET_FILES_DESTINATION": "out/job"}
    project.document["jobs"] = [{"name": "load", "tasks": "tap-shop target-files", "env": env}]
    project.document["schedules"] = [schedule("own", STATE_ID_SUFFIX="schedule")]
    defs = define()
    run_job(defs, "load")
    run_schedule(defs, "own")
    run_schedule(defs, "own", state_id_suffix="launch")
    assert sorted(state_ids(project)) == [f"{STATE_ID}:{x}" for x in ("job", "launch", "schedule")]
    assert (len(project.rows("users", "job")), project.rows("users")) == (9, [])


@pytest.mark.slow
def test_a_materialization_names_the_version_of_its_extractor(project, define, tmp_path):
    code = "import os, sys; os.execv('bin/tap', ['tap', *sys.argv[1:]])"
    package = wheel(tmp_path, "tap-shop", "1.2.3", code=code)
    project.tap |= {"pip_url": str(package), "executable": "tap-shop"}
    facts = materialized(materialize(define()))
    assert {each["meltano/extractor_version"] for each in facts.values()} == {"1.2.3"}
