"""Kill the tap, the loader, the runner and the database at random, while a writer changes rows.

CAPTURE_ROUNDS says how many runs are struck. The choices are seeded, though not their timing.
"""

import os
import random
import threading
import time
from contextlib import closing, contextmanager, suppress

import psutil
import psycopg2
import pytest

from tests.support.postgres import PostgresServer
from tests.support.replicas import PostgresReplica
from tests.support.warehouses import Postgres

pytestmark = [pytest.mark.slow, pytest.mark.seeded, pytest.mark.timeout(3600)]

ROUNDS = int(os.environ.get("CAPTURE_ROUNDS", "4"))
VICTIMS = ("tap", "loader", "runner", "database")
TABLES = ("notes", "tasks")
WRITERS = 3
# Some bodies are long enough to be left out of the log by an update of the version.
BODY = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, %(size)s))"
CHANGES = (
    f"INSERT INTO {{}} VALUES (%(id)s, 0, {BODY}) ON CONFLICT DO NOTHING",
    "UPDATE {} SET version = version + 1 WHERE id = %(id)s",
    f"UPDATE {{}} SET version = version + 1, body = {BODY} WHERE id = %(id)s",
    "DELETE FROM {} WHERE id = %(id)s",
)


def write(source, number, stopping):
    """Change rows of this writer's own, in transactions of which some outlast a run."""
    dice = random.Random(number)
    while not stopping.is_set():
        with suppress(psycopg2.OperationalError), closing(source.connect()) as connection:
            for _ in range(dice.randint(1, 8)):
                [change] = dice.choices(CHANGES, [4, 4, 1, 1])
                size = 400 if dice.random() < 0.3 else 1
                values = {"id": dice.randrange(number, 600, WRITERS), "size": size}
                connection.cursor().execute(change.format(dice.choice(TABLES)), values)
            stopping.wait(dice.choice([0, 0, 0.05, 0.2, 3]) * number)
            if dice.random() < 0.9:
                connection.commit()
        stopping.wait(0.03)


@contextmanager
def writing(source):
    stopping = threading.Event()
    writers = [threading.Thread(target=write, args=(source, n, stopping)) for n in range(WRITERS)]
    for writer in writers:
        writer.start()
    try:
        yield
    finally:
        stopping.set()
        for writer in writers:
            writer.join()


def plugin_of(run, script):
    """The run's process that syncs with this script, once there is one. None if the run ends."""
    while run.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(run.pid).children(recursive=True):
                words = child.cmdline()
                if "--discover" not in words and any(w.endswith(script) for w in words[:2]):
                    return child
        time.sleep(0.1)
    return None


def strike(replica, server, victim, dice):
    with replica.started("run", *replica.pair) as run:
        plugin = plugin_of(run, "target-postgres" if victim == "loader" else "tap-postgres")
        time.sleep(dice.uniform(0, 2.5))
        if victim == "database":
            server.crash()
            server.start()
        elif victim == "runner":
            run.kill()
        elif plugin:
            with suppress(psutil.NoSuchProcess):
                plugin.kill()
        run.wait(120)


@pytest.mark.long
def test_the_tables_equal_their_source_whatever_is_killed(request):
    dice = random.Random(0)
    with PostgresServer(synchronous_commit="on") as server:
        replica = PostgresReplica(Postgres(request), server.create_database())
        for table in TABLES:
            replica.source.query(
                f"CREATE TABLE {table} (id int PRIMARY KEY, version int, body text)"
            )
        # The writers never pause, so the tap ends by its time limit, often within a transaction.
        replica.capture_changes().tap["config"]["replication_max_run_seconds"] = 1
        replica.save()
        for plugin in replica.pair:
            replica.install(plugin)

        with writing(replica.source):
            for number in range(ROUNDS):
                strike(replica, server, VICTIMS[number % len(VICTIMS)], dice)
                if number % 5 == 1:
                    replica.run()
        assert "Traceback (most recent call last):" not in replica.lines("output.txt")

        del replica.tap["config"]["replication_max_run_seconds"]
        replica.run()
        for table in TABLES:
            rows = f"SELECT id, version, md5(body) FROM {{}}{table} {{}} ORDER BY id"
            at_source = replica.source.query(rows.format("", ""))
            assert at_source
            assert replica.sql(rows.format("raw.", "WHERE _sdc_deleted_at IS NULL")) == at_source
        assert list(replica.slots()) == [replica.slot]
