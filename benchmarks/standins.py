"""Workloads on plugins that cost next to nothing, so that the runner is what is measured."""

import json
import shlex
import sqlite3
import sys
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import yaml

from benchmarks.measuring import Contest, Side, Workload, require, run
from benchmarks.plugins import RECORD_BYTES, stream_name
from tests.support.environment import CLI, meltano

_STATE_ID = "dev:tap-to-target"


def _standin(name, describe, **options):
    """`describe` gives, for a scale, the title, the tap's settings and the tap's other keys."""

    @contextmanager
    def prepare(folder, scale):
        title, config, *keys = describe(scale)
        config = {"streams": 4, **config}
        ours, peer = (
            _side(program, folder / label, config, *keys)
            for label, program in (("ours", CLI), ("peer", meltano()))
        )
        yield Contest(title, ours, peer, _bare(ours.cwd, config) if "records" in config else None)

    return Workload(name, prepare, **options)


def _side(program, root, config, keys=None):
    root.mkdir()
    plugins = {}
    for role, kind in (("tap", "extractors"), ("target", "loaders")):
        script = Path(__file__).with_name("plugins.py")
        command = shlex.join([sys.executable, "-IS", str(script), role])
        (root / role).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (root / role).chmod(0o755)
        plugins[kind] = [{"name": role, "namespace": role, "executable": str(root / role)}]
    capabilities = ["discover", "catalog", "state"]
    plugins["extractors"][0].update(keys or {}, config=config, capabilities=capabilities)
    plugins["loaders"][0]["config"] = {"receipts": "receipts"}
    project = {"default_environment": "dev", "environments": [{"name": "dev"}], "plugins": plugins}
    (root / "meltano.yml").write_text(yaml.safe_dump(project))
    check = partial(_check, root, config, keys or {})
    return Side([program, "run", "tap", "target"], root, check, partial(_reset, root))


def _reset(root):
    (root / "receipts").unlink(missing_ok=True)
    if (root / ".meltano/meltano.db").exists():
        _sql(root, "DELETE FROM state")


def _sql(root, statement, *parameters):
    with closing(sqlite3.connect(root / ".meltano/meltano.db")) as database, database:
        return database.execute(statement, parameters).fetchall()


def _check(root, config, keys, output):
    _check_receipts(root, config, _columns(config, keys), output)
    require("the number of logged lines", output.count("Fetched page"), config.get("logs", 0))
    [(stored,)] = _sql(root, "SELECT completed_state FROM state WHERE state_id = ?", _STATE_ID)
    marks = {
        stream: {"at": config.get("states", 1), "columns": count}
        for stream, count in _columns(config, keys).items()
    }
    require("the state", json.loads(stored)["singer_state"]["bookmarks"], marks)


def _check_receipts(root, config, streams, _):
    receipts = list(map(int, (root / "receipts").read_text().split()))
    lines = config.get("records", 0) + len(streams) + config.get("states", 1) * len(receipts)
    require("the number of lines that the loader got", sum(receipts), lines)


def _columns(config, keys):
    """How many columns of each stream the tap should find selected."""
    columns = dict.fromkeys(map(stream_name, range(config["streams"])), config.get("columns", 4))
    for pattern in keys.get("select", [])[1:]:
        columns[pattern[1:].partition(".")[0]] -= 1
    return columns


def _bare(root, config):
    (root / "tap.json").write_text(json.dumps(config))
    (root / "target.json").write_text('{"receipts": "receipts"}')
    catalog = json.loads(run(["./tap", "--config", "tap.json", "--discover"], root))
    for stream in catalog["streams"]:
        stream["metadata"][0]["metadata"]["selected"] = True
    (root / "catalog.json").write_text(json.dumps(catalog))
    pipe = "./tap --config tap.json --catalog catalog.json | ./target --config target.json"
    check = partial(_check_receipts, root, config, catalog["streams"])
    return Side(["sh", "-c", pipe], root, check, partial(_reset, root))


def _records(scale):
    count = 1_000_000 * scale
    return f"{count:,} records of {RECORD_BYTES} bytes, in 4 streams", {"records": count}


def _interleaved(scale):
    count = 500_000 * scale
    return f"{count:,} records with streams interleaved", {"records": count, "interleaved": True}


def _states(scale):
    return f"{1000 * scale:,} confirmed states", {"states": 1000 * scale}


def _logs(scale):
    return f"{20_000 * scale:,} log lines", {"logs": 20_000 * scale}


def _catalog(scale):
    select = ["*.*", *(f"!{stream_name(5 * n)}.column_{n % 50:02}" for n in range(99))]
    title = f"A catalog of {500 * scale:,} streams by 50 columns, with 100 `select` rules"
    return title, {"streams": 500 * scale, "columns": 50}, {"select": select}


def _shards(scale):
    title = f"{4 * scale} streams that each wait 2 s, in 4 shards"
    annotations = {"dagster": {"shards": 4, "independent_streams": True}}
    return title, {"streams": 4 * scale, "wait": 2}, {"annotations": annotations}


WORKLOADS = [
    _standin("empty", lambda _: ("An empty run", {}), goal=4.5, scales=False, rounds=5),
    _standin("records", _records, goal=9, most_megabytes=100, rounds=5),
    _standin("interleaved", _interleaved, goal=5),
    _standin("states", _states, goal=15, rounds=1),
    _standin("logs", _logs, goal=6),
    _standin("catalog", _catalog, goal=12, rounds=5),
    _standin("shards", _shards, goal=3, rounds=1),
]
