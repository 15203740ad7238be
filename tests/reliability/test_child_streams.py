"""A child stream is read for each new record of its parent, so the parent's bookmark is its too."""

import json
from pathlib import Path

import pytest

from tests.support.project import STATE_ID

pytestmark = pytest.mark.slow

EL = ("el", "tap-shop", "target-files", "--state-id", STATE_ID)


@pytest.fixture
def tracker(project):
    """The SDK's tap, after a whole run that loaded two issues. A third has come since."""
    source = Path(__file__).parents[1] / "support" / "sdk_tap.py"
    project.write("bin/tap", f"#!/usr/bin/env python\n{source.read_text()}")
    project.tap["pip_url"] = "singer-sdk==0.54.9"
    project.save().write("source.json", "2")
    project.cli(*EL)
    project.write("source.json", "3")
    return project


def ids(project, stream):
    return [row["id"] for row in project.rows(stream)]


def position(project, stream):
    state = json.loads(project.cli("state", "get", STATE_ID).stdout)["singer_state"]
    return state["bookmarks"][stream]["replication_key_value"]


def test_a_parent_that_runs_alone_costs_its_child_no_rows(tracker):
    alone = tracker.cli(*EL, "--exclude", "comments")
    assert "'issues' keeps its old bookmark" in alone.stderr
    assert (position(tracker, "issues"), position(tracker, "labels")) == (2, 3)

    together = tracker.cli(*EL, "--exclude", "labels")
    assert "old bookmark" not in together.stderr
    assert ids(tracker, "comments") == [1, 2, 3]
    assert position(tracker, "issues") == 3


def test_nor_does_one_in_a_shard_of_its_own(tracker):
    tracker.tap["annotations"] = {"dagster": {"shards": 2}}
    tracker.save().cli(*EL, "--select", "issues", "--select", "labels")
    tracker.cli(*EL)

    assert ids(tracker, "comments") == [1, 2, 3]
