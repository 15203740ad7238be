"""The IO manager, through which an asset takes a stream as its input."""

from typing import Any

import dagster as dg

from meltano_dagster.load.pipeline import Pipeline
from meltano_dagster.load.request import StateKey
from meltano_dagster.orchestration.execution.results import (
    BOOKMARK,
    ENVIRONMENT,
    STATE_ID,
    TABLE,
    StreamReference,
)
from meltano_dagster.orchestration.execution.step import as_failure
from meltano_dagster.orchestration.project import PairAsset
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import bookmark_of

STATE_KEY = "meltano_state"


class MeltanoStateIOManager(dg.ConfigurableIOManager):
    """The IO manager that gives downstream assets a stream's table and stored bookmark.

    State itself never travels as an input, which Dagster would load before any lock is held.

    Example:
        >>> resources = {"meltano": MeltanoResource(), "meltano_state": MeltanoStateIOManager()}
    """

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        """Record a stream's bookmark with its materialization. The session has stored it."""
        if isinstance(obj, StreamReference) and obj.bookmark is not None:
            context.add_output_metadata({BOOKMARK: dump_json(obj.bookmark)})

    def load_input(self, context: dg.InputContext) -> StreamReference:
        upstream = context.upstream_output
        asset, stream = PairAsset.of(upstream.definition_metadata if upstream else {})
        # The latest load may have chosen another environment, suffix or schema in the launchpad.
        event = context.instance.get_latest_materialization_event(context.asset_key)
        facts = (
            event.asset_materialization.metadata if event and event.asset_materialization else {}
        )
        environment, loaded_id, table = (
            str(facts[key].value) if key in facts else None
            for key in (ENVIRONMENT, STATE_ID, TABLE)
        )
        planned = asset.planned
        with (
            as_failure(),
            asset.project_assets.workspace(environment).for_schedule(planned.schedule) as workspace,
        ):
            pair = planned.pair(workspace.project, planned.mappings or ())
            state_id = loaded_id or StateKey.of(workspace, pair, planned.schedule).id
            state = workspace.storage.states.get(state_id).get("singer_state", {})
            if stream is None:
                return StreamReference(None, None, state or None, state_id)
            table = table or Pipeline.resolve(workspace.resolver, pair).table_name(stream.id)
        return StreamReference(
            stream.id, table, bookmark_of(state, stream.id, stream.name), state_id
        )
