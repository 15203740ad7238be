"""dbt's JSON log, which says how each node has ended as the run goes."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from meltano_dagster.dbt.results import read_results
from meltano_dagster.masking.escapes import plain
from meltano_dagster.runtime.events import DbtNodeEnded

_RESULT = re.compile("Log(Model|Seed|Snapshot|Test|Freshness)Result")
_BATCH_SUMMARY = re.compile(r"ERROR|PARTIAL SUCCESS \(.*\)")
_MOST_FAULTS_SHOWN = 10


class LogReader:
    """A reader that turns the log into text, and reports each node once.

    A source, and a node that went wrong, is reported at the end, since only the file of results
    says why. So is a node that the log leaves out, as it does with `--quiet` and before dbt 1.4.
    """

    def __init__(self, report: Callable[[DbtNodeEnded], None]) -> None:
        self._report = report
        self._reported: set[str] = set()
        self._waiting: dict[str, DbtNodeEnded] = {}
        self._faults: list[str] = []
        self._batch_errors: dict[str, str] = {}

    def read(self, block: bytes) -> str:
        """Take in some whole lines of the log, and return them as dbt would print them."""
        lines = []
        for line in block.splitlines():
            if event := _parsed(line):
                message = plain(str(event["info"].get("msg") or ""))
                lines.append(message)
                self._note(event["info"], event["data"], message)
            else:
                lines.append(line.decode(errors="replace"))
        return "\n".join([*lines, ""])

    def finish(self, results: Path | None) -> None:
        """Report the nodes that are left, from dbt's file of results if it wrote one."""
        written = read_results(results) if results else ()
        for node in [*written, *self._waiting.values()]:
            self._end(node)

    def faults(self) -> str:
        """The nodes that failed, each with dbt's message."""
        shown, more = self._faults[:_MOST_FAULTS_SHOWN], len(self._faults) - _MOST_FAULTS_SHOWN
        return "\n".join([*shown, f"And {more} more."] if more > 0 else shown)

    def _note(self, info: dict[str, Any], data: dict[str, Any], message: str) -> None:
        unique_id = data.get("node_info", {}).get("unique_id")
        if not unique_id:
            return
        name = str(info.get("name"))
        if name == "GenericExceptionOnRun":  # The result says only "PARTIAL SUCCESS (2/3)".
            self._batch_errors.setdefault(unique_id, message)
        elif name == "RunResultError" and unique_id in self._waiting:
            # sources.json leaves out a source that could not be read.
            self._waiting[unique_id] = replace(self._waiting[unique_id], message=message.strip())
        elif _RESULT.fullmatch(name):
            node = DbtNodeEnded(
                *(unique_id, _status(data), message, info.get("invocation_id")),
                seconds=data.get("execution_time"),
                failures=data.get("num_failures"),
            )
            if node.has_passed and not unique_id.startswith("source."):
                self._end(node)
            else:
                self._waiting[unique_id] = node

    def _end(self, node: DbtNodeEnded) -> None:
        if node.unique_id in self._reported:
            return
        self._reported.add(node.unique_id)
        cause = self._batch_errors.get(node.unique_id)
        if cause and _BATCH_SUMMARY.fullmatch(node.message):
            node = replace(node, message=f"{node.message}\n{cause}")
        if node.has_failed:
            message = textwrap.indent(node.message.strip(), "    ")
            self._faults.append(f"{node.unique_id}:\n{message}")
        self._report(node)


def _status(data: dict[str, Any]) -> str:
    status = data["node_info"].get("node_status")
    if status in (None, "", "None"):  # A model built in batches, as in "PARTIAL SUCCESS (2/3)".
        status = str(data.get("status")).partition(" (")[0]
    return str(status).lower()


def _parsed(line: bytes) -> dict[str, Any] | None:
    """The event on a line, with its `info` and `data`, or None if the line is other text."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict):
        return None
    if "log_version" in event and "msg" in event:  # Before dbt 1.4.
        return {"info": {"msg": event["msg"]}, "data": {}}
    return event if all(isinstance(event.get(part), dict) for part in ("info", "data")) else None
