"""dbt's JSON log."""

from __future__ import annotations

import json
import re
from typing import Any

_RESULTS = frozenset({"LogModelResult", "LogSeedResult", "LogSnapshotResult", "LogTestResult"})
_EXPLANATIONS = frozenset(
    {"RunResultError", "RunResultFailure", "RunResultWarning", "RunResultWarningMessage"}
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def parse_event(line: bytes) -> dict[str, Any] | None:
    """None for a line that is not one of dbt's events."""
    try:
        event = json.loads(line)
    except ValueError:
        return None
    is_event = isinstance(event, dict) and all(
        isinstance(event.get(k), dict) for k in ("info", "data")
    )
    return event if is_event else None


def message_of(event: dict[str, Any]) -> str:
    return _COLOUR.sub("", str(event["info"].get("msg", "")))


def node_of(event: dict[str, Any]) -> str | None:
    return str(event["data"].get("node_info", {}).get("unique_id") or "") or None


def is_result(event: dict[str, Any]) -> bool:
    return event["info"].get("name") in _RESULTS and node_of(event) is not None


def is_explanation(event: dict[str, Any]) -> bool:
    """Whether it is part of the summary in which dbt says why a node failed or warned."""
    return event["info"].get("name") in _EXPLANATIONS and node_of(event) is not None


def went_wrong(event: dict[str, Any]) -> bool:
    return event["data"]["node_info"].get("node_status") in ("error", "fail", "warn")
