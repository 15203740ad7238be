"""Every state as one document, in the form that Meltano exports and imports."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.state import merge_deeply
from meltano_dagster.storage.states import States
from meltano_dagster.storage.stores import check_payload


def export_states(states: States) -> dict[str, Any]:
    return {each: {"completed": states.get(each), "partial": {}} for each in states.ids()}


def import_states(states: States, export: Any) -> Iterator[str]:
    """Yield each ID as it is set. If any part of the export is faulty, none is."""
    payloads = _payloads(export)
    for state_id in payloads:
        states.check_id(state_id)
    for state_id, payload in payloads.items():
        states.set(state_id, payload)
        yield state_id


def _payloads(export: Any) -> dict[str, Any]:
    hint = "Give what `state export` prints."
    if not isinstance(export, dict):
        raise ConfigurationError("The export is not a JSON object.", hint)
    payloads = {}
    for state_id, parts in export.items():
        try:
            if not isinstance(parts, dict) or not parts.keys() & {"completed", "partial"}:
                raise ValueError("it has no 'completed' or 'partial'")
            halves = [check_payload(parts[k]) for k in ("completed", "partial") if parts.get(k)]
        except ValueError as error:
            message = f"The state of '{state_id}' is not valid: {error}."
            raise ConfigurationError(message, hint) from None
        if halves:
            payloads[state_id] = reduce(merge_deeply, halves)
    return payloads
