"""Source tables that are just large enough for a direct copy."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg2

ROWS = 6000
_DIGEST = "SELECT count(*), sum(id), md5(string_agg(note, '' ORDER BY id)) FROM {}"


def create_large(source, name="orders", rows=ROWS, *, more="", key="PRIMARY KEY", width=1):
    """Row n was updated n minutes into 2024. Its note has 32 characters for each `width`."""
    source.query(
        f"CREATE TABLE {name} (id integer {key}, note text, updated_at timestamptz {more}); "
        f"INSERT INTO {name} (id, note, updated_at) SELECT n, repeat(md5(n::text), {width}), "
        f"timestamptz '2024-01-01 00:00+00' + n * interval '1 min' "
        f"FROM generate_series(1, {rows}) n"
    )


def is_copied(replica, name="orders"):
    """Whether the warehouse's table has just the source's rows and notes."""
    return replica.sql(_DIGEST.format(f"raw.{name}")) == replica.source.query(_DIGEST.format(name))


def connect(database):
    return psycopg2.connect(database.uri.replace("+psycopg2", ""))


@contextmanager
def written_to(source, seed):
    """Have `orders` updated and added to, in short transactions and often in its newest rows."""
    draw, done = random.Random(seed), threading.Event()

    def write():
        with closing(connect(source)) as connection:
            connection.autocommit = True
            while not done.wait(0.05):
                connection.cursor().execute(
                    "INSERT INTO orders VALUES (%s, %s, clock_timestamp()) ON CONFLICT (id) "
                    "DO UPDATE SET note = excluded.note, updated_at = excluded.updated_at",
                    [draw.randrange(draw.choice([1, ROWS - 200]), ROWS + 200), str(draw.random())],
                )

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writing.result()
