"""The ledger, in each system database and beside the state."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec
import pytest

from meltano_dagster.errors import StorageError
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.storage.ledger import Topic


class Count(msgspec.Struct):
    n: int


TOPIC = Topic("things", 1, dict[str, Any])
COUNTS = Topic("things", 1, Count)


def test_the_records_of_a_topic_are_listed_as_its_type(anywhere):
    ledger = anywhere.storage.ledger
    for key, n in (("a", 1), ("b c", 2)):
        ledger.update(COUNTS, key, lambda _, n=n: Count(n))
    ledger.update(Topic("things-too", 1, Count), "d", lambda _: Count(3))
    assert ledger.records(COUNTS) == {"a": Count(1), "b c": Count(2)}


def test_a_record_is_written_changed_and_removed(anywhere):
    ledger = anywhere.storage.ledger
    assert ledger.read(TOPIC, "a") is None
    assert ledger.update(TOPIC, "a", lambda old: {"was": old}) == {"was": None}
    ledger.update(TOPIC, "a", lambda old: {"was": old})
    ledger.update(Topic("others", 1, dict), "a", lambda _: {})
    assert anywhere.storage.ledger.read(TOPIC, "a") == {"was": {"was": None}}
    assert ledger.update(TOPIC, "a", lambda _: None) is None
    assert (ledger.read(TOPIC, "a"), ledger.read(Topic("others", 1, dict), "a")) == (None, {})


def test_its_rows_have_the_documented_format(database):
    database.storage.ledger.update(TOPIC, "a", lambda _: {"n": 1})
    [row] = database.sql("SELECT namespace, name, description, value, enabled FROM plugin_settings")
    assert (row[0], row[1][:8], row[3:]) == ("meltano-dagster.things", "ca978112", (None, None))
    assert json.loads(row[2]) == {"format": 1, "key": "a", "record": {"n": 1}}


def test_its_files_have_the_documented_format_and_are_no_state(folder):
    folder.storage.ledger.update(TOPIC, "a", lambda _: {"n": 1})
    [path] = (folder.root / "state/.meltano-dagster/things").glob("ca978112*/*")
    assert path.name == "record.json"
    assert json.loads(path.read_text()) == {"format": 1, "key": "a", "record": {"n": 1}}
    assert folder.states.ids(with_aside=True) == []


def test_no_update_of_a_file_is_lost_to_another_host(folder):
    folder.backend["lock_retry_seconds"] = 0.01

    def count(number):
        host = replace(folder, root=folder.root / str(number % 4))
        host.storage.ledger.update(TOPIC, "a", lambda old: {"n": (old or {"n": 0})["n"] + 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(24)))
    assert folder.storage.ledger.read(TOPIC, "a") == {"n": 24}


def test_reading_creates_no_database(sqlite):
    assert sqlite.storage.ledger.read(TOPIC, "a") is None
    assert list(sqlite.root.iterdir()) == []


def test_keys_and_values_are_kept_exactly(database):
    ledger, keys = database.storage.ledger, ["it's 100%s ?", "é" * 900, "é" * 901, "a\0b", "a", "A"]
    text = '{"at": 1700000000.123456781, "text": "\\u0000 \\ud83d ? %s"}'
    for key in keys:
        ledger.update(TOPIC, key, lambda _, key=key: {"key": key, "value": parse_json(text)})
    for key in keys:
        record = ledger.read(TOPIC, key)
        assert (record["key"], dump_json(record["value"])) == (key, text)


def test_a_change_that_raises_leaves_the_record(database):
    ledger = database.storage.ledger
    ledger.update(TOPIC, "a", lambda _: {"n": 1})
    with pytest.raises(ZeroDivisionError):
        ledger.update(TOPIC, "a", lambda _: 1 / 0)
    assert ledger.update(TOPIC, "a", lambda old: old) == {"n": 1}


def test_no_update_is_lost_to_another(database):
    def count(_):
        database.storage.ledger.update(TOPIC, "a", lambda old: {"n": (old or {"n": 0})["n"] + 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(24)))
    assert database.storage.ledger.read(TOPIC, "a") == {"n": 24}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("'{'", "is damaged"),
        ("'[]'", "is damaged"),
        ("""'{"format": 1, "key": "a", "record": {"n": "one"}}'""", "is damaged"),
        ("""'{"format": 2, "record": {}}'""", "later release"),
    ],
)
def test_a_record_that_cannot_be_read_is_reported_and_stays(database, text, message):
    ledger = database.storage.ledger
    ledger.update(COUNTS, "a", lambda _: Count(1))
    database.sql(f"UPDATE plugin_settings SET description = {text}")
    for use in (lambda: ledger.update(COUNTS, "a", lambda c: c), lambda: ledger.read(COUNTS, "a")):
        with pytest.raises(StorageError, match=rf"{message}(.|\n)*meltano-dagster\.things"):
            use()
