"""Editing state by hand, its history, and rolling back."""

from uuid import uuid4

import pytest

from meltano_dagster.errors import ConfigurationError, StateLockedError
from tests.storage.places import ID, marks


def test_edits_and_their_history(anywhere):
    states = anywhere.states
    assert (states.ids(), states.get(ID), states.history(ID)) == ([], {}, [])
    anywhere.seed(users={"at": 1, "keep": 1})
    states.merge(ID, {"singer_state": marks(users={"at": 2}, orders=1)})
    merged = marks(users={"at": 2, "keep": 1}, orders=1)
    states.copy(ID, "prod:copy")
    states.move("prod:copy", "prod:team/moved")
    assert states.ids() == [ID, "prod:team/moved"]
    assert states.ids("prod:*") == ["prod:team/moved"]
    assert anywhere.stored("prod:team/moved") == merged

    anywhere.run(marks(users=3), run_id=(run_id := uuid4()))
    states.clear(ID)
    assert states.get(ID) == {}
    assert [(str(v.outcome), v.action, v.state) for v in states.history(ID)] == [
        ("STATE_EDIT", "clear", {}),
        ("SUCCESS", None, marks(users=3)),
        ("STATE_EDIT", "merge", merged),
        ("STATE_EDIT", "set", marks(users={"at": 1, "keep": 1})),
    ]
    assert states.rollback(ID, str(run_id)).run_id == run_id
    assert anywhere.stored() == marks(users=3)


def test_each_rollback_goes_one_state_further_back(sqlite):
    for state in (marks(users=1), marks(users=2), {}, marks(users=3)):
        sqlite.run(state)
    for expected in (2, 1):
        sqlite.states.rollback(ID)
        assert sqlite.stored() == marks(users=expected)
    for run_id in (None, "nonsense", str(uuid4())):
        with pytest.raises(ConfigurationError, match=f"history of '{ID}' has no"):
            sqlite.states.rollback(ID, run_id)
    assert sqlite.stored() == marks(users=1)


@pytest.mark.parametrize("change", [lambda p: p.run(marks(users=9)), lambda p: p.states.clear(ID)])
def test_state_from_before_the_history_can_be_restored(folder, change):
    folder.seed(users=1)
    (folder.root / "meltano.db").unlink()
    change(folder)
    assert folder.states.rollback(ID).action == "found"
    assert folder.stored() == marks(users=1)


@pytest.mark.parametrize("payload", [{}, [], "text", marks(users=1), {"singer_state": 1}])
def test_invalid_payloads_change_nothing(sqlite, payload):
    sqlite.seed(users=1)
    for edit in (sqlite.states.set, sqlite.states.merge):
        with pytest.raises(ConfigurationError, match="singer_state"):
            edit(ID, payload)
    assert sqlite.stored() == marks(users=1)


@pytest.mark.parametrize("edit", ["copy", "move"])
def test_a_missing_or_identical_source_changes_nothing(sqlite, edit):
    sqlite.seed(users=1)
    with pytest.raises(ConfigurationError, match="are both"):
        getattr(sqlite.states, edit)(ID, ID)
    with pytest.raises(ConfigurationError, match=f"Did you mean '{ID}'"):
        getattr(sqlite.states, edit)(ID + "x", ID)
    assert sqlite.stored() == marks(users=1)


def test_edits_are_refused_while_a_run_holds_the_id(sqlite):
    states, payload = sqlite.states, {"singer_state": marks(users=2)}
    sqlite.seed(users=1)
    states.set("other", payload)
    with sqlite.session():
        for edit, *arguments in [
            (states.set, ID, payload),
            (states.merge, ID, payload),
            (states.copy, "other", ID),
            (states.move, "other", ID),
            (states.move, ID, "other"),
            (states.clear, ID),
            (states.rollback, ID),
        ]:
            with pytest.raises(StateLockedError, match=ID):
                edit(*arguments)
    assert (sqlite.stored(), states.get("other")) == (marks(users=1), payload)


def test_ids_are_text_and_nothing_more(anywhere):
    ids = sorted(["it's; -- 100%s ?", "a*[b]", "naïve #1", "a_b", "a", "a/b"])
    for state_id in ids:
        anywhere.states.set(state_id, {"singer_state": {"of": state_id}})
    assert anywhere.states.ids() == ids
    assert [anywhere.stored(state_id)["of"] for state_id in ids] == ids
    anywhere.states.clear("a")
    assert anywhere.states.ids("a*") == ["a*[b]", "a/b", "a_b"]


@pytest.mark.parametrize(
    "state_id", ["", " ", "a\0", "..", "../out", "a/../..", "a/", "a//b", "a/lock", "é" * 200]
)
def test_an_id_cannot_leave_its_folder(folder, state_id):
    for use in (folder.states.get, folder.states.clear, lambda given: folder.run({}, given)):
        with pytest.raises(ConfigurationError, match="state ID"):
            use(state_id)
    assert list(folder.root.iterdir()) == []


def test_an_id_cannot_be_an_absolute_path(folder):
    with pytest.raises(ConfigurationError, match="cannot name a folder"):
        folder.run(marks(users=1), str(folder.root / "outside"))
