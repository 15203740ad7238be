"""What a run of dbt says of each node: in its JSON log as it goes, and in run_results.json."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LogEvent = dict[str, Any]

_RESULTS = frozenset({"LogModelResult", "LogSeedResult", "LogSnapshotResult", "LogTestResult"})
_FAULTS = frozenset({"error", "fail", "partial success"})
_MOST_FAULTS_SHOWN = 10
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class LogReader:
    """Turns the log into text, and reports each node once.

    A node that went wrong is reported at the end, since only run_results.json says why. So is a
    node that the log leaves out, as it does with `--quiet` and before dbt 1.4.
    """

    def __init__(self, report: Callable[[LogEvent], None]) -> None:
        self._report = report
        self._reported: set[str] = set()
        self._waiting: dict[str, LogEvent] = {}
        self._faults: list[str] = []

    def read(self, block: bytes) -> str:
        lines = []
        for line in block.splitlines():
            event = _parsed(line)
            lines.append(message_of(event) if event else line.decode(errors="replace"))
            if event and event["info"].get("name") in _RESULTS and node_of(event):
                if went_wrong(event):
                    self._waiting[node_of(event)] = event
                else:
                    self._end(event)
        return "\n".join([*lines, ""])

    def finish(self, run_results: Path | None) -> None:
        for event in [*(_results(run_results) if run_results else ()), *self._waiting.values()]:
            self._end(event)

    def faults(self) -> str:
        """The nodes that failed, each with dbt's message."""
        shown, more = self._faults[:_MOST_FAULTS_SHOWN], len(self._faults) - _MOST_FAULTS_SHOWN
        return "\n".join([*shown, f"And {more} more."] if more > 0 else shown)

    def _end(self, event: LogEvent) -> None:
        if node_of(event) not in self._reported:
            self._reported.add(node_of(event))
            event["info"]["msg"] = message_of(event)
            if status_of(event) in _FAULTS:
                message = textwrap.indent(message_of(event).strip(), "    ")
                self._faults.append(f"{node_of(event)}:\n{message}")
            self._report(event)


def message_of(event: LogEvent) -> str:
    return _COLOUR.sub("", str(event["info"].get("msg") or ""))


def node_of(event: LogEvent) -> str:
    return str(event["data"].get("node_info", {}).get("unique_id") or "")


def status_of(event: LogEvent) -> str:
    status = event["data"]["node_info"].get("node_status")
    if status in (None, "", "None"):  # A model built in batches, as in "PARTIAL SUCCESS (2/3)".
        status = str(event["data"].get("status")).partition(" (")[0]
    return str(status).lower()


def went_wrong(event: LogEvent) -> bool:
    status = status_of(event)
    return status in _FAULTS or (status == "warn" and node_of(event).startswith("test."))


def _parsed(line: bytes) -> LogEvent | None:
    """None for a line that is not one of dbt's events."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict):
        return None
    if "log_version" in event and "msg" in event:  # Before dbt 1.4.
        return {"info": {"msg": event["msg"]}, "data": {}}
    return event if all(isinstance(event.get(part), dict) for part in ("info", "data")) else None


def _results(path: Path) -> Iterator[LogEvent]:
    """The results in the shape that the log gives them. dbt writes none if it is cut short."""
    try:
        run = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return
    if run.get("args", {}).get("which") in ("compile", "generate"):  # `retry` may repeat these.
        return
    for result in run["results"]:
        if result["status"] == "skipped":
            continue
        is_test = result["unique_id"].startswith("test.")
        yield {
            "info": {
                "name": "LogTestResult" if is_test else "LogModelResult",
                "msg": result.get("message"),
                "invocation_id": run["metadata"].get("invocation_id"),
            },
            "data": {
                "node_info": {"unique_id": result["unique_id"], "node_status": result["status"]},
                "execution_time": result.get("execution_time"),
                "num_failures": result.get("failures"),
            },
        }
