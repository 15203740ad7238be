"""What is stored of each run, for `status` and Dagster."""

import json
import shlex
from decimal import Decimal

import pytest

from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.results import latest_results, opened
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.journal import Entry
from tests.support.project import STATE_ID

RUN = ("run", "tap-shop", "target-files")


def results(project):
    with Workspace(MeltanoProject(project.root)) as workspace:
        return latest_results(workspace.storage)


def test_a_load_is_stored_with_its_streams_and_its_drift(project):
    project.cli(*RUN)
    project.source(users={"rows": 4, "columns": {"id": "integer"}}, orders=5)
    project.cli(*RUN)

    [result] = results(project)

    assert (result.state_id, result.origin.environment, result.errors) == (STATE_ID, "dev", ())
    [part] = result.parts
    assert {name: each.rows for name, each in part.streams.items()} == {"users": 1, "orders": 0}
    assert part.streams["users"].bookmark == {"offset": 4}
    [drift] = result.drift
    assert drift.streams == ("users",)
    assert "email" in drift.message
    project.cli(*shlex.split(drift.remedy.split("`")[1])[1:])
    project.cli(*RUN)
    assert results(project)[-1].drift == ()


@pytest.mark.slow
def test_what_the_loader_alters_is_kept_apart_from_what_the_source_changes(warehouse):
    columns = {"id": {"type": "integer"}, "city": {"type": ["string", "null"]}}
    warehouse.source(users={"rows": [{"id": 1, "city": ""}], "columns": columns})
    warehouse.run()

    [result] = results(warehouse)

    assert [(each.code, each.streams) for each in result.drift] == [("column-altered", ("users",))]


def test_a_failure_is_stored_without_its_secrets(project):
    project.tap["settings"] = [{"name": "fail_in", "sensitive": True}]
    project.source(users=3, classified=2)
    project.save().cli(*RUN, env={"TAP_SHOP_FAIL_IN": "classified"}, ok=False)

    [result] = results(project)

    [error] = result.errors
    assert error.code == "plugin-failed"
    assert "the source broke in *****" in error.message
    assert result.parts[0].streams["users"].has_landed


def test_a_load_that_is_refused_before_it_starts_is_stored_beside_the_last_whole_one(project):
    project.cli(*RUN)
    project.cli("resync", "tap-shop", "target-files", "userz", ok=False)

    whole, refused = results(project)

    assert (whole.subset, whole.errors) == (None, ())
    assert (refused.subset, refused.parts) == (("userz",), ())
    assert refused.errors[0].remedy == "Did you mean 'users'?"


def test_a_run_that_finds_the_lock_taken_leaves_no_result(project):
    project.tap["config"] |= {"hold": "release"}
    with project.save().started(*RUN) as holder:
        project.held()
        project.cli(*RUN, ok=False)
        assert results(project) == []
        project.write("release", "")
        assert holder.wait() == 0


def test_the_first_format_opens_and_what_cannot_be_read_hides_nothing():
    origin = {
        "run_id": "1",
        "trigger": "cli",
        "environment": None,
        "ended_at": "2026-01-01T00:00:00Z",
    }
    pair = {"extractor": "a", "loader": "b", "state_id": "a-to-b"}
    streams = {"users": {"name": "users", "rows": 3, "bookmark": "EXACT"}}
    part = {**pair, "label": "a b", "succeeded": True, "seconds": 1, "streams": streams}
    load = {"type": "load", "origin": origin, **pair, "parts": [part]}
    text = json.dumps({"format": 1, "result": load}).replace('"EXACT"', "0.10000000000000000001")
    unreadable = ["{", "[]", '{"format": 1, "result": {}}', '{"format": 2}']

    [(position, result)] = opened(Entry(*each) for each in enumerate([*unreadable, text]))

    assert position == 4
    assert result.parts[0].streams["users"].bookmark == Decimal("0.10000000000000000001")
