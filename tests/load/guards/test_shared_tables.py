"""A table has one source, unless the project says that several belong in it."""

import re
import shlex
import sys

import pytest

from tests.support.environment import SUPPORT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("warehouse", ["duckdb", "sqlite"], indirect=True)
def test_two_streams_do_not_share_a_table_by_accident(warehouse):
    warehouse.source({"eu-users": 3, "us-users": 3})
    output = warehouse.run(ok=False)
    assert re.search(r"both 'eu-users' and 'us-users' into \S*users", output)
    assert warehouse.tap_calls() == []

    warehouse.source({"eu-users": 3, "us-users": 3}, orders=2)
    assert "[table-shared]" in warehouse.run(ok=False)
    assert warehouse.offsets() == {"orders": 2}


def test_a_tap_with_no_catalog_is_stopped_before_the_second_stream_of_a_table(warehouse):
    warehouse.tap["capabilities"] = ["state"]
    warehouse.source({"eu-users": 2, "us-users": 3})
    assert "both 'eu-users' and 'us-users'" in warehouse.run(ok=False)
    assert "us-users" not in warehouse.offsets()


@pytest.fixture
def other(warehouse):
    """Runs `tap-crm`, which has the same streams, once `tap-shop` has loaded `users`."""
    extractor = {"name": "tap-crm", "inherit_from": "tap-shop", "select": ["*.*"]}
    warehouse.tap["select"] = ["users.*"]
    warehouse.document["plugins"]["extractors"].append(extractor)
    warehouse.run()

    def run(ok=True, **keys):
        extractor.update(keys)
        return warehouse.save().cli("run", "tap-crm", warehouse.name, ok=ok).stderr

    return run


def test_a_second_extractor_is_held_back_from_a_table_until_it_is_listed(warehouse, other):
    output = other(ok=False, config={"account": "crm"})
    assert "would load into dev.raw.users, as the extractor 'tap-shop' does" in output
    assert list(warehouse.state("dev:tap-crm-to-target-duckdb")["bookmarks"]) == ["orders"]
    warehouse.run()
    other(annotations={"dagster": {"shared_tables": ["users"]}})
    warehouse.run()


def test_an_extractor_with_the_same_settings_may_load_the_same_table(other):
    assert "table-taken" not in other()


def test_a_state_that_is_cleared_frees_its_tables(warehouse, other):
    warehouse.inline("state", "clear", "--force", warehouse.state_id)
    other(config={"account": "crm"})
    assert "[table-taken]" in warehouse.run(ok=False)


def test_a_mapping_may_join_two_streams(warehouse):
    warehouse.source({"eu-users": 2, "us-users": 3})
    warehouse.add_mappings(join={name: {"__alias__": "users"} for name in ("eu-users", "us-users")})
    script = shlex.join([sys.executable, str(SUPPORT / "standins.py")])
    warehouse.write("bin/mapper", f'#!/bin/sh\nexec {script} mapper "$@"\n')
    assert "Not verified" not in warehouse.cli("run", "tap-shop", "join", warehouse.name).stderr
    assert warehouse.count("users") == 3
