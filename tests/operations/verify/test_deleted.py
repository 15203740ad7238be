"""`verify --deleted` says what to do with the rows that are gone from the source."""

import pytest

from tests.support.marks import further

pytestmark = pytest.mark.slow


def on(*kinds):
    return pytest.mark.parametrize("warehouse", kinds, indirect=True)


def refusal(warehouse, *options):
    return warehouse.save().cli("verify", "tap-shop", warehouse.name, *options, ok=False).stderr


@on("duckdb", further("postgres"), further("sqlite"))
def test_a_row_is_marked_and_comes_back_with_a_repair(warehouse):
    warehouse.config.update(add_metadata_columns=True, add_record_metadata=True)
    warehouse.source(users=5)
    warehouse.run()
    warehouse.source(users=4)
    marked = f"SELECT id FROM {warehouse.schema}users WHERE _sdc_deleted_at IS NOT NULL"

    after = warehouse.verify("--deleted=mark")["users"]
    assert (after["marked"], after["deleted"], after["at_destination"]) == (1, 0, 4)
    assert warehouse.sql(marked) == [(5,)]

    warehouse.source(users=5)
    assert warehouse.verify("--repair")["users"]["repaired"] == 1
    assert warehouse.sql(marked) == []


def test_over_half_of_a_table_takes_force_and_all_of_it_is_never_removed(warehouse):
    warehouse.source(half=4, most=5, none=3, events={"keys": [], "rows": 3})
    warehouse.config["primary_key_required"] = False
    warehouse.run()
    warehouse.source(half=2, most=2, none=0, events={"keys": [], "rows": 2})

    def counts():
        return [warehouse.count(name) for name in ("half", "most", "none", "events")]

    output = refusal(warehouse, "--deleted=remove")
    assert "most --deleted remove --force`" in output
    assert counts() == [2, 5, 3, 3]

    output = refusal(warehouse, "--deleted=remove", "--force")
    assert "none: the extractor sent no row" in output
    assert "events: it has no key" in output
    assert counts() == [2, 2, 3, 3]


@on("sqlite")
def test_nothing_is_removed_unless_the_whole_source_of_a_table_was_read(warehouse):
    warehouse.annotate(warehouse.tap, shared_tables=["hits"])
    shared = {"eu-hits": 4, "us-hits": {"rows": [{"id": 9}]}}
    warehouse.source(shared, users=5)
    warehouse.run()
    warehouse.source(shared | {"eu-hits": 3}, users=4)

    warehouse.tap["config"] = {"fail_after": "users"}
    assert "the source broke" in refusal(warehouse, "--deleted=remove", "--force")

    warehouse.tap["config"] = {"start_date": "2024-01-01"}
    assert "start_date" in refusal(warehouse, "users", "--deleted=remove", "--force")
    assert "--deleted remove" not in refusal(warehouse, "users"), "it would only be refused"

    warehouse.tap["config"] = {}
    warehouse.config["stream_maps"] = {"users": {"__filter__": "id > 1"}}
    output = refusal(warehouse, "--deleted=remove", "--force")
    assert "__filter__" in output
    assert "shared" in output
    assert (warehouse.count("users"), warehouse.count("hits")) == (5, 5)


def test_a_bound_in_time_is_a_filter_under_any_name_and_another_date_is_none(warehouse):
    backfill = {"cadence": "daily", "start": "2024-03-01"}
    backfill |= {"start_setting": "first_day", "end_setting": "last_day"}
    warehouse.annotate(warehouse.tap, backfill=backfill)
    warehouse.source(users=5)
    warehouse.run()
    warehouse.source(users=4)

    warehouse.tap["config"] = {"first_day": "2024-03-09"}
    assert "`first_day` may have left out" in refusal(warehouse, "--deleted=remove")
    warehouse.tap["config"] = {"connector": {"replication_start_date": "2024-03-09"}}
    assert "`connector.replication_start_date`" in refusal(warehouse, "--deleted=remove")

    warehouse.tap["config"] = {"api_version": "2024-03-09", "send_time": True}
    assert warehouse.verify("--deleted=remove")["users"]["removed"] == 1


def test_the_rows_of_another_state_id_in_the_same_table_are_not_removed(warehouse):
    warehouse.run()
    warehouse.source(users={"rows": [{"id": 9}]})
    warehouse.run("--state-id-suffix", "tenant")
    warehouse.source(users=3, orders=5)
    assert f"'{warehouse.state_id}:tenant'" in refusal(warehouse, "--deleted=remove")
    assert warehouse.count("users") == 4


def test_a_row_stays_if_it_is_reported_or_ignored_or_there_is_no_column_for_the_mark(warehouse):
    warehouse.run()
    warehouse.source(users=2, orders=5)
    assert "--deleted" in refusal(warehouse, "--repair")
    assert "add_metadata_columns: true" in refusal(warehouse, "--deleted=mark")
    assert warehouse.verify("--deleted=ignore")["users"]["deleted"] == 1
    assert warehouse.count("users") == 3


@on("postgres", further("sqlite"))
def test_the_rows_of_all_tables_go_in_one_transaction(warehouse):
    warehouse.run()
    if hasattr(warehouse, "database"):
        warehouse.sql("CREATE TABLE held AS SELECT 5::bigint AS id")
        warehouse.sql("ALTER TABLE held ADD FOREIGN KEY (id) REFERENCES raw.orders")
    else:
        warehouse.sql(
            "CREATE TRIGGER t BEFORE DELETE ON orders BEGIN SELECT RAISE(ABORT, 'x'); END"
        )
    warehouse.source(users=2, orders=4)

    assert "No row was changed" in refusal(warehouse, "--deleted=remove")
    assert (warehouse.count("users"), warehouse.count("orders")) == (3, 5)
