"""The real Meltano beside progress that is kept aside."""

import json
from functools import partial

import pytest

from meltano_dagster.singer.state_policy import OneOff, StatePolicy
from tests.storage.places import ID, Place, marks
from tests.storage.test_with_meltano import Meltano

pytestmark = pytest.mark.slow

ONE_OFF = partial(StatePolicy, one_off=OneOff("1", "overrides"))


@pytest.mark.parametrize("is_in_files", [False, True])
def test_meltano_never_resumes_from_it_and_can_clear_it(tmp_path, is_in_files):
    place = Place(tmp_path, backend={"uri": f"file://{tmp_path}/state"} if is_in_files else {})
    peer = Meltano(place)
    place.run(marks(users=1))
    place.run(marks(users=50), policy_for=ONE_OFF)
    assert place.states.aside(ID)

    peer("run tap-a target-a")
    with place.session(policy_for=ONE_OFF) as session:
        assert session.state == place.stored() == marks(users=2)
    assert ID in peer("state list").split()
    assert json.loads(peer(f"state get {ID}~aside"))["singer_state"] == {}
    peer("state clear --all --force")
    assert place.states.ids(with_aside=True) == []


def test_what_the_shards_of_the_second_release_kept_still_opens(tmp_path):
    place = Place(tmp_path)
    shard = {"description": "some streams alone", "base": "0", "run_id": "1", "is_shard": True}
    waiting = {**shard, "streams": ["users"], "state": marks(users=2), "has_succeeded": True}
    signal = {**shard, "streams": ["orders"], "state": None, "has_succeeded": False}
    document = {"format": 1, "aside": {"a": waiting, "b": signal}}
    place.states.set(f"{ID}~aside", {"singer_state": {}, "meltano_dagster": document})

    assert [each.state for each in place.states.aside(ID).values()] == [marks(users=2)]
