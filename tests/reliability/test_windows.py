"""A backfill's window never has the loader delete the rows of other windows."""

import uuid

import pytest

from meltano_dagster.load.request import LoadRequest
from meltano_dagster.operations.run import run_block
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from tests.support.unruly import MAPPED, PAIR, rewrite

WINDOW = {"since": "2024-03-01", "until": "2024-03-02"}


@pytest.mark.parametrize(
    ("words", "window", "kinds"),
    [
        (PAIR, None, ["RECORD", "ACTIVATE_VERSION"]),
        (PAIR, WINDOW, ["RECORD"]),
        (MAPPED, WINDOW, ["RECORD"]),
    ],
)
def test_only_a_window_holds_back_activate_version(project, words, window, kinds):
    project.add_mappings(mask={"users": {}})
    activation = {"type": "ACTIVATE_VERSION", "stream": "users", "version": 1}
    rewrite(project, "tap", f"record(1); emit({activation!r})")
    body = "Path('kinds').write_text(''.join(json.loads(l)['type'] + '\\n' for l in sys.stdin))"
    rewrite(project, "target", body)
    workspace = Workspace(MeltanoProject(project.root))
    [pair] = parse_blocks(workspace.project, words[1:])
    started = RunContext.start(
        workspace, lambda _: None, Cancellation(), run_id=uuid.uuid4(), trigger="test"
    )
    with started as context:
        run_block(context, LoadRequest(pair, None, window=window))
    assert project.lines("kinds") == kinds
