"""Plugins built on the Singer SDK take `stream_maps` themselves, with no mapper."""

import json

import pytest

from tests.support.masks import list_as_asked
from tests.support.unruly import MAPPED, PAIR, rewrite


@pytest.fixture(autouse=True)
def _tap_that_maps(project):
    project.write("bin/sdk-tap", '#!/bin/sh\nbin/tap "$@" | bin/mapper "$1" "$2"\n')
    project.tap["executable"] = "bin/sdk-tap"


def summary(project, words):
    last = project.save().cli("--log-format=json", *words).stderr.splitlines()[-1]
    return {each["stream"]: each["rows"] for each in json.loads(last)["streams"]}


def test_rows_count_under_the_catalogs_name_for_a_stream(project):
    project.tap["config"]["stream_maps"] = {"users": {"__alias__": "people"}, "orders": None}

    assert summary(project, PAIR) == {"users": 3}
    assert len(project.rows("people")) == 3


def test_a_mapping_may_go_by_the_alias_that_the_tap_gives(project):
    project.tap["config"]["stream_maps"] = {"users": {"__alias__": "people"}}
    project.add_mappings(mask={"people": {"email": None}})

    assert summary(project, MAPPED) == {"users": 3, "orders": 5}
    assert project.rows("people")[0] == {"id": 1}


def test_an_idle_key_stops_the_run_unless_it_is_listed(project):
    project.tap["config"]["stream_maps"] = {"invoices": {"email": None}}
    stderr = project.save().cli(*PAIR, ok=False).stderr
    assert "matches no stream" in stderr
    list_as_asked(project.tap, stderr)
    project.document["plugins"]["extractors"].append({"name": "child", "inherit_from": "tap-shop"})
    assert summary(project, ("run", "child", "target-files")) == {"users": 3, "orders": 5}

    project.tap["config"]["stream_maps"] = {"usres": {"email": None}}
    assert "Did you mean 'users'?" in project.save().cli(*PAIR, ok=False).stderr
    assert "Did you mean 'users'?" in project.cli("check", ok=False).stdout


def test_a_near_miss_in_a_loaders_own_maps_stops_the_run_too(project):
    project.add_mappings(mask={"users": {"__alias__": "people"}})
    project.target["config"]["stream_maps"] = {"poeple": {"email": None}}

    assert "Did you mean 'people'?" in project.save().cli(*MAPPED, ok=False).stderr
    assert project.tap_calls() == []


def test_batch_files_which_the_taps_maps_never_touch_are_refused(project):
    rewrite(project, "tap", 'emit({"type": "BATCH", "stream": "users", "manifest": ["rows.gz"]})')
    project.write("bin/target", "#!/bin/sh\ncat > received\n")
    project.tap["executable"] = "bin/tap"
    project.tap["config"]["stream_maps"] = {"users": {"email": None}}
    assert "as batch files" in project.save().cli(*PAIR, ok=False).stderr
    assert project.lines("received") == []

    project.tap["config"]["stream_maps"] = {"orders": {"email": None}}
    project.save().cli(*PAIR)
    assert len(project.lines("received")) == 1
