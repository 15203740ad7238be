"""`check` names the streams that a database would take twice."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_a_stream_with_no_key_is_named_unless_its_metadata_gives_it_one(warehouse):
    keyless = {"keys": [], "rows": 1}
    warehouse.source(users=1, events=keyless, rates=keyless | {"is_whole": True}, coded=keyless)
    warehouse.tap["metadata"] = {"coded": {"table-key-properties": ["id"]}}
    report = json.loads(warehouse.save().cli("check", "--format=json", ok=None).stdout)
    [message] = [each["message"] for each in report["warnings"] if each["code"] == "appends"]
    assert message.splitlines()[1:] == [
        "  events: the rows that a run reads again, such as those at its bookmark",
        "  rates: all of its rows, on each run that reads it in full",
    ]
