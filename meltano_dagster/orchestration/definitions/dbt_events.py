"""The result of one of dbt's nodes, as the metadata of an asset or the outcome of a check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from meltano_dagster.dbt import log
from meltano_dagster.dbt.results import LogEvent


def evaluation(check: dg.AssetCheckSpec, raw: LogEvent) -> dg.AssetCheckEvaluation:
    passed, is_test = not log.went_wrong(raw), log.node_of(raw).startswith("test.")
    severities = dg.AssetCheckSeverity
    return dg.AssetCheckEvaluation(
        asset_key=check.asset_key,
        check_name=check.name,
        passed=passed,
        severity=severities.WARN if log.status_of(raw) == "warn" else severities.ERROR,
        metadata=result_facts(raw),
        description=None if passed and is_test else log.message_of(raw),
    )


def result_facts(raw: LogEvent) -> dict[str, Any]:
    data = raw["data"]
    facts = {
        "unique_id": log.node_of(raw),
        "invocation_id": raw["info"].get("invocation_id"),
        "status": log.status_of(raw),
        "Execution Duration": data.get("execution_time"),
        "dagster_dbt/failed_row_count": data.get("num_failures"),
        "meltano/max_loaded_at": data.get("max_loaded_at"),
    }
    if query := data.get("query"):
        facts["meltano/failing_rows"] = dg.MetadataValue.md(f"````sql\n{query}\n````")
    return {key: value for key, value in facts.items() if value is not None}


def table_facts(
    raw: LogEvent,
    documented: Mapping[str, Mapping[str, Any]],
    keys: Mapping[str, Sequence[dg.AssetKey]],
    stream_columns: Mapping[dg.AssetKey, Sequence[str]],
) -> dict[str, Any]:
    """What `include_metadata` asked for, under the names that dagster-dbt gives it."""

    def column_deps(origins: Sequence[Sequence[str]]) -> list[dg.TableColumnDep]:
        found = (
            (key, _as_in_stream(column, stream_columns.get(key, ())))
            for parent, column in origins
            for key in keys.get(parent, ())
        )
        return [dg.TableColumnDep(*each) for each in dict.fromkeys(found)]

    data, facts = raw["data"], {}
    if "row_count" in data:
        facts["dagster/row_count"] = data["row_count"]
    if "columns" in data:
        notes = {name.lower(): each.get("description") for name, each in documented.items()}
        facts["dagster/column_schema"] = dg.TableSchema(
            [dg.TableColumn(n, kind, notes.get(n.lower()) or None) for n, kind in data["columns"]]
        )
    if data.get("lineage"):
        facts["dagster/column_lineage"] = dg.TableColumnLineage(
            {name: column_deps(origins) for name, origins in data["lineage"].items()}
        )
    return facts


def _as_in_stream(column: str, names: Sequence[str]) -> str:
    """A loader may change a name's case or punctuation, and flatten `a: {b: 1}` to `a__b`."""

    def bare(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    wanted = () if column in names else (bare(column), bare(column.partition("__")[0]))
    return next((name for each in wanted for name in names if each and bare(name) == each), column)
