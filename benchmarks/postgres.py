"""Workloads that copy a PostgreSQL database, with the published plugins of its example."""

import shlex
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.examples import copy_of, programs
from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import REPOSITORY, program
from tests.support.postgres import PostgresServer

_DIGEST = "SELECT count(*), sum(id), sum(amount) FROM {}.orders"
_ORDERS = (
    "TRUNCATE orders; INSERT INTO orders SELECT n, n %% 5 + 1, n / 100.0, md5(n::text), "
    "current_date, now() - n * interval '1 s' FROM generate_series(1, %s) n"
)
_SEED = REPOSITORY / "example/postgres/seed.sql"


@contextmanager
def _copy(folder, scale, *, rows, with_others):
    with PostgresServer() as server:
        source = server.create_database()
        source.query(_SEED.read_text(encoding="utf-8"))
        ours, peer = (_singer(server, source, *each) for each in programs(folder))
        others = {}
        if with_others:
            others = {
                "The same, beside dlt 1.31": _dlt(server, source, folder, "sqlalchemy"),
                "The same, beside dlt on its Arrow path": _dlt(server, source, folder, "pyarrow"),
                "The same, beside `COPY \\| COPY`": _pipe(server, source, folder),
            }
        for side in (ours, peer, *others.values()):  # The seed's few rows warm every cache.
            side.reset()
            run(side.argv, side.cwd)
        source.query(_ORDERS, [rows * scale])
        title = f"{rows * scale:,} rows from PostgreSQL to PostgreSQL"
        yield Contest(title, ours, peer, others=others, is_warm=True)


def _singer(server, source, runner, root):
    warehouse = server.create_database()
    variables = _variables("TAP", source) + _variables("TARGET", warehouse)
    (copy_of("example/postgres", root) / ".env").write_text(variables)
    argv = [runner, "run", "--full-refresh", "tap-postgres", "target-postgres"]
    return Side(argv, root, partial(_check, source, warehouse), partial(_empty, warehouse))


def _dlt(server, source, folder, backend):
    warehouse, script = server.create_database(), Path(__file__).with_name("dlt_copy.py")
    (root := folder / backend).mkdir()

    def reset():
        _empty(warehouse)
        shutil.rmtree(root / "pipelines", ignore_errors=True)

    argv = [REPOSITORY / ".peers/dlt/bin/python", script, backend, source.uri, _url(warehouse)]
    return Side(argv, root, partial(_check, source, warehouse), reset)


def _pipe(server, source, folder):
    """The floor: one table's rows from one `psql` to another, into a table that is there."""
    warehouse = server.create_database()

    def reset():
        _empty(warehouse)
        warehouse.query(
            "CREATE SCHEMA raw; CREATE TABLE raw.orders (id integer PRIMARY KEY, customer_id "
            "integer, amount numeric, note text, ordered_on date, updated_at timestamptz)"
        )

    ends = ((source, "COPY orders TO STDOUT"), (warehouse, "COPY raw.orders FROM STDIN"))
    pipe = " | ".join(shlex.join([program("psql"), "-Xc", sql, _url(end)]) for end, sql in ends)
    return Side(["sh", "-c", pipe], folder, partial(_check, source, warehouse), reset)


def _url(database):
    return database.uri.replace("+psycopg2", "")


def _variables(role, database):
    values = {key: getattr(database, key) for key in ("port", "user", "password")}
    values["database"] = database.name
    return "".join(f"{role}_POSTGRES_{key.upper()}={value}\n" for key, value in values.items())


def _empty(warehouse):
    warehouse.query("DROP SCHEMA IF EXISTS raw CASCADE")


def _check(source, warehouse, _):
    copied = warehouse.query(_DIGEST.format("raw"))
    require("the digest of the rows", copied, source.query(_DIGEST.format("public")))


_GOALS = {"goal": 1.8, "most_megabytes": 100}
WORKLOADS = [
    Workload("postgres", partial(_copy, rows=100_000, with_others=True), **_GOALS),
    Workload(
        "million", partial(_copy, rows=10**6, with_others=False), **_GOALS, scales=False, rounds=1
    ),
]
