import json
import socket
from contextlib import closing

import dagster as dg
import psutil
import pytest

from meltano_dagster.orchestration.execution.dev_runs import DevRuns
from tests.support.dev_server import dev_server, eventually
from tests.support.environment import free_port, python_path
from tests.support.processes import is_alive


@dg.job
def load(): ...


def started_run(home, server=None):
    """A run as one that was under way leaves it, with the socket of its code server."""
    home.mkdir(parents=True, exist_ok=True)
    tags = {".dagster/grpc_info": json.dumps({"socket": str(server)})} if server else {}
    with dg.DagsterInstance.from_config(str(home)) as instance:
        return instance.create_run_for_job(load, status=dg.DagsterRunStatus.STARTED, tags=tags)


@pytest.mark.slow
def test_dev_runs_schedules_and_sensors_follows_edits_and_tells_of_problems(project):
    project.tap["annotations"] = {"dagster": {"owners": ["nobody"], "grup": "raw"}}
    dead = started_run(project.root / ".meltano/dagster/home", project.root / "gone")
    (packages := project.root / "packages").mkdir()
    project.write(".env", "REGION=from-dotenv\n")
    project.tap["config"]["region"] = "$REGION"
    often = {"name": "often", "interval": "* * * * *", "job": "load", "env": {"REGION": "eu"}}
    project.save(
        jobs=[
            {"name": "load", "tasks": ["tap-shop target-files"]},
            {"name": "tidy", "tasks": ["tool:one"], "annotations": {"dagster": {"after": "load"}}},
        ],
        schedules=[often],
    )

    def succeeded(job):
        return [run for run in server.runs() if (run["jobName"], run["status"]) == (job, "SUCCESS")]

    def output():
        return "\n".join(project.lines("output.txt"))

    with dev_server(project, env={"PYTHONPATH": python_path(packages)}) as server:
        eventually(lambda: "Dagster is ready" in output())
        server.switch("start", "sensor", "tidy_after")
        eventually(lambda: "tidy_after skipped" in output())
        server.switch("start", "schedule", "often")  # The dead run must not hold it up.
        eventually(lambda: len(server.runs()) > 1)
        server.switch("reset", "schedule", "often")
        [tidy] = eventually(lambda: succeeded("tidy"))
        [scheduled] = succeeded("load")

        project.write("meltano.yml", "jobs: [")
        eventually(lambda: "shows the project as it was" in output())
        assert "target-files/tap-shop/users" in server.assets()
        project.source(users=3, orders=5, refunds=1)
        project.save(project_id="edited")
        eventually(lambda: "target-files/tap-shop/refunds" in server.assets())

        statuses = {run["runId"]: run["status"] for run in server.runs()}

        eventually(lambda: "has reloaded" in output())
        project.write("packages/dagster_dbt.py", "raise ImportError('a broken install')")
        project.save(project_id="edited again")
        eventually(lambda: "could not load the definitions" in output())
        hang = f"import pathlib, time; pathlib.Path({str(project.root / 'loading')!r}).touch()"
        project.write("packages/dagster_dbt.py", f"{hang}; time.sleep(3600)")
        project.save(project_id="edited, and stopped before it has reloaded")
        eventually((project.root / "loading").exists)
        descendants = psutil.Process(server.process.pid).children(recursive=True)

    assert {"key": "dagster/sensor_name", "value": "tidy_after"} in tidy["tags"]
    assert {"key": "dagster/schedule_name", "value": "often"} in scheduled["tags"]
    assert project.tap_calls()[-1]["config"]["region"] == "eu"
    assert len(project.rows("orders")) == 5
    assert statuses[dead.run_id] == "FAILURE"
    assert f"marked as failed: {dead.run_id[:8]}" in output()
    assert "Dagster could not load the definitions: ImportError: a broken" in output()
    assert output().count("has reloaded") == 1
    assert output().count("could not load the definitions") == 1
    assert output().count("Did you mean 'group'?") == 1
    assert "Dagster refuses an annotation" in output()
    assert "Warning:" not in output()
    assert "did not terminate cleanly" not in output(), "Ctrl-C waited for the reload"
    assert server.process.returncode == 0
    assert [each for each in descendants if is_alive(each)] == []


@pytest.mark.parametrize("is_private", [True, False])
def test_dev_fails_only_its_own_runs_whose_server_is_gone(tmp_path, monkeypatch, is_private):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.create_server("alive", family=socket.AF_UNIX):
        runs = [started_run(tmp_path, server) for server in ("alive", "gone", None)]
        with closing(DevRuns(tmp_path, is_private=is_private)) as dev_runs:
            dev_runs.end_abandoned(as_failed=True)

    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        failed = [instance.get_run_by_id(run.run_id).is_failure for run in runs]
    assert failed == [False, is_private, is_private]


@pytest.mark.parametrize("config", [None, "run_storag: {}"])
def test_dev_says_when_it_cannot_use_dagsters_home(project, config):
    if config:
        project.write("home/dagster.yaml", config)

    result = project.cli("dev", "--port", free_port(), env={"DAGSTER_HOME": "home"}, ok=False)

    assert "Correct DAGSTER_HOME" in result.stderr


def test_dev_says_when_its_port_is_taken(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.cli("dev", "--port", taken.getsockname()[1], ok=False)

    assert "Choose another port with --port" in result.stderr
