"""Workloads that copy a PostgreSQL database, with the published plugins of its example."""

import json
import os
import shlex
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import duckdb
import yaml

from benchmarks.examples import copy_of
from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY, meltano, program
from tests.support.postgres import Database, PostgresServer

_DIGEST = "SELECT count(*), sum(id), round(sum(amount)) FROM {}.orders"
_ORDERS = (
    "INSERT INTO orders SELECT n, n %% 5 + 1, n / 100.0, md5(n::text), "
    "current_date, now() - n * interval '1 s' FROM generate_series(1, %s) n"
)
_CHANGES = "UPDATE orders SET amount = amount + 1 WHERE id <= 100"
_SEED = REPOSITORY / "example/postgres/seed.sql"
_PEERS = REPOSITORY / ".peers"
_DUCKDB_LOADER = {
    "name": "target-duckdb",
    "namespace": "target_duckdb",
    "pip_url": "target-duckdb==0.8.0 duckdb==1.2.2",
    "config": {"filepath": "warehouse.duckdb", "default_target_schema": "raw"},
}


@dataclass(frozen=True)
class _Bench:
    """A source, and the makers of the sides that read it. Each side has its own warehouse."""

    server: PostgresServer
    source: Database
    folder: Path
    is_duckdb: bool

    def singer(self, name, runner=CLI, *, is_direct=True):
        root = copy_of("example/postgres", self.folder / name)
        warehouse = self._warehouse(root)
        project = yaml.safe_load((root / "meltano.yml").read_text())
        variables = _variables("TAP", self.source)
        if self.is_duckdb:
            project["plugins"]["loaders"] = [_DUCKDB_LOADER]
            del project["jobs"], project["schedules"]
        else:
            variables += _variables("TARGET", warehouse.database)
        if not is_direct:
            project["plugins"]["extractors"][0]["annotations"] = {"dagster": {"direct_copy": False}}
        (root / "meltano.yml").write_text(yaml.safe_dump(project))
        (root / ".env").write_text(variables)
        loader = project["plugins"]["loaders"][0]["name"]
        return self._side(
            [runner, "run", "--full-refresh", "tap-postgres", loader], root, warehouse
        )

    def sling(self):
        (root := self.folder / "sling").mkdir()
        warehouse = self._warehouse(root)
        replication = {
            "source": _url(self.source),
            "target": warehouse.url,
            "defaults": {"mode": "full-refresh", "object": "raw.{stream_table}"},
            "streams": {"public.*": None},
        }
        (root / "replication.json").write_text(json.dumps(replication))
        packages = next(_PEERS.glob("sling/lib/*/site-packages"))
        variables = {
            "SLING_DISABLE_TELEMETRY": "true",
            "HTTPS_PROXY": "http://127.0.0.1:9",  # Nothing else stops its check for a new release.
            "SLING_HOME_DIR": root,
        }
        argv = ["env", *(f"{name}={value}" for name, value in variables.items())]
        argv += [next(packages.glob("sling_*/bin/sling-*")), "run", "-r", "replication.json"]
        return self._side(argv, root, warehouse)

    def dlt(self, backend):
        (root := self.folder / backend).mkdir()
        warehouse, script = self._warehouse(root), Path(__file__).with_name("dlt_copy.py")

        def reset():
            warehouse.empty()
            shutil.rmtree(root / "pipelines", ignore_errors=True)

        argv = [_PEERS / "dlt/bin/python", script, backend, self.source.uri, warehouse.url]
        return replace(self._side(argv, root, warehouse), reset=reset)

    def pipe(self):
        """The floor: one table's rows from one `psql` to another, into a table that is there."""
        warehouse = self._warehouse(self.folder)

        def reset():
            warehouse.empty()
            warehouse.query(
                "CREATE SCHEMA raw; CREATE TABLE raw.orders (id integer PRIMARY KEY, customer_id "
                "integer, amount numeric, note text, ordered_on date, updated_at timestamptz)"
            )

        ends = {
            _url(self.source): "COPY orders TO STDOUT",
            warehouse.url: "COPY raw.orders FROM STDIN",
        }
        pipe = " | ".join(
            shlex.join([program("psql"), "-Xc", sql, url]) for url, sql in ends.items()
        )
        return replace(self._side(["sh", "-c", pipe], self.folder, warehouse), reset=reset)

    def fill(self, rows, *sides):
        """Warm every cache of these sides on the seed's few rows, and then add the many."""
        for side in sides:
            side.reset()
            run(side.argv, side.cwd)
        self.source.query("TRUNCATE orders")
        self.source.query(_ORDERS, [rows])
        self.source.query("VACUUM ANALYZE orders")  # Or its first reader would have more to do.
        self.source.query("CHECKPOINT")
        os.sync()  # So that the first side does not pay for these writes.

    def _warehouse(self, root):
        if self.is_duckdb:
            return _DuckDb(root / "warehouse.duckdb")
        return _Postgres(self.server.create_database())

    def _side(self, argv, root, warehouse):
        def check(_output):
            copied = warehouse.query(_DIGEST.format("raw"))
            require("the digest of the rows", copied, self.source.query(_DIGEST.format("public")))

        return Side(argv, root, check, warehouse.empty)


