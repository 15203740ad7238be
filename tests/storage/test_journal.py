from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

from meltano_dagster.storage import journal as journal_module
from meltano_dagster.storage.journal import KEPT_PER_SUBJECT

NEVER = datetime(1950, 1, 1, tzinfo=timezone.utc)


def texts(entries):
    return [entry.text for entry in entries]


def test_each_subject_keeps_its_last_few_entries(database):
    journal = database.storage.journal
    assert (list(journal.since(0)), journal.latest()) == ([], [])
    journal.append("rare", "once", NEVER)
    for number in range(KEPT_PER_SUBJECT + 2):
        journal.append("often", str(number), NEVER)

    entries = list(journal.since(0))

    assert texts(entries) == ["once", *map(str, range(2, KEPT_PER_SUBJECT + 2))]
    assert list(journal.since(entries[-2].position)) == entries[-1:]
    assert journal.latest() == [entries[0], entries[-1]]


def test_one_owners_subjects_are_read_alone(database):
    journal = database.storage.journal
    for owner in ("a%", "ab"):
        journal.append("load", owner, NEVER, owner)

    assert (texts(journal.latest("a%")), texts(journal.latest())) == (["a%"], ["a%", "ab"])


def test_entries_from_before_the_cutoff_go(database):
    journal = database.storage.journal
    journal.append("old", "old", NEVER)
    journal.append("new", "new", datetime.now(timezone.utc))

    assert texts(journal.since(0)) == ["new"]


def test_an_entry_that_lasts_goes_only_for_a_later_one_of_its_subject(database):
    journal = database.storage.journal
    journal.append("verify", "first", NEVER, lasts=True)
    journal.append("load", "load", datetime.now(timezone.utc))
    assert texts(journal.since(0)) == ["first", "load"]

    journal.append("verify", "second", datetime.now(timezone.utc), lasts=True)
    assert texts(journal.since(0)) == ["second"]


def test_a_rewritten_entry_keeps_its_position_and_still_lasts(database):
    journal = database.storage.journal
    journal.append("verify old", "old", NEVER, "old", lasts=True)
    [(position, _)] = journal.latest()
    journal.rewrite(position, "verify new", "new", "new")
    journal.append("load", "load", datetime.now(timezone.utc))
    assert (journal.latest("old"), journal.latest("new")) == ([], [(position, "new")])


def test_positions_grow_whatever_the_clocks_and_however_many_write(database, monkeypatch):
    journal = database.storage.journal
    journal.append("first", "first", NEVER)
    [first] = journal.latest()
    monkeypatch.setattr(journal_module.time, "time_ns", lambda: 1_000_000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: journal.append(name, name, NEVER), "abcdefgh"))

    assert sorted(texts(journal.since(first.position))) == list("abcdefgh")
