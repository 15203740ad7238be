"""Kill the tap, the mapper, the loader or the runner at a random moment, and then resume.

CHAOS_ROUNDS says how many rounds to play. Each is seeded by its number.
"""

import json
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.project import wait_until
from tests.support.unruly import MAPPED, assert_nothing_survives, noted, output, rewrite

ROUNDS = int(os.environ.get("CHAOS_ROUNDS", "8"))
VICTIMS = ("tap", "mapper", "target", "runner")
ROWS = {"users": 400, "orders": 500, "refunds": 300}

# It writes in pieces that end anywhere, and its states run far ahead of the loader.
TAP = """
import random
dice = random.Random(config["seed"])
source = json.loads(Path("source.json").read_text())
marks = (option("--state") or {}).get("bookmarks", {})
messages = []
for stream in [s["stream"] for s in option("--catalog")["streams"] if s["selected"]]:
    for number in range(marks.get(stream, {}).get("offset", 0) + 1, source[stream]["rows"] + 1):
        messages.append({"type": "RECORD", "stream": stream, "record": {"id": number, "email": 1}})
        if dice.random() < 0.1 or number == source[stream]["rows"]:
            marks = {**marks, stream: {"offset": number}}
            messages.append({"type": "STATE", "value": {"bookmarks": marks}})
data = "".join(json.dumps(message) + "\\n" for message in messages).encode()
while data:
    data = data[os.write(1, data[: dice.randint(1, 4000)]) :]
    time.sleep(0.004)
Path("sent").touch()
wait_for("struck")
"""
# It holds rows back, and commits a batch by renaming a file.
TARGET = """
import random
dice = random.Random(config["seed"])
rows, newest = [], None
def commit():
    time.sleep(0.01)
    name = f"out/{os.getpid()}-{time.monotonic_ns()}"
    Path(name).write_text(json.dumps(rows))
    os.rename(name, name + ".batch")
    rows.clear()
    if newest:
        emit(newest)
for line in sys.stdin:
    message = json.loads(line)
    if message["type"] == "STATE":
        newest = message["value"]
    else:
        rows.append([message["stream"], message["record"]])
    if dice.random() < 0.02:
        commit()
commit()
"""


def arrived(project):
    found = {stream: set() for stream in ROWS}
    for batch in project.root.glob("out/*.batch"):
        for stream, record in json.loads(batch.read_text()):
            assert "email" not in record
            found[stream].add(record["id"])
    return found


def strike(project, run, victim, dice):
    """The tap does not end before `struck` exists, so the victim is there on any machine."""
    phase = dice.choice(["start", "middle", "middle", "middle", "end"])
    process = run if victim == "runner" else noted(project, victim)
    if phase != "start":
        noted(project, "tap")
    if phase == "end":
        wait_until((project.root / "sent").exists)
        project.write("struck", "")
    time.sleep(dice.uniform(0, 0.05 if phase == "end" else 0.25))
    with suppress(psutil.NoSuchProcess):
        process.send_signal(dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
    project.write("struck", "")


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_row_is_lost_and_no_bookmark_runs_ahead(project, tmp_path, seed, record_property):
    dice = random.Random(seed)
    victim, private = VICTIMS[seed % len(VICTIMS)], tmp_path / "tmp"
    private.mkdir()
    (project.root / "out").mkdir()
    project.source(ROWS)
    project.tap["config"]["seed"] = project.target["config"]["seed"] = seed
    project.tap["annotations"] = {
        "dagster": {"shards": dice.choice([1, 1, 2]), "independent_streams": True}
    }
    if dice.random() < 0.3:
        project.save(state_backend={"uri": (project.root / "states").as_uri()})
    project.add_mappings(mask={stream: {"email": None} for stream in ROWS})
    for role, body in (("tap", TAP), ("mapper", "mapper(config)"), ("target", TARGET)):
        rewrite(project, role, body)

    with project.started(*MAPPED, env={"TMPDIR": str(private)}) as run:
        strike(project, run, victim, dice)
        record_property("exit_code", run.wait(60))
    assert "Traceback" not in output(project)
    assert_nothing_survives(project)
    assert not list(private.rglob("*.json"))
    found = arrived(project)
    bookmarks = project.bookmarks()
    for stream, offset in bookmarks.items():
        assert found[stream] >= set(range(1, offset + 1)), f"{stream} is ahead at {offset}"
    assert run.returncode != 0 or bookmarks == ROWS

    project.cli(*MAPPED, timeout=60)
    assert arrived(project) == {stream: set(range(1, rows + 1)) for stream, rows in ROWS.items()}
    assert project.bookmarks() == ROWS
