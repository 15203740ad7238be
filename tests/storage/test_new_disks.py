"""Runs that share a bucket and nothing else, as in a container for each run."""

import shutil

import pytest

from tests.settings.test_rotation import RUN, Api
from tests.storage.places import Place
from tests.storage.test_with_meltano import Meltano
from tests.support.warehouses import DuckDb

pytestmark = pytest.mark.slow


def lose_the_database(project):
    for path in (project.root / ".meltano").glob("meltano.db*"):
        path.unlink()


def test_a_new_stream_is_held_back_and_a_dropped_table_is_noticed(request, s3):
    warehouse = DuckDb(request)
    warehouse.document["state_backend"] = s3.new_backend()
    warehouse.annotate(warehouse.tap, new_streams="block")
    warehouse.run()

    lose_the_database(warehouse)
    warehouse.source(users=3, orders=5, salaries=2)
    assert "salaries" in warehouse.run()
    assert warehouse.sql("SELECT 1 FROM duckdb_tables() WHERE table_name = 'salaries'") == []

    lose_the_database(warehouse)
    warehouse.sql("DROP TABLE raw.users")
    assert "users does not exist" in warehouse.run(ok=False)


def test_a_rotated_token_is_kept_and_meltano_sees_only_the_state(tmp_path, s3):
    backend = s3.new_backend()
    api = Api(tmp_path / "project").save(state_backend=backend)
    for _ in range(2):
        api.cli(*RUN)
        shutil.rmtree(api.root / ".meltano")
    assert api.given() == [f"alice-{number}" for number in range(4)]
    listed = Meltano(Place(tmp_path, backend=backend))("state list")
    assert listed.split() == ["dev:tap-api-to-target-files"]


def test_only_a_load_needs_the_bucket(tmp_path, s3):
    api = Api(tmp_path / "project").configure(rotate_in=["sync"])
    api.save(state_backend={**s3.new_backend(), "uri": "s3://absent/state"})
    assert api.current()["refresh_token"] == "alice-0"
    api.cli("config", "unset", "tap-api", "access_token")
    prepared = api.cli("prepare")
    assert "2 streams" in prepared.stdout
    assert "gets the refresh token that you gave" in prepared.stderr
    assert "s3://absent/state cannot be used" in api.cli(*RUN, ok=False).stderr
    assert api.given(mode="sync") == []
