"""A tap on the real Singer SDK, whose `notes` are read through its `issues`.

`source.json` holds the number of issues, each of which has one note, and as many labels.
"""

import json
import sys
from pathlib import Path

from singer_sdk import Stream, Tap

SCHEMA = {"properties": {"id": {"type": "integer"}, "issue_id": {"type": "integer"}}}


class Numbered(Stream):
    schema = SCHEMA
    replication_key = "id"

    def get_records(self, context):
        last = json.loads(Path("source.json").read_text())
        first = (self.get_starting_replication_key_value(context) or 0) + 1
        return ({"id": number} for number in range(first, last + 1))


class Labels(Numbered):
    name = "labels"


class Issues(Numbered):
    name = "issues"

    def get_child_context(self, record, context):
        return {"issue_id": record["id"]}


class Notes(Stream):
    schema = SCHEMA

    def get_records(self, context):
        yield {"id": context["issue_id"]}


class Tracker(Tap):
    name = "tap-tracker"

    def discover_streams(self):
        with Path("discoveries").open("a") as log:
            log.write("--discover\n" if "--discover" in sys.argv else "")
        # Its class tells neither its name nor its parent before this has run.
        notes = type("Late", (Notes,), {"parent_stream_type": Issues})
        return [notes(self, name="notes"), Issues(self), Labels(self)]


Tracker.cli()
