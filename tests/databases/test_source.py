"""The process in the extractor's environment, with the published tap-postgres."""

import json
import uuid
from contextlib import contextmanager

import pytest

from meltano_dagster.databases.process import CannotLookError, UnreachableError
from meltano_dagster.databases.slots import logged_tables
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.blocks import parse_blocks
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace


@contextmanager
def connected(project, *pair):
    project.save()
    workspace = Workspace(MeltanoProject(project.root))
    [block] = parse_blocks(workspace.project, pair)
    options = {"run_id": uuid.uuid4(), "trigger": "test"}
    with (
        RunContext.start(workspace, lambda _: None, Cancellation(), **options) as context,
        SourceConnection(context, context.resolve(block.extractor)) as source,
    ):
        yield source


@pytest.mark.slow
def test_the_taps_own_streams_name_their_tables(replica):
    replica.source.query('CREATE TABLE "Odd-name" (id int PRIMARY KEY)')
    replica.save()
    catalog = json.loads(replica.cli("invoke", "--dump=catalog", "tap-postgres").stdout)
    file = replica.write("catalog.json", json.dumps(catalog))

    with connected(replica, *replica.pair) as source:
        table = logged_tables(source, str(file))["public-Odd-name"]
        assert (table.name, table.key) == ('public."Odd-name"', ["id"])
        assert source.ask("server_version") >= 120000

    replica.tap["config"]["password"] = "not-the-password"
    with (
        connected(replica, *replica.pair) as source,
        pytest.raises(UnreachableError, match="authentication failed"),
    ):
        source.ask("server_version")


def test_no_process_starts_for_another_extractor(project):
    with connected(project, "tap-shop", "target-files") as source:
        assert not source.is_known
        with pytest.raises(CannotLookError, match="not one whose database can be asked"):
            source.ask("server_version")
