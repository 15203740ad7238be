import json

import pytest

from meltano_dagster.singer.catalog import (
    Column,
    Stream,
    dump_catalog,
    parse_catalog,
    streams_of,
    validated,
)


@pytest.mark.parametrize(
    ("catalog", "fault"),
    [
        ([], "no list of `streams`"),
        ({"streams": [{}]}, "stream 1 has no `tap_stream_id`"),
        ({"streams": [{"stream": "a", "schema": []}]}, "schema of 'a'"),
        ({"streams": [{"stream": "a", "metadata": [{"breadcrumb": []}]}]}, "metadata of 'a'"),
    ],
)
def test_a_fault_is_named(catalog, fault):
    with pytest.raises(ValueError, match=fault):
        validated(catalog)


def test_an_old_catalog_is_read_from_the_stream_and_its_schema():
    entry = {
        "stream": "users",
        "key_properties": "id",
        "replication_method": "log_based",
        "schema": {"selected": True, "properties": {"id": {"type": ["null", "integer"]}}},
    }
    assert streams_of(validated({"streams": [entry]})) == [
        Stream("users", "users", True, (Column("id", "integer"),), ("id",), "LOG_BASED")
    ]


def test_columns_are_those_that_are_sent():
    properties = {
        "at": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]},
        "left_out": {"type": "string"},
        "anything": True,
    }
    metadata = [
        {"breadcrumb": [], "metadata": {"selected": True, "replication-key": "at"}},
        {"breadcrumb": ["properties", "left_out"], "metadata": {"selected": False}},
    ]
    entry = {"tap_stream_id": "a", "schema": {"properties": properties}, "metadata": metadata}
    [stream] = streams_of({"streams": [entry]}, "INCREMENTAL")
    assert stream.columns == (Column("at", "date-time"), Column("anything", "any"))
    assert (stream.replication_method, stream.replication_key) == ("INCREMENTAL", "at")


@pytest.mark.parametrize("streams", [1, 3000], ids=["narrow", "wide"])
@pytest.mark.parametrize("value", ["1.5", "10" * 20, "-Infinity", '"\\u00e9"', '"\\ud800"'])
def test_a_catalog_reaches_the_tap_as_it_was_discovered(streams, value):
    entry = {"tap_stream_id": "s", "metadata": [{"breadcrumb": [], "metadata": {}}] * 10}
    text = json.dumps({"streams": [entry] * streams, "odd": "?"}).replace('"?"', value)
    written = dump_catalog(parse_catalog(text.encode()))
    assert written.isascii()
    assert json.loads(written) == json.loads(text)
