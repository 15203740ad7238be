"""The real Meltano and we take turns on one project."""

import json
import os
import subprocess
import sys

import pytest

from meltano_dagster.errors import StateLockedError
from meltano_dagster.singer.state import Shard
from meltano_dagster.storage.ledger import Topic
from meltano_dagster.storage.retention import Retention
from tests.storage.places import ID, eventually, marks
from tests.support.environment import meltano

pytestmark = pytest.mark.slow

TAP = """
import json, os, sys, time
state = json.load(open(sys.argv[sys.argv.index("--state") + 1])) if "--state" in sys.argv else {}
users = state.get("bookmarks", {}).get("users", 0) + 1
print(json.dumps({"type": "STATE", "value": {"bookmarks": {"users": users}}}), flush=True)
while os.path.exists("hold"):
    time.sleep(0.02)
"""
TARGET = """
import json, sys
for line in sys.stdin:
    print(json.dumps(json.loads(line)["value"]), flush=True)
"""


class Meltano:
    def __init__(self, place, **settings):
        self.root = place.root
        for name, script in (("tap", TAP), ("target", TARGET)):
            (self.root / name).write_text(f"#!{sys.executable}{script}")
            (self.root / name).chmod(0o755)
        tap = {"name": "tap-a", "namespace": "tap_a", "executable": str(self.root / "tap")}
        target = {"name": "target-a", "namespace": "target_a"}
        declared = [{"name": "theirs"}, {"name": "ours", "kind": "array"}]
        project = {
            **settings,
            "default_environment": "dev",
            "environments": [{"name": "dev"}],
            "database_uri": place.uri,
            "state_backend": place.backend or {"uri": "systemdb"},
            "plugins": {
                "extractors": [{**tap, "capabilities": ["state"], "settings": declared}],
                "loaders": [{**target, "executable": str(self.root / "target")}],
            },
        }
        (self.root / "meltano.yml").write_text(json.dumps(project))

    def start(self, command):
        return subprocess.Popen(
            [meltano(), *command.split()],
            cwd=self.root,
            env={**os.environ, "XDG_STATE_HOME": str(self.root), "COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, command, exit_code=0):
        process = self.start(command)
        stdout, stderr = process.communicate()
        assert process.returncode == exit_code, stderr
        return stderr if exit_code else stdout


def test_each_resumes_from_the_others_state_and_honours_its_lock(anywhere):
    peer = Meltano(anywhere)
    with anywhere.session(shard=Shard("group", 0, frozenset({"users", "old"}))) as session:
        assert "already running" in peer("run tap-a target-a", exit_code=1)
        session.checkpoint(marks(users=10, old=7))
        session.commit({"extractor": "tap-a"})

    (anywhere.root / "hold").touch()
    with peer.start("run --state-strategy=merge tap-a target-a") as running:
        try:
            eventually(lambda: anywhere.storage.runs.latest()[0].singer_state == marks(users=11))
            with pytest.raises(StateLockedError, match="Meltano's run"):
                anywhere.run({})
        finally:
            (anywhere.root / "hold").unlink()
        stderr = running.communicate()[1]
    assert running.returncode == 0, stderr

    with anywhere.session() as failing:
        assert failing.state == marks(users=11, old=7)
        failing.checkpoint(marks(users=20))
    assert json.loads(peer(f"state get {ID}")) == {"singer_state": marks(users=20, old=7)}
    assert [(str(version.outcome), version.state) for version in anywhere.states.history(ID)] == [
        ("FAIL", marks(users=20, old=7)),
        ("SUCCESS", marks(users=11, old=7)),
        ("SUCCESS", marks(users=10, old=7)),
    ]


def test_we_work_in_a_database_that_meltano_made(database):
    peer = Meltano(database)
    peer("run tap-a target-a")
    revision = database.sql("SELECT * FROM alembic_version")
    [first], _ = database.storage.runs.successes_since(None)
    assert (first.singer_state, first.details) == (marks(users=1), {})

    database.run(marks(users=5))
    [ours] = database.storage.runs.latest(ID, limit=1)
    assert str(ours.run_id) in peer("logs list --format=json")
    database.states.rollback(ID, str(first.run_id))
    assert database.stored() == marks(users=1)
    assert database.sql("SELECT * FROM alembic_version") == revision

    peer("config set --store=db tap-a theirs word")
    [(namespace,)] = database.sql("SELECT namespace FROM plugin_settings WHERE enabled")
    assert database.storage.plugin_settings.read(namespace) == {"theirs": "word"}
    database.storage.plugin_settings.write(namespace, "ours", [1, {"a": True}])
    assert json.loads(peer("config print tap-a")) == {"theirs": "word", "ours": [1, {"a": True}]}


def test_meltano_accepts_our_ledger_indexes_pruned_rows_and_settings(database):
    peer, topic = Meltano(database, retention={"days": 1}), Topic("things", 1, dict)
    database.storage.ledger.update(topic, "tap-a", lambda _: {"kept": True})
    for number in range(12):
        database.run(marks(users=number))
    database.states.prune(ID, Retention(days=0))
    assert database.storage.runs.latest(limit=12)[-1].is_pruned

    peer("upgrade database")
    peer("config reset tap-a --yes")
    peer("run tap-a target-a")
    assert len(json.loads(peer("logs list --format=json --limit=20"))["runs"]) == 13
    assert database.stored() == marks(users=12)
    assert database.storage.ledger.read(topic, "tap-a") == {"kept": True}


def test_an_id_with_a_slash_is_the_same_folder_for_both(folder):
    folder.run(marks(users=1), "team/a:b")
    assert json.loads(Meltano(folder)("state get team/a:b")) == {"singer_state": marks(users=1)}
