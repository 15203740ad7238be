"""Where a test keeps its state, and ways to use it from this process and from others."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from uuid import uuid4

from meltano_dagster.singer.separability import Lineage
from meltano_dagster.singer.state import StateLayout, StateStrategy
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.storage import Storage
from tests.support.environment import REPOSITORY

ID = "dev:tap-a-to-target-a"

_PRELUDE = """
import json, sys, time
from pathlib import Path
from meltano_dagster.singer.state import Shard
from meltano_dagster.storage.storage import Storage
from tests.storage.places import following
uri, backend, locks, ID, *arguments = json.loads(sys.argv[1])
storage = Storage(uri, state_backend=backend, lock_directory=Path(locks))
def session(**options):
    return following(storage, ID, **options)
"""


@contextmanager
def following(storage, state_id, strategy=StateStrategy.REPLACE, policy_for=None, **options):
    """A session that follows the policy which `policy_for` makes of what is stored."""
    policy_for = policy_for or _usual_policy(strategy, options.get("shard"))
    with storage.session(state_id, **{"run_id": uuid4(), **options}) as session:
        session.follow(policy_for(session.stored))
        yield session


def _usual_policy(strategy, shard):
    """That of an ordinary run or, with `shard`, of one whose tap's streams are independent."""
    if shard is None:
        return partial(StatePolicy, strategy=strategy)
    streams = frozenset({"users", "orders", "s0", "s1", "s2", *shard.streams})
    return partial(
        StatePolicy,
        layout=StateLayout({name: name for name in streams}),
        running=shard.streams,
        left_out=streams - shard.streams,
        lineage=Lineage(known=streams),
        is_shard=True,
        run_id=shard.group,
        strategy=StateStrategy.MERGE,
    )


@dataclass
class Place:
    root: Path
    postgres: object = None
    backend: dict = field(default_factory=dict)

    @property
    def uri(self):
        return self.postgres.uri if self.postgres else f"sqlite:///{self.root}/meltano.db"

    @property
    def storage(self):
        return Storage(self.uri, state_backend=self.backend, lock_directory=self.root / "locks")

    @property
    def states(self):
        return self.storage.states

    def session(self, state_id=ID, **options):
        return following(self.storage, state_id, **options)

    def run(self, state, state_id=ID, **options):
        with self.session(state_id, **options) as session:
            session.checkpoint(state)
            session.commit()

    def seed(self, **bookmarks):
        self.states.set(ID, {"singer_state": marks(**bookmarks)})

    def stored(self, state_id=ID):
        return self.states.get(state_id).get("singer_state")

    def sql(self, statement):
        if self.postgres:
            return self.postgres.query(statement)
        with closing(sqlite3.connect(self.root / "meltano.db")) as connection, connection:
            return connection.execute(statement).fetchall()

    @contextmanager
    def process(self, script, *arguments):
        """Run `script` in another process, where `storage` and `session()` are defined."""
        given = json.dumps([self.uri, self.backend, str(self.root / "locks"), ID, *arguments])
        with subprocess.Popen(
            [sys.executable, "-u", "-c", _PRELUDE + script, given],
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def marks(**bookmarks):
    return {"bookmarks": bookmarks}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def until_it_raises(session):
    eventually(session.raise_if_failed)
