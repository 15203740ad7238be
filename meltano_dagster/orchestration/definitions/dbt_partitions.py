"""Partitioned dbt models: which windows of time a model has, and whether it can honour them."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Collection, Mapping
from typing import Any

import dagster as dg

from meltano_dagster.dbt.manifest import Node, dagster_meta, is_microbatch, is_rebuilt_whole
from meltano_dagster.errors import ConfigurationError
from meltano_dagster.orchestration.attributes import report_fault, time_partitions
from meltano_dagster.project.annotations import CADENCES
from meltano_dagster.project.plugin import Plugin

_READS_WINDOW = re.compile(r"""\bvar\s*\(\s*\\?['"]window_start\b""")
_BATCH_SIZES = {"hour": "hourly", "day": "daily", "month": "monthly"}
_EXAMPLE = "`partitioned: {cadence: daily, start: 2024-01-31}`"


def partitions_of_model(
    manifest: Mapping[str, Any],
    node: Node,
    translated: dg.PartitionsDefinition | None,
    above: Collection[dg.PartitionsDefinition],
    plugin: Plugin,
) -> dg.PartitionsDefinition | None:
    """A model's partitions: the translator's, or those of `meta.dagster.partitioned`.

    `above` are the nearest partitions upstream. A model that could not honour a window has none,
    so that no partition is marked falsely.
    """
    asked = dagster_meta(node).get("partitioned")
    if not (translated or asked):
        return None
    try:
        partitions = translated or _asked_for(node, asked, above, plugin)
        if not isinstance(partitions, dg.TimeWindowPartitionsDefinition):
            raise ConfigurationError("Only windows of time can be given to dbt.")
        _check_that_it_takes_a_window(manifest, node)
    except ConfigurationError as error:
        message = f"{node['unique_id']} is not partitioned. {error.problem.message}"
        report_fault(message, plugin.location, error.problem.hint)
        return None
    return partitions


def _asked_for(
    node: Node, asked: object, above: Collection[dg.PartitionsDefinition], plugin: Plugin
) -> dg.PartitionsDefinition:
    if isinstance(asked, Mapping) and {*asked} == {"cadence", "start"}:
        if asked["cadence"] not in CADENCES:
            raise ConfigurationError(f"Its `cadence` must be one of {', '.join(CADENCES)}.")
        timezone = plugin.annotations.timezone or "UTC"
        return time_partitions(asked["cadence"], _moment(asked["start"]), timezone)
    if asked is not True:
        raise ConfigurationError(
            "Its `partitioned` is not understood.", f"Write true, or {_EXAMPLE}."
        )
    if len(above) == 1:
        return next(iter(above))
    config = node["config"]
    if is_microbatch(node) and config.get("batch_size") in _BATCH_SIZES:
        return time_partitions(_BATCH_SIZES[config["batch_size"]], _moment(config["begin"]), "UTC")
    cause = (
        "The assets upstream differ in their partitions"
        if above
        else "Nothing upstream is partitioned"
    )
    raise ConfigurationError(f"{cause}.", f"Give it windows of its own, as in {_EXAMPLE}.")


def _check_that_it_takes_a_window(manifest: Mapping[str, Any], node: Node) -> None:
    """Raise unless a run fills its window and keeps the others, or else rebuilds them all."""
    is_replaced = is_rebuilt_whole(node)
    if node["config"].get("full_refresh") is True and not is_replaced:
        raise ConfigurationError(
            "Each window would replace all the others.", "Take `full_refresh` out of its config."
        )
    if is_microbatch(node) or is_replaced != _reads_window(manifest, node):
        return
    if is_replaced:
        raise ConfigurationError(
            "Each window would replace all the others.", "Make it an incremental model."
        )
    raise ConfigurationError(
        "It would ignore the partition's window.",
        "Make it a microbatch model, or filter it by var('window_start') and var('window_end').",
    )


def _reads_window(manifest: Mapping[str, Any], node: Node) -> bool:
    """Whether it reads `window_start`, even in a macro or an ephemeral model that it takes in."""
    parts = {**manifest.get("macros", {}), **manifest["nodes"]}
    pending, seen = [node], set[str]()
    for part in pending:
        if _READS_WINDOW.search(part.get("raw_code") or part.get("macro_sql") or ""):
            return True
        uses = part.get("depends_on", {})
        inlined = (
            name
            for name in uses.get("nodes", ())
            if parts.get(name, {}).get("config", {}).get("materialized") == "ephemeral"
        )
        new = {*uses.get("macros", ()), *inlined}.intersection(parts) - seen
        seen |= new
        pending += [parts[name] for name in new]
    return False


def _moment(value: object) -> dt.datetime:
    try:
        return dt.datetime.fromisoformat(str(value).replace("Z", "+00:00"))
    except ValueError:
        raise ConfigurationError(f"'{value}' is no date, such as 2024-01-31.") from None
