"""A load in the test's own process, for what the command line cannot ask for."""

import uuid

from meltano_dagster.load.request import LoadRequest
from meltano_dagster.operations.run import run_block
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace


def load(project, words, **request):
    """Run the pair of a `run` command with no state, and return its events."""
    workspace, events = Workspace(MeltanoProject(project.root)), []
    [pair] = parse_blocks(workspace.project, words[1:])
    started = RunContext.start(
        workspace, events.append, Cancellation(), run_id=uuid.uuid4(), trigger="test"
    )
    with started as context:
        run_block(context, LoadRequest(pair, None, **request))
    return events
