"""The IO manager, through which an asset takes a stream as its input."""

from dataclasses import dataclass
from typing import Any

import dagster as dg

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.request import StateKey
from meltano_dagster.orchestration.execution.facts import (
    ENVIRONMENT,
    FULL_TABLE,
    STATE_ID,
    TABLE,
    one_off_name,
)
from meltano_dagster.orchestration.execution.history import AssetHistory, fact_of
from meltano_dagster.orchestration.execution.results import ONE_OFF
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.internals import run_of_input
from meltano_dagster.orchestration.project import PairAsset
from meltano_dagster.singer.state import bookmark_of

STATE_KEY = "meltano_state"


@dataclass(frozen=True)
class StreamReference:
    """Where a stream was loaded, and how far. Its rows are in the destination, not here.

    Example:
        >>> @dg.asset(ins={"orders": dg.AssetIn(["target-duckdb", "tap-spreadsheets", "orders"])})
        ... def report(orders: StreamReference) -> None:
        ...     print(orders.table, orders.bookmark)
    """

    stream: str | None
    """None for a pair whose streams are not known, which is one asset."""
    table: str | None
    """As `schema.table`, where the loader's way of naming tables is known."""
    bookmark: Any
    """The stream's part of the stored state, or None if it has none."""
    state_id: str


class MeltanoStateIOManager(dg.ConfigurableIOManager):
    """The IO manager that gives downstream assets a stream's table and stored bookmark.

    State itself never travels as an input, which Dagster would load before any lock is held.
    """

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        """Store nothing: the load has saved its state, and its rows are elsewhere."""

    def load_input(self, context: dg.InputContext) -> StreamReference:
        upstream = context.upstream_output
        asset, stream = PairAsset.of(upstream.definition_metadata if upstream else {})
        environment, loaded_id, table, full_table = _facts_of_last_load(context)
        planned = asset.planned
        with (
            as_failure(),
            asset.project_assets.workspace(environment).with_env(planned.env) as workspace,
        ):
            pair = planned.pair(workspace.project, planned.mappings or ())
            state_id = loaded_id or StateKey.of(workspace, pair, planned.schedule).id
            # A partition is a window of its own, which no bookmark describes.
            states = workspace.storage.states
            state = {} if context.has_asset_partitions else states.singer_state(state_id)
            if stream is None:
                return StreamReference(None, None, state or None, state_id)
            table = table or full_table
            sent_as = asset.prepared.sent_as.get(stream.id) if asset.prepared else None
            table = table or Pipeline.resolve(workspace.resolver, pair).table_name(
                sent_as or stream.id
            )
        return StreamReference(
            stream.id, table, bookmark_of(state, stream.id, stream.name), state_id
        )


def _facts_of_last_load(context: dg.InputContext) -> list[Any]:
    """Where the stream was last loaded: a launch may choose another environment or schema.

    A one-off load counts only for the rest of its own run.
    """
    key, names = context.asset_key, (ENVIRONMENT, STATE_ID, TABLE, FULL_TABLE)
    instance, run_id = run_of_input(context)
    for record in instance.fetch_observations(key, limit=1).records:
        seen = record.asset_observation
        if seen and seen.description == ONE_OFF and record.run_id == run_id:
            return [fact_of(seen, one_off_name(name)) for name in names]
    made = AssetHistory(instance).latest([key]).get(key)
    return [made and fact_of(made.event, name) for name in names]
