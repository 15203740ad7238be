"""`state move`: a state goes to another ID, with what the ledger knows of its loads."""

from __future__ import annotations

from meltano_dagster.load.contract import copy_baselines
from meltano_dagster.load.guards.landing import UNCHECKED
from meltano_dagster.load.guards.tables import PLACES
from meltano_dagster.load.plan.resuming import SERVED
from meltano_dagster.runtime.workspace import Workspace


def move_state(workspace: Workspace, old: str, new: str) -> None:
    """Move a state, so that a lost table or a new column is still noticed under the new ID."""
    storage = workspace.storage
    storage.states.move(old, new)
    for topic in (PLACES, SERVED, UNCHECKED):
        storage.ledger.copy(topic, old, new)
    copy_baselines(workspace, old, new)
