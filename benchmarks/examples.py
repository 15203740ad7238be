"""The workload on the example project, with its published plugins."""

import shutil
from contextlib import closing, contextmanager
from functools import partial

import duckdb

from benchmarks.measuring import Contest, Side, Workload, require, run
from tests.support.environment import CLI, REPOSITORY, meltano

_LEFTOVERS = shutil.ignore_patterns(".meltano", ".env", "*.duckdb", "logs", "__pycache__")


def copy_of(example, root):
    return shutil.copytree(REPOSITORY / example, root, ignore=_LEFTOVERS)


def programs(folder):
    """Each side has its own copy of the project, and installs the plugins in its own way."""
    return [(CLI, folder / "ours"), (meltano(), folder / "peer")]


@contextmanager
def _job(folder, _scale):
    sides = []
    for program, root in programs(folder):
        argv = [program, "run", "refresh-shop"]
        sides.append(job_side(argv, copy_of("example", root)))
    yield Contest("The example's whole job, with nothing new to load", *sides, is_warm=True)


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


WORKLOADS = [Workload("example", _job, goal=1.8, scales=False, rounds=5)]
