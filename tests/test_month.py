"""A month in fast motion: real plugins with their default settings, and one run each day.

No run may be refused or warn without cause, and in the end each table equals its source. Each kind
of day comes once. With MONTHS set, that many seeded months of 30 days are lived instead.
"""

import datetime as dt
import json
import os
import random
import subprocess
from decimal import Decimal

import pytest

from tests.support.commands import run_command
from tests.support.environment import meltano
from tests.support.marks import further

pytestmark = [pytest.mark.slow, pytest.mark.seeded, pytest.mark.timeout(1800)]

MONTHS = int(os.environ.get("MONTHS", "0"))
DAYS = 30
# Large enough for a direct copy; with text keys, stamped `now()`; only added to; read in full.
TABLES = """
CREATE TABLE orders (id serial PRIMARY KEY, amount numeric(9,2), note text, updated_at timestamptz);
CREATE TABLE customers (id text PRIMARY KEY, visits integer, updated_at timestamptz DEFAULT now());
CREATE TABLE events (id bigserial PRIMARY KEY, kind text, happened_at timestamptz);
CREATE TABLE plans (id serial PRIMARY KEY, price integer, is_sold boolean DEFAULT true);
INSERT INTO orders (amount, note, updated_at)
    SELECT n * 0.07, md5(n::text), %(today)s - n * interval '1 min' FROM generate_series(1, 6000) n;
INSERT INTO customers SELECT 'first' || n || '@example.com', n FROM generate_series(1, 60) n;
INSERT INTO events (kind, happened_at)
    SELECT 'login', %(today)s - (40 - n) * interval '1 hour' FROM generate_series(1, 40) n;
INSERT INTO plans (price) SELECT generate_series(1, 5);
"""
TRADE = """
UPDATE orders SET amount = amount + 1.10, updated_at = %(today)s WHERE id = ANY(%(changed)s);
UPDATE customers SET visits = visits + 1, updated_at = now() WHERE visits %% 7 = %(added)s %% 7;
UPDATE plans SET price = price + 1 WHERE id = %(added)s %% 5;
DELETE FROM orders WHERE id = ANY(%(deleted)s);
DELETE FROM customers WHERE id = (SELECT id FROM customers ORDER BY md5(id || %(today)s) LIMIT 1);
INSERT INTO orders (amount, note, updated_at)
    SELECT n, nullif(repeat('é,"', n %% 3), ''), %(today)s + n * interval '1 s'
    FROM generate_series(1, %(added)s) n;
INSERT INTO customers
    SELECT md5(%(today)s::text || n) || '@example.com', n FROM generate_series(1, 3) n;
INSERT INTO events (kind, happened_at) SELECT 'order', %(today)s FROM generate_series(1, %(added)s);
"""
NAMES = ("orders", "customers", "events", "plans")


