"""From an event to what a step of assets must yield for it."""

from __future__ import annotations

from typing import Any

import dagster as dg

from meltano_dagster.orchestration.io_manager import StreamReference
from meltano_dagster.orchestration.load_events import BOOKMARK, AssetEvent


def as_result(
    context: dg.OpExecutionContext, event: AssetEvent, reference: StreamReference | None = None
) -> Any:
    """What the step was selected to give is a result; anything else that it touched is an event."""
    if (
        isinstance(event, dg.AssetMaterialization)
        and event.asset_key in context.selected_asset_keys
    ):
        if reference is None:
            return dg.MaterializeResult(asset_key=event.asset_key, metadata=event.metadata)
        # The IO manager, which is called only for a result with a value, adds the bookmark.
        metadata = {key: value for key, value in event.metadata.items() if key != BOOKMARK}
        return dg.MaterializeResult(asset_key=event.asset_key, metadata=metadata, value=reference)
    if (
        isinstance(event, dg.AssetCheckEvaluation)
        and event.asset_check_key in context.selected_asset_check_keys
    ):
        return dg.AssetCheckResult(
            asset_key=event.asset_key,
            check_name=event.check_name,
            passed=event.passed,
            severity=event.severity,
            description=event.description,
            metadata=event.metadata,
        )
    return event
