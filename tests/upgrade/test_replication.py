"""An earlier release replicates PostgreSQL by each method, and this code goes on from there."""

import json

import pytest

from tests.support.large_tables import ROWS, create_large, is_copied
from tests.support.marks import further
from tests.support.releases import installed, variables_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", [further("0.1.0"), "0.2.0"])
def test_nothing_is_read_again_and_nothing_warns(version, replica, tmp_path_factory):
    old = variables_of(installed(version, tmp_path_factory.getbasetemp()))
    source, sizes = replica.source, {"large": ROWS, "logged": ROWS, "whole": 3}
    for name, rows in sizes.items():
        create_large(source, name, rows)
    source.query("CREATE TABLE never_filled (id text PRIMARY KEY, updated_at timestamptz)")
    replica.replicate("INCREMENTAL", "public-large", "updated_at")
    replica.replicate("INCREMENTAL", "public-never_filled", "updated_at")
    replica.capture_changes("public-logged").save()
    for plugin in replica.pair:
        replica.install(plugin)

    def change(id_):
        for name in sizes:
            source.query(f"UPDATE {name} SET note = 'new', updated_at = now() WHERE id = {id_}")

    replica.cli("run", "--no-install", *replica.pair, env=old)
    change(1)
    replica.cli("run", "--no-install", *replica.pair, env=old)
    change(2)
    stderr = replica.cli("--log-format=json", "run", *replica.pair).stderr

    logged = list(map(json.loads, stderr.splitlines()))
    assert [each for each in logged if each["level"] != "info"] == []
    assert max(each["rows"] for each in logged[-1]["streams"]) == sizes["whole"]
    assert all(is_copied(replica, name) for name in sizes)
    replica.cli("status", "--check")