@dataclass(frozen=True)
class _Postgres:
    database: Database

    @property
    def url(self):
        return _url(self.database)

    def query(self, sql):
        return self.database.query(sql)

    def empty(self):
        self.query("DROP SCHEMA IF EXISTS raw CASCADE")
        self.query("CHECKPOINT")  # So that no side pays for the writes of the one before.


@dataclass(frozen=True)
class _DuckDb:
    path: Path

    def query(self, sql):
        with closing(duckdb.connect(self.path, read_only=True)) as database:
            return database.execute(sql).fetchall()

    def empty(self):
        self.path.unlink(missing_ok=True)


def _url(database):
    return f"{database.uri.replace('+psycopg2', '')}?sslmode=disable"


def _variables(role, database):
    values = {key: getattr(database, key) for key in ("port", "user", "password")}
    values["database"] = database.name
    return "".join(f"{role}_POSTGRES_{key.upper()}={value}\n" for key, value in values.items())


def _workload(name, contest, rows, *, is_duckdb=False, **options):
    """`contest` takes a `_Bench` and a number of rows."""

    @contextmanager
    def prepare(folder, scale):
        with PostgresServer() as server:
            source = server.create_database()
            source.query(_SEED.read_text(encoding="utf-8"))
            made = contest(_Bench(server, source, folder, is_duckdb), int(rows * scale))
            yield replace(made, is_warm=True)

    return Workload(name, prepare, most_megabytes=100, **options)


_SLING = "The same, beside Sling 1.4.11"


def _beside_meltano(bench, rows, others=None):
    others = others or {}
    ours, peer = bench.singer("ours"), bench.singer("peer", meltano())
    bench.fill(rows, ours, peer, *others.values())
    title = f"{rows:,} rows from PostgreSQL to {'DuckDB' if bench.is_duckdb else 'PostgreSQL'}"
    return Contest(title, ours, peer, others=others)


def _beside_all(bench, rows):
    others = {
        _SLING: replace(bench.sling(), label="Sling 1.4.11"),
        "The same, beside dlt 1.31": replace(bench.dlt("sqlalchemy"), label="dlt 1.31"),
        "The same, beside dlt on its Arrow path": replace(
            bench.dlt("pyarrow"), label="dlt 1.31 with Arrow"
        ),
        "The same, beside `COPY \\| COPY`": bench.pipe(),
    }
    contest = _beside_meltano(bench, rows, others)
    ours = replace(contest.ours, label="meltano-dagster")
    return replace(contest, ours=ours, peer=replace(contest.peer, label="Meltano 4.4.1"))


def _beside_both(bench, rows):
    return _beside_meltano(bench, rows, {_SLING: bench.sling()})


def _beside_sling(bench, rows):
    ours, peer = bench.singer("ours"), bench.sling()
    bench.fill(rows, ours, peer)
    return Contest(f"{rows:,} rows from PostgreSQL to PostgreSQL, beside Sling 1.4.11", ours, peer)


def _ordinary(bench, rows):
    ours, peer = bench.singer("ours", is_direct=False), bench.singer("peer", meltano())
    bench.fill(rows, ours, peer)
    return Contest(f"{rows:,} rows through the plugins, with `direct_copy: false`", ours, peer)


def _loaded_twice(bench, rows):
    """A side with the direct copy and one without, which both have loaded all the rows."""
    sides = bench.singer("ours"), bench.singer("peer", is_direct=False)
    bench.fill(rows, *sides)
    project = sides[1].cwd / "meltano.yml"
    without = project.read_text()
    shutil.copy(sides[0].cwd / "meltano.yml", project)  # This load is not the one that is timed.
    for side in sides:
        side.reset()
        run(side.argv, side.cwd)
    project.write_text(without)
    return sides


def _increment(bench, rows):
    change = partial(bench.source.query, _CHANGES)
    sides = (
        replace(side, argv=[CLI, "run", *side.argv[-2:]], reset=change)
        for side in _loaded_twice(bench, rows)
    )
    return Contest(f"100 changes to {rows:,} rows, beside `direct_copy: false`", *sides)


def _verify(bench, rows):
    def check(output):
        require("whether it counted every row", f"{rows:,}" in output, True)

    sides = (
        Side([CLI, "verify", *side.argv[-2:]], side.cwd, check)
        for side in _loaded_twice(bench, rows)
    )
    return Contest(f"`verify` of {rows:,} rows, beside `direct_copy: false`", *sides)


_LARGE = {"scales": False, "rounds": 1}
WORKLOADS = [
    _workload("postgres", _beside_all, 100_000, goal=4.5),
    _workload("million", _beside_both, 10**6, goal=18, other_goals={_SLING: 0.85}, **_LARGE),
    _workload("five-million", _beside_sling, 5 * 10**6, goal=1, **_LARGE),
    # Sling downloads DuckDB and its extensions as it runs, so it has no part in this one.
    _workload("duckdb", _beside_meltano, 10**6, is_duckdb=True, goal=15, **_LARGE),
    _workload("verify", _verify, 10**6, goal=5, **_LARGE),
    _workload("ordinary", _ordinary, 100_000, goal=1.8),
    _workload("increment", _increment, 100_000, goal=0.95, rounds=5),
]
