"""What is accepted of a source holds for its extractor, and what has vanished for a state ID."""

import random

import pytest

from meltano_dagster.load.guards.drift import Outline, after_accepting, after_load, compare
from meltano_dagster.load.stored.contract import (
    CONTRACTS,
    Baseline,
    Party,
    SourceContract,
    read_contract,
)
from meltano_dagster.project.annotations import Annotations
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Topic
from tests.support.personal_data import loaded, set_source, stream, users
from tests.support.project import STATE_ID
from tests.support.unruly import PAIR

ACCEPT = ("accept", *PAIR[1:])
CARD = "4111"


@pytest.fixture
def project(project):
    project.tap["annotations"] = {"dagster": {"new_columns": "block", "new_streams": "block"}}
    set_source(project, orders=stream(total=5))
    return project.save()


def run(project, suffix=None):
    return project.cli(*PAIR, *(["--state-id-suffix", suffix] if suffix else [])).stderr


def workspace_of(project):
    return Workspace(MeltanoProject(project.root))


@pytest.mark.parametrize("before", [None, "copy", "move"])
@pytest.mark.parametrize("capabilities", [["discover", "catalog", "state"], ["state"]])
def test_no_new_state_id_lifts_a_block(project, before, capabilities):
    project.tap["capabilities"] = capabilities
    run(project.save())
    set_source(project, orders=stream(total=5, card=CARD))
    if before:
        project.cli("state", before, "--force", STATE_ID, f"{STATE_ID}:x")
    for _ in range(2):
        assert "`card` is new, and is left out." in run(project, "x")
    assert CARD not in loaded(project)


def test_what_one_state_id_accepts_the_others_may_load(project):
    run(project)
    run(project, "x")
    set_source(project, orders=stream(total=5, card=CARD), staff=users())
    assert "accept tap-shop target-files --state-id-suffix y`" in run(project, "y")
    assert not project.rows("staff")

    project.cli(*ACCEPT, "--state-id-suffix", "y")
    assert "left out" not in run(project, "x")
    assert project.rows("orders")[-1]["card"] == CARD
    assert project.rows("staff")


def test_what_a_tenant_never_had_has_not_vanished(project):
    large = {"orders": stream(total=5, note="a"), "users": users()}
    for suffix, source in [("large", large), ("small", {"orders": stream(total="5")})] * 2:
        set_source(project, **source)
        assert "warning" not in run(project, suffix)
    assert "`note` has vanished" in run(project, "large")


def test_a_moved_state_still_misses_what_has_vanished(project):
    run(project)
    project.cli("state", "move", "--force", STATE_ID, f"{STATE_ID}:x")
    set_source(project, orders=stream())
    assert "`total` has vanished" in run(project, "x")


def test_each_environment_has_a_contract_of_its_own(project):
    project.save(environments=[{"name": "dev"}, {"name": "prod"}])
    project.cli("--environment=prod", *PAIR)
    set_source(project, orders=stream(total=5, card=CARD))
    project.cli(*ACCEPT)
    assert "`card` is new, and is left out" in project.cli("--environment=prod", *PAIR).stderr


def test_tenants_of_one_schema_share_a_baseline(project):
    for suffix in "abc":
        run(project, suffix)
    contract = read_contract(workspace_of(project), "tap-shop")
    assert (len(contract.parties), len(contract.baselines)) == (3, 1)


def test_a_record_of_the_wrong_shape_is_reported(project):
    ledger = workspace_of(project).storage.ledger
    ledger.update(Topic(CONTRACTS.name, 1, dict), "dev tap-shop", lambda _: {"parties": [1]})
    assert "is damaged" in project.cli(*PAIR, ok=False).stderr


def stored_by_0_2(project, state_id, **streams):
    outlines = {
        name: {"columns": dict.fromkeys(columns, "string") | {"id": "integer"}, "key": ["id"]}
        for name, columns in streams.items()
    }
    record = {"destinations": [{"id": "0" * 32, "streams": outlines}], "stages": {}}
    ledger = workspace_of(project).storage.ledger
    ledger.update(Topic("sources", 1, dict), f"{state_id} tap-shop", lambda _: record)


def test_state_ids_that_had_accepted_different_things_each_keep_their_own(project):
    project.save(environments=[{"name": "dev"}, {"name": "prod"}])
    stored_by_0_2(project, STATE_ID, orders=["note", "card"], staff=[])
    stored_by_0_2(project, f"{STATE_ID}:strict", orders=["note"])
    stored_by_0_2(project, "prod:tap-shop-to-target-files", orders=[])
    set_source(project, orders=stream(note="a", card=CARD), staff=stream())

    assert "warning" not in run(project)
    assert project.rows("orders") == [{"id": 1, "note": "a", "card": CARD}]
    project.cli(*ACCEPT)
    for suffix in ("strict", "new"):
        assert "staff: It is new, and is left out." in run(project, suffix)
        assert project.rows("orders")[-1] == {"id": 1, "note": "a"}
    assert len(project.rows("staff")) == 1


def test_the_names_that_each_pair_was_sent_are_joined(project):
    workspace, topic = workspace_of(project), Topic("sent-streams", 1, dict)
    records = {
        "dev tap-shop target-files": {"names": {"db-a": "a"}, "uncatalogued": ["log"]},
        "dev tap-shop mask target-other": {"names": {"db-b": "b"}, "uncatalogued": []},
        "dev tap-shop-eu target-files": {"names": {"db-c": "c"}, "uncatalogued": []},
        "prod tap-shop target-files": {"names": {"db-d": "d"}, "uncatalogued": []},
    }
    for key, record in records.items():
        workspace.storage.ledger.update(topic, key, lambda _, record=record: record)
    run(project)
    sent = workspace.storage.ledger.read(CONTRACTS, "dev tap-shop").sent
    assert (sent.names, sent.uncatalogued) == ({"db-a": "a", "db-b": "b"}, ("log",))


def random_source(rng):
    def outline():
        return Outline(dict.fromkeys(rng.sample("abcde", rng.randint(0, 3)), "string"))

    return {name: outline() for name in rng.sample(["users", "orders", "log"], rng.randint(1, 3))}


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_state_ids_do_only_what_was_accepted_loads(seed):
    policy = Annotations(new_columns="block", new_streams="block", variable_streams=("log",))
    rng = random.Random(seed)
    for _ in range(100):
        contract, approved = SourceContract(), {}
        for step in range(20):
            party, source = Party(rng.choice("xyz"), rng.choice("12")), random_source(rng)
            expected, accepts = contract.expected(party, policy), rng.random() < 0.15
            changes = compare(expected, source)
            for name, outline in source.items():
                change = changes.get(name)
                sent = outline.known - (change.blocked if change else set())
                if accepts or step == 0:
                    approved.setdefault(name, set()).update(outline.known)
                elif not (change and (change.is_blocked or change.is_empty)):
                    # A stream that has never shown a column has none that is new.
                    approved[name] = approved[name] or set(sent)
                    assert sent <= approved[name]
            after = after_accepting if accepts else after_load
            outlines = after(expected, source, {*source, *changes}, is_narrowed=False)
            contract = contract.amended(party, Baseline(outlines))
            if accepts:
                waiting = compare(contract.expected(party, policy), source).values()
                assert [line for change in waiting for line in change.waiting()] == []
