"""Workloads on the example projects, with their published plugins."""

import shutil
from contextlib import closing, contextmanager
from functools import partial

import duckdb

from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY, meltano
from tests.support.postgres import PostgresServer

_LEFTOVERS = shutil.ignore_patterns(".meltano", ".env", "*.duckdb", "logs", "__pycache__")
_DIGEST = "SELECT count(*), sum(id), sum(amount) FROM {}.orders"


def copy_of(example, root):
    return shutil.copytree(REPOSITORY / example, root, ignore=_LEFTOVERS)


def _programs(folder):
    """Each side has its own copy of the project, and installs the plugins in its own way."""
    return [(CLI, folder / "ours"), (meltano(), folder / "peer")]


@contextmanager
def _job(folder, _scale):
    sides = []
    for program, root in _programs(folder):
        argv = [program, "run", "refresh-shop"]
        sides.append(job_side(argv, copy_of("example", root)))
    yield Contest("The example's whole job, with nothing new to load", *sides)


def job_side(argv, root):
    """`argv` runs the example's job. It does so once now, so that later there is nothing new."""
    run(argv, root)
    drop_the_mart = partial(_duckdb, root, "DROP TABLE IF EXISTS customer_revenue")
    return Side(argv, root, partial(_check_job, root, _built(root)), drop_the_mart)


def _duckdb(root, statement):
    with closing(duckdb.connect(root / "output/dev.duckdb")) as database:
        return database.execute(statement).fetchall()


def _built(root):
    return [_duckdb(root, f"SELECT count(*) FROM {t}") for t in ("raw.orders", "customer_revenue")]


def _check_job(root, built, output):
    require("the number of rows", _built(root), built)
    require("whether dbt passed", "Completed successfully" in output, True)


@contextmanager
def _postgres(folder, scale):
    rows = 100_000 * scale
    with PostgresServer() as server:
        source = server.create_database()
        source.query((REPOSITORY / "example/postgres/seed.sql").read_text(encoding="utf-8"))
        source.query(
            "TRUNCATE orders; INSERT INTO orders SELECT n, n %% 5 + 1, n / 100.0, md5(n::text), "
            "current_date, now() - n * interval '1 s' FROM generate_series(1, %s) n",
            [rows],
        )
        sides = []
        for program, root in _programs(folder):
            warehouse = server.create_database()
            variables = _variables("TAP", source) + _variables("TARGET", warehouse)
            (copy_of("example/postgres", root) / ".env").write_text(variables)
            argv = [program, "run", "--full-refresh", "tap-postgres", "target-postgres"]
            empty = partial(warehouse.query, "DROP SCHEMA IF EXISTS raw CASCADE")
            sides.append(Side(argv, root, partial(_check_copy, source, warehouse), empty))
        yield Contest(f"{rows:,} rows from PostgreSQL to PostgreSQL", *sides)


def _variables(role, database):
    values = {key: getattr(database, key) for key in ("port", "user", "password")}
    values["database"] = database.name
    return "".join(f"{role}_POSTGRES_{key.upper()}={value}\n" for key, value in values.items())


def _check_copy(source, warehouse, _):
    copied = warehouse.query(_DIGEST.format("raw"))
    require("the digest of the rows", copied, source.query(_DIGEST.format("public")))


WORKLOADS = [Workload("example", _job, goal=1.8, scales=False), Workload("postgres", _postgres)]
