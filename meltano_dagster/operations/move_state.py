"""`state move`: a state goes to another ID, with what the ledger knows of its loads."""

from __future__ import annotations

from meltano_dagster.load.guards.drift import SOURCES, source_key
from meltano_dagster.load.guards.landing import UNCHECKED
from meltano_dagster.load.guards.tables import PLACES
from meltano_dagster.load.plan.resuming import SERVED
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.workspace import Workspace


def move_state(workspace: Workspace, old: str, new: str) -> None:
    """Move a state, so that a lost table or a new column is still noticed under the new ID."""
    storage, extractors = workspace.storage, workspace.project.plugins_of(PluginType.EXTRACTORS)
    storage.states.move(old, new)
    for topic in (PLACES, SERVED, UNCHECKED):
        storage.ledger.copy(topic, old, new)
    for each in extractors:
        storage.ledger.copy(SOURCES, source_key(old, each.name), source_key(new, each.name))
