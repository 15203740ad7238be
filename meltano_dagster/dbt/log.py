"""dbt's JSON log, which says how each node has ended as the run goes."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from meltano_dagster.dbt.results import LogEvent, read_results

_RESULT = re.compile("Log(Model|Seed|Snapshot|Test|Freshness)Result")
_FAULTS = frozenset({"error", "fail", "partial success", "runtime error"})
_BATCH_SUMMARY = re.compile(r"ERROR|PARTIAL SUCCESS \(.*\)")
_MOST_FAULTS_SHOWN = 10
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class LogReader:
    """A reader that turns the log into text, and reports each node once.

    A source, and a node that went wrong, is reported at the end, since only the file of results
    says why. So is a node that the log leaves out, as it does with `--quiet` and before dbt 1.4.
    """

    def __init__(self, report: Callable[[LogEvent], None]) -> None:
        self._report = report
        self._reported: set[str] = set()
        self._waiting: dict[str, LogEvent] = {}
        self._faults: list[str] = []
        self._batch_errors: dict[str, str] = {}

    def read(self, block: bytes) -> str:
        lines = []
        for line in block.splitlines():
            event = _parsed(line)
            lines.append(message_of(event) if event else line.decode(errors="replace"))
            if event and node_of(event):
                self._note(event)
        return "\n".join([*lines, ""])

    def finish(self, results: Path | None) -> None:
        for event in [*(read_results(results) if results else ()), *self._waiting.values()]:
            self._end(event)

    def faults(self) -> str:
        """The nodes that failed, each with dbt's message."""
        shown, more = self._faults[:_MOST_FAULTS_SHOWN], len(self._faults) - _MOST_FAULTS_SHOWN
        return "\n".join([*shown, f"And {more} more."] if more > 0 else shown)

    def _note(self, event: LogEvent) -> None:
        node, name = node_of(event), str(event["info"].get("name"))
        if name == "GenericExceptionOnRun":  # The result says only "PARTIAL SUCCESS (2/3)".
            self._batch_errors.setdefault(node, message_of(event))
        elif name == "RunResultError" and node in self._waiting:
            # sources.json leaves out a source that could not be read.
            self._waiting[node]["info"]["msg"] = message_of(event).strip()
        elif _RESULT.fullmatch(name) and (went_wrong(event) or node.startswith("source.")):
            self._waiting[node] = event
        elif _RESULT.fullmatch(name):
            self._end(event)

    def _end(self, event: LogEvent) -> None:
        if node_of(event) not in self._reported:
            self._reported.add(node_of(event))
            event["info"]["msg"] = message_of(event)
            if _BATCH_SUMMARY.fullmatch(message_of(event)) and node_of(event) in self._batch_errors:
                event["info"]["msg"] += f"\n{self._batch_errors[node_of(event)]}"
            if has_failed(event):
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


def has_failed(event: LogEvent) -> bool:
    return status_of(event) in _FAULTS


def went_wrong(event: LogEvent) -> bool:
    """A model that warns has been built, but a test or a source that warns has not passed."""
    is_check = node_of(event).startswith(("test.", "source."))
    return has_failed(event) or (is_check and status_of(event) == "warn")


def was_built(event: LogEvent) -> bool:
    """With `no-op` and `reused`, dbt found the table as it should be."""
    is_table = node_of(event).startswith(("model.", "seed.", "snapshot."))
    return is_table and status_of(event) in ("success", "warn", "no-op", "reused")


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