class Shop:
    """A source and its replica. Each kind of day changes them, and runs the pair."""

    def __init__(self, replica, seed):
        self.replica, self.source, self.draw = replica, replica.source, random.Random(seed)
        self.today = dt.datetime.now(dt.timezone.utc) - dt.timedelta(days=DAYS + 1)
        self.role = f"shop_{self.source.name}"
        self.source.query(TABLES, {"today": self.today})
        self.source.query(f"CREATE ROLE {self.role} LOGIN")
        self.source.query(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {self.role}")
        self.logins = [replica.tap["config"]]
        if "password" in replica.config:
            self.logins.append(replica.config)
            replica.sql(f"GRANT ALL ON DATABASE {replica.database.name} TO {self.role}")
        self.configure(self.change_password())
        replica.replicate("INCREMENTAL", "public-orders", "updated_at")
        replica.replicate("INCREMENTAL", "public-customers", "updated_at")
        replica.replicate("INCREMENTAL", "public-events", "id")

    def busy(self):
        self.trade()
        self.load()

    def quiet(self):
        self.load()

    def all_orders_change(self):
        self.source.query(
            "UPDATE orders SET amount = amount + 1, updated_at = %s - id * interval '1 s'",
            [self.today],
        )
        assert self.load()["public-orders"]["direct_copy"]

    def new_column(self):
        table, column = self.draw.choice(NAMES), f"since_{self.today:%m%d}"
        self.source.query(f"ALTER TABLE {table} ADD {column} integer")
        self.source.query(f"ALTER TABLE {table} ALTER {column} SET DEFAULT 7")
        self.trade()
        self.load("source-grown")

    def pruning(self):
        """The source forgets its events, and the warehouse keeps only the last of them."""
        self.source.query("DELETE FROM events")
        self.replica.sql("DELETE FROM raw.events WHERE id < (SELECT max(id) FROM raw.events)")
        self.load()

    def erasure(self):
        """The newest order and customer are erased from both databases."""
        for table in ("orders", "customers"):
            [(key,)] = self.source.query(f"SELECT id FROM {table} ORDER BY updated_at DESC LIMIT 1")
            self.source.query(f"DELETE FROM {table} WHERE id = '{key}'")
            self.replica.sql(f"DELETE FROM raw.{table} WHERE id = '{key}'")
        self.load()

    def new_password(self):
        self.trade()
        password = self.change_password()
        self.fail("password authentication failed")
        self.configure(password)
        self.load()

    def failure(self):
        """The tap fails part of the way through. The next day's run must make up for it."""
        table = self.draw.choice(NAMES)
        self.trade()
        self.source.query(f"REVOKE SELECT ON {table} FROM {self.role}")
        self.fail("permission denied")
        self.source.query(f"GRANT SELECT ON {table} TO {self.role}")

    def meltanos_turn(self):
        self.trade()
        root = self.replica.root
        command = [meltano(), "run", "--no-install", *self.replica.pair]
        env = {**os.environ, "XDG_STATE_HOME": str(root)}
        result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def audit(self):
        """No load has missed anything but deletions, so `verify` finds no row to repair."""
        self.busy()
        config = self.replica.config
        if self.replica.name == "target-duckdb" and "add_metadata_columns" not in config:
            config["add_metadata_columns"] = True  # As `--deleted mark` asks.
            self.load()
        found = self.replica.verify("--repair", "--deleted", "mark")
        assert [each["repaired"] for each in found.values()] == [0] * len(NAMES), found
        for table in NAMES:
            assert self.loaded(table, "WHERE _sdc_deleted_at IS NULL") == self.rows(table)

    def trade(self):
        ids = [id_ for (id_,) in self.source.query("SELECT id FROM orders ORDER BY id")]
        values = {
            "today": self.today,
            "added": self.draw.choice([1, 2, 30]),
            "changed": self.draw.sample(ids, self.draw.choice([0, 1, 50])),
            "deleted": self.draw.sample(ids, 2),
        }
        self.source.query(TRADE, values)

    def change_password(self):
        password = f"word-{self.draw.getrandbits(48):x}"
        self.source.query(f"ALTER ROLE {self.role} PASSWORD %s", [password])
        return password

    def configure(self, password):
        for login in self.logins:
            login.update(user=self.role, password=password)

    def run(self, ok):
        """Return what it logged, and its warnings and errors apart."""
        words = ["--log-format=json", "run", *self.replica.pair]
        result = run_command(words, self.replica.save().root, dict(os.environ))
        logged = list(map(json.loads, result.stderr.splitlines()))
        alarms = [each for each in logged if each["level"] != "info"]
        assert (result.returncode == 0) == ok, alarms
        return logged, alarms

    def load(self, *warnings):
        """Return the summary of each stream."""
        logged, alarms = self.run(ok=True)
        assert [each.get("code") for each in alarms] == list(warnings), alarms
        streams = {each["stream"]: each for each in logged[-1]["streams"]}
        assert all(each["verification"]["is_verified"] for each in streams.values()), streams
        for table in NAMES:
            assert self.rows(table) <= self.loaded(table)
        return streams

    def fail(self, cause):
        _, alarms = self.run(ok=False)
        assert [cause in each["event"] for each in alarms] == [True], alarms

    def rows(self, table):
        return _comparable(self.source.query(f"SELECT {self.columns(table)} FROM {table}"))

    def loaded(self, table, where=""):
        return _comparable(
            self.replica.sql(f"SELECT {self.columns(table)} FROM raw.{table} {where}")
        )

    def columns(self, table):
        query = (
            "SELECT string_agg(column_name, ', ' ORDER BY ordinal_position) "
            "FROM information_schema.columns WHERE (table_schema, table_name) = ('public', %s)"
        )
        return self.source.query(query, [table])[0][0]


def _comparable(rows):
    """The rows as either loader stores them: decimals as floats, and times in UTC with no zone."""

    def plain(value):
        if isinstance(value, dt.datetime) and value.tzinfo:
            return value.astimezone(dt.timezone.utc).replace(tzinfo=None)
        return float(value) if isinstance(value, Decimal) else value

    return {tuple(map(plain, row)) for row in rows}


EACH_KIND = (
    *(Shop.quiet, Shop.failure, Shop.new_column, Shop.meltanos_turn, Shop.all_orders_change),
    *(Shop.erasure, Shop.new_password, Shop.pruning),
)


def _days(draw):
    """The days between the first load and the last audit."""
    if not MONTHS:
        return EACH_KIND
    days = [*EACH_KIND, *EACH_KIND, Shop.audit, Shop.audit]
    days += draw.choices([Shop.busy, Shop.quiet], k=DAYS - 2 - len(days))
    return draw.sample(days, len(days))


@pytest.mark.parametrize("seed", range(MONTHS or 1))
@pytest.mark.parametrize("replica", ["postgres", further("duckdb")], indirect=True)
def test_no_false_alarm_and_no_wrong_table(replica, seed):
    shop = Shop(replica, seed)
    assert shop.load()["public-orders"]["direct_copy"]
    for day in (*_days(shop.draw), Shop.audit):
        shop.today += dt.timedelta(days=1)
        print(f"{shop.today:%b %d}: {day.__name__}")
        day(shop)
    shop.quiet()
