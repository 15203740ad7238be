"""The facts of a stream's load, under the names that they have in Dagster's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from meltano_dagster.orchestration.translator import COLUMN_SCHEMA, column_schema
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.results import LoadResult, Verdict
from meltano_dagster.singer.exact_json import dump_json

ROWS_SENT = "meltano/rows_sent"
ROW_COUNT = "dagster/row_count"
IS_ESTIMATE = "meltano/row_count_is_estimate"
FULL_TABLE = "dagster/table_name"
TABLE = "meltano/table"
BOOKMARK = "meltano/bookmark"
STATE_ID = "meltano/state_id"
ENVIRONMENT = "meltano/environment"
VERIFIED = "meltano/verified"

_WHY_UNVERIFIED = "meltano/why_unverified"
_OF_THE_TABLE = (
    *(ROW_COUNT, IS_ESTIMATE, FULL_TABLE, TABLE, COLUMN_SCHEMA, "dagster/column_lineage"),
    *(BOOKMARK, VERIFIED, _WHY_UNVERIFIED),
)
_RANGE = "meltano/whole_range/"
_AMOUNTS = (ROWS_SENT, "meltano/bytes_sent", "meltano/http_requests")


def stream_facts(result: LoadResult, part: LoadEnded, stream: StreamResult) -> dict[str, Any]:
    # What the tap last said of a window is stored nowhere.
    has_bookmark = stream.bookmark is not None and part.state_id is not None
    facts = {
        ROWS_SENT: stream.rows,
        # As text, since Dagster would round a long number.
        BOOKMARK: dump_json(stream.bookmark) if has_bookmark else None,
        FULL_TABLE: stream.table,
        COLUMN_SCHEMA: column_schema(stream.columns) if stream.columns else None,
        "meltano/from_scratch": is_from_scratch(result, stream.name) or None,
        "meltano/stream_seconds": stream.seconds and round(stream.seconds, 3),
        "meltano/bytes_sent": stream.bytes,
        "meltano/http_requests": stream.requests,
    }
    if stream.is_silent:
        facts["meltano/silent"] = "The extractor sent nothing of this stream, not even its schema."
    if seen := stream.verification:
        facts |= {
            ROW_COUNT: seen.row_count,
            IS_ESTIMATE: seen.is_estimate or None,
            VERIFIED: seen.is_verified,
            _WHY_UNVERIFIED: None if seen.is_verified else seen.reason,
        }
        if seen.table and seen.table != stream.table:
            facts |= {FULL_TABLE: seen.table, TABLE: stream.table}
    facts |= {
        STATE_ID: part.state_id,
        ENVIRONMENT: result.origin.environment,
        **{f"meltano/{role}_version": version for role, version in result.versions.items()},
        "meltano/duration_seconds": round(part.seconds, 3),
    }
    return {name: value for name, value in facts.items() if value is not None}


def verify_facts(verdict: Verdict) -> dict[str, Any]:
    found = {name: value for name, value in verdict.facts.items() if value not in (None, {})}
    return {f"meltano/verify/{name}": value for name, value in found.items()}


def is_from_scratch(result: LoadResult, stream: str | None) -> bool:
    return result.is_refresh or stream in result.resynced


def one_off_name(name: str) -> str:
    """A fact of a one-off's table has a name of its own: a page shows the latest of each name."""
    return f"meltano/one_off/{name.partition('/')[2]}" if name in _OF_THE_TABLE else name


def of_a_one_off(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {one_off_name(name): value for name, value in facts.items()}


def of_a_range(facts: Mapping[str, Any], first: str, last: str) -> dict[str, Any]:
    """The facts for each partition of a range, in which nothing tells whose rows are whose."""
    own = {name: value for name, value in facts.items() if name not in _AMOUNTS}
    shared = {_RANGE + name.partition("/")[2]: facts[name] for name in _AMOUNTS if name in facts}
    return {f"{_RANGE}partitions": f"{first} to {last}", **shared, **own}
