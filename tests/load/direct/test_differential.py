"""Both paths load the same drawn table, and must leave the same table and the same state."""

import os
import random

import pytest

from tests.support.drawn_tables import ROWS, draw_table
from tests.support.marks import further

pytestmark = [pytest.mark.slow, pytest.mark.seeded]

_ZONES = ["UTC", "Europe/Berlin", "America/St_Johns", "Asia/Kathmandu", "Australia/Lord_Howe"]
_SETTINGS = {
    "postgres": [
        {},
        {"use_copy": True},
        {
            "dialect+driver": "postgresql+psycopg2",
            "add_record_metadata": False,
            "activate_version": False,
        },
    ],
    "duckdb": [{"add_metadata_columns": True}, {}],
}
_ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", "1"))
_CASES = [case for seed in range(_ROUNDS) for case in (("postgres", seed), further("duckdb", seed))]


def _columns(replica, schema):
    return replica.sql(
        "SELECT column_name, data_type, is_nullable FROM information_schema.columns "
        f"WHERE table_schema = '{schema}' AND table_name = 'drawn' ORDER BY ordinal_position"
    )


def _rows(replica, schema):
    """Each row as text, by its ID. Of the loader's own columns, only the form counts."""
    names = [name for name, *_ in _columns(replica, schema)]
    values = [
        f'length(left("{name}"::text, 13))' if name.startswith("_sdc_") else f'"{name}"::text'
        for name in names
    ]
    rows = replica.sql(f"SELECT id::text, {', '.join(values)} FROM {schema}.drawn")
    assert len(rows) == ROWS
    return {row[0]: dict(zip(names, row[1:], strict=True)) for row in rows}


def _load(replica, schema, *, is_direct):
    replica.config["default_target_schema"] = schema
    replica.annotate(replica.tap, direct_copy=is_direct)
    output = replica.run("--state-id-suffix", schema)
    assert ("Copied directly: public-drawn" in output) is is_direct, output
    assert "Verified in the destination" in output, output


def _differences(direct, ordinary):
    assert direct.keys() == ordinary.keys()
    differences = {
        (column, value, ordinary[key][column])
        for key, row in direct.items()
        for column, value in row.items()
        # DuckDB itself may give a zero the sign of its neighbour.
        if value != ordinary[key][column] and {value, ordinary[key][column]} != {"0.0", "-0.0"}
    }
    return sorted(differences, key=str)[:20]


@pytest.mark.parametrize(("replica", "seed"), _CASES, indirect=["replica"])
def test_both_paths_leave_the_same_table_and_state(replica, seed):
    draw, source = random.Random(seed), replica.source
    is_postgres = replica.name == "target-postgres"
    settings = _SETTINGS["postgres" if is_postgres else "duckdb"]
    replica.config.update(settings[seed % len(settings)])
    source_zone, warehouse_zone = draw.sample(_ZONES, 2)
    source.query(f"ALTER DATABASE {source.name} SET timezone = '{source_zone}'")
    if is_postgres:
        replica.sql(f"ALTER DATABASE {replica.database.name} SET timezone = '{warehouse_zone}'")
    draw_table(source, draw, "drawn", has_json_scalars=is_postgres)
    replica.replicate("INCREMENTAL", key="updated_at")

    _load(replica, "direct", is_direct=True)
    first = _rows(replica, "direct")
    for row in first.values():
        del row["updated_at"]  # The one column that changes.

    # An increment of every row, which must be merged over what is there.
    damaged = [name for name, *_ in _columns(replica, "direct") if name.startswith("c")]
    nulls = ", ".join(f'"{name}" = NULL' for name in damaged)
    replica.sql(f"UPDATE direct.drawn SET {nulls}")
    source.query("UPDATE drawn SET updated_at = updated_at + interval '3 days'")
    _load(replica, "direct", is_direct=True)
    _load(replica, "ordinary", is_direct=False)

    assert _columns(replica, "direct") == _columns(replica, "ordinary")
    ordinary = _rows(replica, "ordinary")
    assert not _differences(first, ordinary)
    assert not _differences(_rows(replica, "direct"), ordinary)
    states = [replica.state(f"{replica.state_id}:{schema}") for schema in ("direct", "ordinary")]
    assert states[0] == states[1]
