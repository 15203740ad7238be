"""Plugins built on the Singer SDK take `stream_maps` themselves, with no mapper."""

import json

import pytest

from tests.support.unruly import MAPPED, PAIR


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


def test_a_near_miss_stops_the_run_and_a_key_for_another_source_does_not(project):
    project.tap["config"]["stream_maps"] = {"invoices": {"email": None}}
    assert summary(project, PAIR) == {"users": 3, "orders": 5}

    project.tap["config"]["stream_maps"] = {"usres": {"email": None}}
    assert "Did you mean 'users'?" in project.save().cli(*PAIR, ok=False).stderr
