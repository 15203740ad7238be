"""A run of some streams must cost the others no rows, however the tap ties them together."""

import json

import pytest

from meltano_dagster import build_meltano_definitions
from tests.support.dagster import materialize
from tests.support.environment import SUPPORT
from tests.support.project import STATE_ID
from tests.support.unruly import rewrite

EL = ("el", "tap-shop", "target-files", "--state-id", STATE_ID)


@pytest.fixture
def tracker(project):
    """The SDK's tap, with two issues."""
    source = SUPPORT / "sdk_tap.py"
    project.write("bin/tap", f"#!/usr/bin/env python\n{source.read_text()}")
    project.tap["pip_url"] = "singer-sdk==0.54.9"
    project.save().write("source.json", "2")
    return project


def ids(project, stream):
    return [row["id"] for row in project.rows(stream)]


def state(project):
    return json.loads(project.inline("state", "get", STATE_ID))["singer_state"]


def positions(project):
    marks = state(project)["bookmarks"]
    return [marks.get(name, {}).get("replication_key_value") for name in ("issues", "labels")]


@pytest.mark.slow
def test_a_parent_that_runs_alone_costs_its_child_no_rows(tracker):
    alone = tracker.cli(*EL, "--exclude", "notes")
    assert "'issues' keeps its old bookmark" in alone.stderr
    assert positions(tracker) == [None, 2]
    # As if it had been installed, so that its parents need be looked for only once more.
    tracker.write(".meltano/extractors/tap-shop/venv/bin/tap", "\n".join(tracker.lines("bin/tap")))
    tracker.tap["executable"] = "tap"
    tracker.save().write("discoveries", "")

    together = tracker.cli(*EL, "--exclude", "labels")
    assert "old bookmark" not in together.stderr
    assert (ids(tracker, "notes"), positions(tracker)) == ([1, 2], [2, 2])

    tracker.write("source.json", "3")
    tracker.cli(*EL, "--select", "issues", "--state-strategy", "overwrite")
    assert positions(tracker) == [2, 2]
    tracker.cli(*EL, "--select", "notes", "--full-refresh")
    assert positions(tracker) == [None, 2]
    assert len(tracker.lines("discoveries")) == 3 + 1

    # A filter in the project's own files leaves the child to another state ID.
    tracker.inline("state", "clear", "--force", STATE_ID)
    tracker.tap["select_filter"] = ["issues"]
    assert "old bookmark" not in tracker.save().cli(*EL).stderr
    assert positions(tracker) == [3, None]


@pytest.mark.slow
def test_a_child_goes_in_its_parents_shard(tracker):
    tracker.tap["annotations"] = {"dagster": {"shards": 2}}
    tracker.save().cli("prepare")
    defs = build_meltano_definitions(tracker.root)
    steps = [sorted(key.path[-1] for key in each.keys) for each in defs.assets]
    assert steps == [["issues", "notes"], ["labels"]]

    materialize(defs)
    tracker.write("source.json", "3")
    tracker.cli(*EL)
    assert ids(tracker, "issues") == ids(tracker, "notes") == [1, 2, 3]


_TAP_WITH_ONE_POSITION = """
    own = {{"issues": {{"replication-key": "id"}}, "notes": {{"parent-tap-stream-id": "issues"}}}}
    if "--discover" in sys.argv:
        emit({{"streams": [
            {{"tap_stream_id": k, "metadata": [{{"breadcrumb": [], "metadata": v}}]}}
            for k, v in own.items()
        ]}})
        sys.exit()
    whole, last = option("--state") or {{}}, int(Path("source.json").read_text())
    place, key = {place}
    for stream in filter(lambda each: each["selected"], option("--catalog")["streams"]):
        for number in range(place.get(key, 0), last):
            record(number + 1, stream["tap_stream_id"])
    place[key] = last
    emit({{"type": "STATE", "value": whole}})
"""


@pytest.mark.parametrize("alone", ["issues", "notes"])
@pytest.mark.parametrize(
    "place", ['whole.setdefault("bookmarks", {}), "issues"', 'whole, "issues"', 'whole, "synced"']
)
def test_one_position_for_two_streams_moves_only_when_both_run(project, place, alone):
    rewrite(project, "tap", _TAP_WITH_ONE_POSITION.format(place=place), discovers=False)
    project.write("source.json", "2")
    project.cli(*EL)
    project.write("source.json", "3")
    before = state(project)

    project.cli(*EL, "--select", alone)
    assert state(project) == before
    project.cli(*EL)
    assert set(ids(project, "issues")) == set(ids(project, "notes")) == {1, 2, 3}
    assert state(project) != before
