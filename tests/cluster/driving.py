"""A running cluster, driven through the API that Dagster's UI uses."""

import json
import re

import psutil
from dotenv import dotenv_values

from tests.support.dev_server import LOCATION, DevServer, eventually

WORKERS = {"worker-1", "worker-2"}
_LAUNCHED = "{ __typename ... on LaunchRunSuccess { run { runId } } ... on Error { message } }"
_EVENTS = """
query($id: ID!) { logsForRun(runId: $id) { ... on EventConnection { events {
  __typename
  ... on MessageEvent { stepKey message }
  ... on ExecutionStepFailureEvent { error { message } }
  ... on EngineEvent { metadataEntries { label ... on TextMetadataEntry { text } } }
} } } }
"""


class Cluster(DevServer):
    def __init__(self, process, port, project, home, output):
        super().__init__(process, port)
        self.project, self.home, self.output = project, home, output
        self.outside = project.root.with_name("outside")

    def launch(self, job, *, assets=None, config=None, tags=None):
        selector = {**LOCATION, "jobName": job}
        if assets:
            selector["assetSelection"] = [{"path": key.split("/")} for key in assets]
        parameters = {
            "selector": selector,
            "runConfigData": config or {},
            "executionMetadata": {
                "tags": [{"key": key, "value": value} for key, value in (tags or {}).items()]
            },
        }
        call = f"mutation($p: ExecutionParams!) {{ launchRun(executionParams: $p) {_LAUNCHED} }}"
        return _run_id(self.query(call, p=parameters))

    def execute_again_from_failure(self, run):
        call = "mutation($p: ReexecutionParams!) { launchRunReexecution(reexecutionParams: $p) "
        parameters = {"parentRunId": run, "strategy": "FROM_FAILURE"}
        return _run_id(self.query(f"{call}{_LAUNCHED} }}", p=parameters))

    def terminate(self, run):
        self.query("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run)

    def outcome(self, run):
        def ended():
            [status] = [each["status"] for each in self.runs() if each["runId"] == run]
            return status in ("SUCCESS", "FAILURE", "CANCELED") and status

        return eventually(ended)

    def events(self, run):
        return self.query(_EVENTS, id=run)["events"]

    def failures(self, run):
        return {e["stepKey"]: e["error"]["message"] for e in self.events(run) if "error" in e}

    def workers(self, run):
        """By step, the worker that Dagster says has executed it."""
        return {
            event["stepKey"]: entry["text"].partition("@")[0]
            for event in self.events(run)
            for entry in event.get("metadataEntries", ())
            if entry["label"] == "Celery worker"
        }

    def copy_of(self, worker):
        return self.home / worker / "projects" / self.project.root.name

    def process_of(self, worker):
        pids = re.findall(rf"Started {worker}, as process (\d+)", self.output.read_text())
        return psutil.Process(int(pids[-1]))

    def holder_of(self, *extractors):
        """Wait until one of these is held; return it and the worker in whose copy it runs."""

        def held():
            return [path for name in extractors for path in self.outside.glob(f"{name}.*")]

        [mark, *_] = eventually(held)
        directory = psutil.Process(int(mark.suffix[1:])).cwd()
        [worker] = [each for each in WORKERS if str(self.copy_of(each)) == directory]
        return mark.stem, worker

    def release(self, extractor):
        (self.outside / extractor).touch()

    def ids(self, loader):
        """By stream, the rows that have arrived."""
        return {
            path.stem: [json.loads(line)["id"] for line in path.read_text().splitlines()]
            for path in (self.outside / loader).glob("*.jsonl")
        }

    def bookmarks(self, state_id):
        variables = dotenv_values(self.home / "variables")
        state = json.loads(self.project.cli("state", "get", state_id, env=variables).stdout)
        marks = state.get("singer_state", {}).get("bookmarks", {})
        return {stream: mark["offset"] for stream, mark in marks.items()}


def _run_id(reply):
    assert "run" in reply, reply
    return reply["run"]["runId"]
