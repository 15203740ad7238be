"""Projects that load `shop_tap.py` with a real loader, and the means to reach what it loaded."""

import json
import shlex
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support.environment import SUPPORT
from tests.support.examples import Example


class Warehouse(Example):
    """A project in which `tap-shop` loads with one loader. Its plugins are the example's own."""

    schema = "raw."

    def __init__(self, request, name, pip_url, config):
        factory = request.getfixturevalue("tmp_path_factory")
        super().__init__(request.getfixturevalue("tmp_path") / "project", factory)
        command = shlex.join([sys.executable, "-IS", str(SUPPORT / "shop_tap.py")])
        self.write("bin/tap", f'#!/bin/sh\nexec {command} "$@"\n')
        capabilities = ["discover", "catalog", "state"]
        self.tap = self.plugin("tap-shop", "tap", capabilities=capabilities, config={})
        self.target = {"name": name, "namespace": "loader", "pip_url": pip_url, "config": config}
        self.config, self.name = config, name
        self.state_id = f"dev:tap-shop-to-{name}"
        self.document = {
            "default_environment": "dev",
            "environments": [{"name": "dev"}],
            "plugins": {"extractors": [self.tap], "loaders": [self.target]},
        }
        self.source(users=3, orders=5)

    def run(self, *options, ok=True):
        """Return all that it printed."""
        self.save()
        return self.cli("run", *options, "tap-shop", self.name, ok=ok).stderr

    def verify(self, *streams, ok=True):
        self.save()
        result = self.cli("verify", "tap-shop", self.name, *streams, "--format=json", ok=ok)
        return {each["stream"]: each for each in json.loads(result.stdout)}

    def annotate(self, plugin, **options):
        plugin["annotations"] = {"dagster": options}

    def offsets(self):
        marks = self.state(self.state_id).get("bookmarks", {})
        return {name: mark.get("offset") for name, mark in marks.items()}

    def count(self, table):
        return self.sql(f"SELECT count(*) FROM {self.schema}{table}")[0][0]


class DuckDb(Warehouse):
    def __init__(self, request):
        config = {"filepath": "dev.duckdb", "default_target_schema": "raw"}
        super().__init__(request, "target-duckdb", "target-duckdb==0.8.0 duckdb==1.2.2", config)

    def sql(self, sql):
        import duckdb

        with duckdb.connect(self.root / self.config["filepath"]) as connection:
            return connection.execute(sql).fetchall()


class Sqlite(Warehouse):
    schema = ""

    def __init__(self, request):
        super().__init__(request, "target-own", "singer-sdk[sql]==0.54.9", {"file": "own.db"})
        source = (SUPPORT / "sqlite_target.py").read_text()
        self.write("bin/target", f"#!/usr/bin/env python\n{source}")
        self.target["executable"] = "bin/target"

    def sql(self, sql):
        with closing(sqlite3.connect(self.root / "own.db", isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()

    def lose_rows(self, table, where="NEW.note = 'lost'"):
        """Have the database pass over some rows without an error."""
        self.sql(
            f"CREATE TRIGGER lose_{table} BEFORE INSERT ON {table} WHEN {where} "
            "BEGIN SELECT RAISE(IGNORE); END"
        )


class Postgres(Warehouse):
    def __init__(
        self, request, name="target-postgres", pip_url="meltanolabs-target-postgres==0.8.1"
    ):
        self.database = database = request.getfixturevalue("postgres")
        config = {
            **{key: getattr(database, key) for key in ("host", "port", "user", "password")},
            "database" if "meltanolabs" in pip_url else "dbname": database.name,
            "default_target_schema": "raw",
        }
        super().__init__(request, name, pip_url, config)
        self.sql = database.query

    def lose_rows(self, table, where="NEW.note = 'lost'"):
        self.sql(
            "CREATE OR REPLACE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS "
            f"'BEGIN RETURN NULL; END'; CREATE TRIGGER lose BEFORE INSERT ON raw.{table} "
            f"FOR EACH ROW WHEN ({where}) EXECUTE FUNCTION lose()"
        )


class Pipelinewise(Postgres):
    def __init__(self, request):
        # It pins a psycopg2 that cannot sign in with SCRAM on Arm, so its needs are listed here.
        pip_url = (
            "--no-deps pipelinewise-target-postgres==2.1.2 psycopg2-binary inflection==0.3.1 "
            "joblib==1.4.2 pipelinewise-singer-python==1.3.0 backoff==1.10.0 ciso8601 pytz "
            "python-dateutil simplejson six jsonschema==3.2.0 attrs pyrsistent setuptools"
        )
        super().__init__(request, "target-pipelinewise", pip_url)
        self.target["executable"] = "target-postgres"


KINDS = {"duckdb": DuckDb, "sqlite": Sqlite, "postgres": Postgres, "pipelinewise": Pipelinewise}


@pytest.fixture
def warehouse(request):
    """DuckDB, which is the quickest, unless the test's `warehouse` parameter names another."""
    return KINDS[getattr(request, "param", "duckdb")](request)
