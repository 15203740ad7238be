"""What release 0.2.0 kept in the ledger still guards the loads that follow it."""

import json

import pytest

from meltano_dagster.load.transfer.pace import last_seconds
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from tests.settings.test_rotation import RUN, Api
from tests.support.personal_data import EMAIL, loaded, set_source, stream, users
from tests.support.project import STATE_ID
from tests.support.releases import Release, installed, variables_of
from tests.support.unruly import MAPPED, PAIR

pytestmark = pytest.mark.slow

BACKENDS = ["systemdb", "file://${MELTANO_PROJECT_ROOT}/state"]


@pytest.fixture
def old(tmp_path_factory):
    return variables_of(installed("0.2.0", tmp_path_factory.getbasetemp()))


def quietly(project, *words):
    return Release(project.root, {}).quietly(" ".join(words))


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_state_id_gains_what_it_was_blocking_or_loses_what_it_had(old, project, backend):
    strict, new = ((*PAIR, f"--state-id-suffix={suffix}") for suffix in ("strict", "new"))
    project.tap["annotations"] = {"dagster": {"new_columns": "block", "new_streams": "block"}}
    set_source(project.save(state_backend={"uri": backend}), orders=stream(total=5))
    project.cli(*strict, env=old)
    set_source(project, orders=stream(total=5, card="4111"), staff=users())
    project.cli(*PAIR, env=old)

    quietly(project, *PAIR)
    assert project.rows("orders")[-1]["card"] == "4111"
    for words in (strict, new):
        stderr = project.cli(*words).stderr
        assert "`card` is new, and is left out" in stderr
        assert project.rows("orders")[-1] == {"id": 1, "total": 5}
    assert len(project.rows("staff")) == 2
    # A host that has yet to be upgraded still has its own record.
    assert "`card` is new, and is left out" in project.cli(*strict, env=old).stderr


def test_drift_that_was_waiting_still_waits(old, project):
    set_source(project, orders=stream(total=5), users=users())
    project.cli(*PAIR, env=old)
    set_source(project, orders=stream(total="5"))
    project.cli(*PAIR, env=old)
    stderr = project.cli(*PAIR).stderr
    assert "`total` has changed from integer to string" in stderr
    assert "users: The extractor no longer has this stream" in stderr
    project.cli("accept", *PAIR[1:])
    quietly(project, *PAIR)


def test_a_rule_that_had_matched_is_known_to_have(old, project):
    project.add_mappings(mask={"users": {"email_address": None}})
    set_source(project, users=users())
    project.cli(*MAPPED, env=old)
    set_source(project, users=users(email_address=None, contact=EMAIL))
    assert "[renamed]" in project.cli(*MAPPED, ok=False).stderr
    assert EMAIL not in loaded(project)
    set_source(project, users=users())
    quietly(project, *MAPPED)


def test_the_names_that_streams_were_sent_under_reach_prepare(old, project):
    sent_as = {"db-shop-users": ("shop-users", users())}
    set_source(project, sent_as, **{"db-shop-users": users()})
    project.cli(*PAIR, env=old)
    project.cli("prepare")
    [path] = project.root.glob(".meltano/**/prepared.json")
    [pair] = json.loads(path.read_text())["pairs"].values()
    assert pair["sent_as"] == {"db-shop-users": "shop-users"}


def test_a_rotated_token_is_still_found(old, tmp_path):
    api = Api(tmp_path / "project")
    for env in (old, {}, old):
        api.cli(*RUN, env=env)
    assert api.given() == [f"alice-{number}" for number in range(6)]


def test_the_pace_of_streams_is_kept(old, project):
    project.cli(*PAIR, env=old)
    assert last_seconds(Workspace(MeltanoProject(project.root)), STATE_ID).keys() == {
        "users",
        "orders",
    }


def test_a_sound_pipeline_goes_on_and_an_emptied_table_is_noticed(old, warehouse):
    pair = ("run", "tap-shop", warehouse.name)
    warehouse.save().cli(*pair, env=old)
    warehouse.sql("DELETE FROM raw.orders")
    assert "resync" in warehouse.run(ok=False)

    warehouse.cli("resync", *pair[1:], "orders", env=old)
    warehouse.source(users=4, orders=5)
    stderr = quietly(warehouse, "--log-format=json", *pair).stderr
    records = list(map(json.loads, stderr.splitlines()))
    assert {record["level"] for record in records} == {"info"}
    [streams] = [record["streams"] for record in records if "streams" in record]
    assert {each["stream"]: each["rows"] for each in streams} == {"users": 1, "orders": 0}
    assert (warehouse.count("users"), warehouse.count("orders")) == (4, 5)


def test_another_destination_is_noticed(old, warehouse):
    warehouse.save().cli("run", "tap-shop", warehouse.name, env=old)
    warehouse.config["default_target_schema"] = "other"
    assert "resync" in warehouse.run(ok=False)
    warehouse.config["default_target_schema"] = "raw"
    assert "warning" not in warehouse.run()
