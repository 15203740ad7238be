import socket

import psutil
import pytest

from tests.support.dev_server import dev_server, eventually
from tests.support.processes import is_alive

pytestmark = pytest.mark.slow


def test_dev_runs_schedules_and_sensors_and_follows_edits(project):
    project.write(".env", "REGION=from-dotenv\n")
    project.tap["config"]["region"] = "$REGION"
    project.save(
        jobs=[
            {"name": "load", "tasks": ["tap-shop target-files"]},
            {"name": "tidy", "tasks": ["tool:one"], "annotations": {"dagster": {"after": "load"}}},
        ],
        schedules=[
            {
                "name": "often",
                "interval": "* * * * *",
                "job": "load",
                "env": {"REGION": "scheduled"},
            }
        ],
    )

    def succeeded(job):
        return [run for run in server.runs() if (run["jobName"], run["status"]) == (job, "SUCCESS")]

    with dev_server(project) as server:
        server.switch_on("sensor", "tidy_after")
        server.switch_on("schedule", "often")
        project.write("meltano.yml", "jobs: [")
        eventually(lambda: "shows the project as it was" in "".join(project.lines("output.txt")))
        assert "target-files/tap-shop/users" in server.assets()
        project.source(users=3, orders=5, refunds=1)
        project.save(project_id="edited")
        eventually(lambda: "target-files/tap-shop/refunds" in server.assets())

        [*_, tidy] = eventually(lambda: succeeded("tidy"))
        [*_, load] = succeeded("load")
        descendants = psutil.Process(server.process.pid).children(recursive=True)

    assert {"key": "dagster/schedule_name", "value": "often"} in load["tags"]
    assert {"key": "dagster/sensor_name", "value": "tidy_after"} in tidy["tags"]
    assert project.tap_calls()[0]["config"]["region"] == "scheduled"
    assert len(project.rows("orders")) == 5
    assert server.process.returncode == 0
    assert [each for each in descendants if is_alive(each)] == []


def test_dev_says_when_its_port_is_taken(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.cli("dev", "--port", taken.getsockname()[1], ok=False)

    assert "Choose another port with --port" in result.stderr
