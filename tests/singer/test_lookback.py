import datetime as dt

import pytest

from meltano_dagster.singer.lookback import Horizon, Rewind
from meltano_dagster.singer.state import StateLayout

NOON = dt.datetime(2026, 3, 1, 12, 0, 0, 500, tzinfo=dt.timezone.utc)
LATE, GIVEN = "2099-01-01T00:00:00Z", "2026-03-01T12:00:00Z"


def rewind(bookmark):
    state = {"bookmarks": {"users": bookmark, "orders": {"updated_at": LATE}}}
    layout = StateLayout({"users": "users", "orders": "orders"})
    return Rewind(layout, state, {"users": Horizon(NOON, "updated_at")})


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ("2026-03-01T12:07:00.123456+00:00", "2026-03-01T12:00:00.000000+00:00"),
        ("2026-03-01T07:07:00-05:00", "2026-03-01T07:00:00-05:00"),
        ("2026-03-01 17:40:00.1+0530", "2026-03-01 17:30:00.0+0530"),
        ("2026-03-01T12:07:00.123456789Z", "2026-03-01T12:00:00.000000000Z"),
        ("2026-03-01 12:07:00", "2026-03-01 12:00:00"),
        ("2026-03-02", "2026-03-01"),
        ("9999-12-31T23:59:59.999999-08:00", "2026-03-01T04:00:00.000000-08:00"),
    ],
)
def test_a_time_is_set_back_in_its_own_form_and_zone(stored, given):
    assert rewind(stored).given()["bookmarks"] == {"users": given, "orders": {"updated_at": LATE}}


@pytest.mark.parametrize(
    "bookmark",
    [
        *("2026-03-01T12:59:00+01:00", "2026-03-01", "2099-13-45", "2099-01-01T00:00:00+99:00"),
        *("2099-0001", 4102444800, None, [LATE]),
        {"window_end": LATE, "page": 3},
    ],
)
def test_an_earlier_time_and_any_other_form_are_left_alone(bookmark):
    assert rewind(bookmark).given() == rewind(bookmark).original


@pytest.mark.parametrize(
    "form",
    [
        lambda at: {"replication_key": "updated_at", "replication_key_value": at, "version": 1},
        lambda at: {"updated_at": at, "version": 1},
        lambda at: {"since": at},
        lambda at: {"partitions": [{"context": {"shop": 1}, "replication_key_value": at}]},
    ],
)
def test_a_time_that_the_tap_repeats_is_put_back_and_one_that_it_moves_stays(form):
    run = rewind(form(LATE))
    assert run.given()["bookmarks"]["users"] == form(GIVEN)
    assert run.undone(run.given()) == run.original
    moved = {"bookmarks": {"users": form("2026-03-01T12:30:00Z")}}
    assert run.undone(moved) == moved


def test_each_partition_gets_its_own_time_back_in_any_order():
    partitions = [
        {"context": {"shop": year}, "replication_key_value": f"{year}-01-01"}
        for year in (2098, 2099)
    ]
    run = rewind({"partitions": partitions})
    repeated = run.given()["bookmarks"]["users"]["partitions"][::-1]
    undone = run.undone({"bookmarks": {"users": {"partitions": repeated}}})
    assert undone["bookmarks"]["users"]["partitions"] == partitions[::-1]
