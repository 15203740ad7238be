"""What the `env` of a job or a schedule does to a run. Meltano refuses a job that has one."""

import json

import pytest

from tests.support.project import STATE_ID

PAIR = "tap-shop target-files"
RUN_ID = "0190c1a2-7b3e-7c4d-8e5f-123456789abc"


def job(name, **env):
    return {"name": name, "tasks": [PAIR], "env": env}


def test_a_jobs_env_reaches_its_own_tasks_and_no_others(project):
    eu = job("eu", TARGET_FILES_DESTINATION="out/eu", MELTANO_RUN_STATE_ID_SUFFIX="eu")
    project.target["settings"] = [{"name": "destination"}]
    project.save(jobs=[eu, job("plain")])
    result = project.cli("run", "eu", "plain")
    assert "not known" not in result.stderr
    assert (len(project.rows("users", "eu")), len(project.rows("users"))) == (3, 3)
    assert project.cli("state", "list").stdout.split() == [STATE_ID, f"{STATE_ID}:eu"]


def test_the_shell_yields_to_the_job_the_job_to_the_schedule_and_all_to_a_flag(project):
    suffix = "MELTANO_RUN_STATE_ID_SUFFIX"
    schedules = [
        {"name": "plain", "job": "load", "interval": "@daily"},
        {"name": "own", "job": "load", "interval": "@daily", "env": {suffix: "schedule"}},
    ]
    project.save(jobs=[job("load", **{suffix: "job"})], schedules=schedules)
    expected = set()
    for command, winner in [
        ("schedule run plain", "job"),
        ("schedule run own", "schedule"),
        ("schedule run own --state-id-suffix flag", "flag"),
        (f"run {PAIR}", "shell"),
    ]:
        project.cli(*command.split(), env={suffix: "shell"})
        expected.add(f"{STATE_ID}:{winner}")
        assert set(project.cli("state", "list").stdout.split()) == expected


def test_a_switch_may_be_written_as_yaml_writes_it_and_a_run_may_be_named(project):
    project.save(jobs=[job("fresh", MELTANO_RUN_FULL_REFRESH=True, MELTANO_RUN_ID=RUN_ID)])
    project.cli("run", *PAIR.split(), "fresh")
    assert len(project.rows("users")) == 6
    history = json.loads(project.cli("state", "history", "--format=json", STATE_ID).stdout)
    assert [run["run_id"] == RUN_ID for run in history] == [True, False]


def test_a_jobs_timeout_stops_that_job(project):
    project.tap["config"]["hold"] = "release"
    project.save(jobs=[job("brief", MELTANO_RUN_TIMEOUT=0.5)])
    assert "its timeout of 0.5 s" in project.cli("run", "brief", ok=False).stderr


@pytest.mark.parametrize(
    ("variable", "value"),
    [("FULL_REFRESH", "maybe"), ("TIMEOUT", "nan"), ("STATE_STRATEGY", "both"), ("ID", "7")],
)
def test_a_bad_value_is_shown_at_its_line_before_anything_runs(project, variable, value):
    project.save(jobs=[job("plain"), job("bad", **{f"MELTANO_RUN_{variable}": value})])
    stderr = project.cli("run", "plain", "bad", ok=False).stderr
    line = len(project.lines("meltano.yml"))
    assert f"meltano.yml:{line}: MELTANO_RUN_{variable} must be" in stderr
    assert project.tap_calls() == []
