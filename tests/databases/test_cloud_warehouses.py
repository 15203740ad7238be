"""The published loaders for Snowflake and BigQuery, each on an emulator."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cloud-warehouses")]


def on(*kinds):
    return pytest.mark.parametrize("cloud", kinds, indirect=True)


@on("snowflake", "pipelinewise-snowflake", "bigquery")
def test_loads_are_verified_and_a_dropped_table_is_refused_until_it_is_resynced(cloud):
    assert "Not verified" not in cloud.run()
    cloud.source(users=4, orders=5)
    assert "raw.users (4 rows" in cloud.run().lower()

    cloud.sql("DROP TABLE raw.users")
    assert "raw.users does not exist" in cloud.run(ok=False).lower()
    cloud.cli("resync", "tap-shop", cloud.name, "users")
    assert (cloud.count("users"), cloud.count("orders")) == (4, 5)
