"""The results that dbt writes to its target folder, with each failure put in plain words."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from meltano_dagster.dbt import commands
from meltano_dagster.dbt.manifest import Node, declared_on
from meltano_dagster.masking.escapes import plain
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.events import DbtNodeEnded

MANIFEST = "manifest.json"
RUN_RESULTS = "run_results.json"
FRESHNESS = "sources.json"

_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))
_LONGEST_ARGUMENTS = 300


def results_file(command: Command, target: Path) -> Path | None:
    """Where a command writes how its nodes ended, if it has any."""
    arguments = command.argv[1:]
    if commands.checks_freshness(arguments):
        named = commands.flags(arguments).get("-o") or commands.option("output", arguments, {})
        return command.cwd / named if named else target / FRESHNESS
    return target / RUN_RESULTS if commands.builds(arguments) else None


def modified_at(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None


def read_results(path: Path) -> Iterator[DbtNodeEnded]:
    """The nodes in run_results.json or sources.json. dbt writes neither if it is cut short."""
    run = read_artifact(path)
    if run.get("args", {}).get("which") in ("compile", "generate"):  # `retry` may repeat these.
        return
    # dbt Fusion writes some statuses with a capital, as in `Warn`.
    listed = [{**each, "status": str(each["status"]).lower()} for each in run.get("results", ())]
    results = [result for result in listed if result["status"] != "skipped"]
    has_failed_test = any(map(_is_failed_test, results))
    manifest = read_artifact(path.with_name(MANIFEST)) if has_failed_test else {}
    for result in results:
        unique_id, message = result["unique_id"], result.get("message") or result.get("error")
        test, query = manifest.get("nodes", {}).get(unique_id), None
        if "criteria" in result:
            message = _freshness(result)
        elif test and _is_failed_test(result):
            message, query = _failed_test(test, result), test.get("compiled_code")
        yield DbtNodeEnded(
            unique_id,
            result["status"],
            plain(str(message or "")),
            invocation_id=run["metadata"].get("invocation_id"),
            seconds=result.get("execution_time"),
            relation=result.get("relation_name"),
            failures=result.get("failures"),
            query=query and query.strip(),
            max_loaded_at=result.get("max_loaded_at"),
        )


def read_artifact(path: Path) -> dict[str, Any]:
    """One of dbt's JSON files, which counts as empty if it is missing or broken."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def _is_failed_test(result: Mapping[str, Any]) -> bool:
    return result["unique_id"].startswith("test.") and result["status"] in ("fail", "warn")


def _failed_test(test: Node, result: Mapping[str, Any]) -> str:
    """A failed test's message: what was found and where, without quoting any row."""
    sentences = [
        _finding(test, result.get("failures") or 0),
        f"{result.get('message')}.",
        f"The test is in {test['original_file_path']}.",
    ]
    if stored := result.get("relation_name"):
        sentences.append(f"The failing rows are in {stored}.")
    return " ".join(sentences)


def _finding(test: Node, count: int) -> str:
    generic = test.get("test_metadata") or {}
    given = {k: v for k, v in generic.get("kwargs", {}).items() if k != "model"}
    tested = [declared_on(test)] if declared_on(test) else test["depends_on"]["nodes"]
    table = " and ".join(str(unique_id).split(".", 2)[2] for unique_id in tested)
    column = given.pop("column_name", None)
    place = f"`{table}.{column}`" if column else f"`{table}`"
    if test["config"].get("fail_calc", "count(*)") != "count(*)":
        return f"The test `{test['name']}` of {place} came to {count}."
    rows, values = _counted(count, "row"), _counted(count, "value")
    match None if generic.get("namespace") else generic.get("name"):
        case "unique":
            return f"{place} has {values} in more than one row."
        case "not_null":
            return f"{place} is null in {rows}."
        case "accepted_values":
            return f"{place} has {values} other than {_short(given.get('values'))}."
        case "relationships":
            return (
                f"{place} has {rows} with no matching `{given.get('field')}` in {given.get('to')}."
            )
    arguments = f", with {_short(given)}," if given else ""
    name = generic.get("name") or test["name"]
    of_place = f" of {place}" if table else ""
    return f"The test `{name}`{of_place}{arguments} found {rows}."


def _freshness(result: Mapping[str, Any]) -> str:
    seconds = max(0, result["max_loaded_at_time_ago_in_s"])
    unit, length = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    age = f"The newest row is {_counted(int(seconds // length), unit)} old"
    if result["max_loaded_at"].startswith("0001"):  # dbt's stand-in for no date at all.
        age = "The table has no dated row"
    key = f"{result['status']}_after"
    limit = result["criteria"].get(key)
    if not limit:
        return f"{age}."
    return f"{age}, and `{key}` is {_counted(limit['count'], limit['period'])}."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _short(value: object) -> str:
    """A test's arguments as text. Long ones are left out, as half a secret cannot be masked."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_ARGUMENTS else "those that the test lists"
