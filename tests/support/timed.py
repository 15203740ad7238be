"""Projects whose extractor is `timed_tap.py`."""

import datetime as dt
import json
import shlex
import sys

from tests.support import timed_tap


def ago(**delta):
    return (dt.datetime.now(dt.timezone.utc) - dt.timedelta(**delta)).isoformat("T", "microseconds")


def where(*clauses, stream="users"):
    return {stream: {"custom_where_clauses": list(clauses)}}


class Timed:
    """A project or a warehouse, with the tables `users` and `orders`: 3 rows each, from 2020."""

    def __init__(self, project):
        self.project, self.tables = project, {"users": {}, "orders": {}}
        command = shlex.join([sys.executable, "-IS", timed_tap.__file__])
        project.write("bin/tap", f'#!/bin/sh\nexec {command} "$@"\n')
        project.tap["config"] = self.config = {}
        project.tap["settings"] = [
            {"name": "start_date"},
            {"name": "below", "kind": "integer"},
            {"name": "password", "sensitive": True},
            {"name": "stream_options", "kind": "object"},
        ]
        self.add(1, 2, 3)

    def add(self, *ids, at=None):
        """Put rows into both tables. Unless `at` says otherwise, the row N is N days into 2020."""
        for table in self.tables.values():
            table.update({n: at or f"2020-01-{n:02}T00:00:00.000000+00:00" for n in ids})

    def run(self, *options, blocks=(), ok=True, env=None):
        """Return all that it printed."""
        project = self.project
        project.write("source.json", json.dumps(self.tables))
        project.write("sent.jsonl", "")
        words = ["run", *options, "tap-shop", *blocks, project.target["name"]]
        return project.save().cli(*words, ok=ok, env=env).stderr

    def sent(self, stream="users"):
        """The IDs that the last run read."""
        rows = map(json.loads, self.project.lines("sent.jsonl"))
        return [key for name, key in rows if name == stream]

    def bookmark(self, stream="users"):
        state = self.project.state(f"dev:tap-shop-to-{self.project.target['name']}")
        return state["bookmarks"][stream]["replication_key_value"]
