"""A tap whose catalog and messages a test spells out, and projects that use it."""

import json

from tests.support.unruly import rewrite

EMAIL = "ann@example.com"
PHONE = "555-0100"
PROFILE = {"type": "object", "properties": {"phone": {"type": "string"}}}

_TAP = """
source = json.loads(Path("source.json").read_text())
if "--discover" in sys.argv:
    emit({"streams": source["catalog"]})
    sys.exit()
Path("ran").touch()
given = option("--catalog")
chosen = given and {s["tap_stream_id"] for s in given["streams"] if s["selected"]}
Path("given.json").write_text(json.dumps(given))
for stream, messages in source["messages"].items():
    for message in messages if not given or stream in chosen else ():
        emit(message)
emit({"type": "STATE", "value": {"bookmarks": {name: {"at": 1} for name in source["messages"]}}})
sys.exit(config.get("exit", 0))
"""


def stream(key=("id",), *, more=None, **columns):
    """Each column is given its one value. `more` is added to the schema."""
    types = {int: {"type": "integer"}, str: {"type": "string"}, dict: PROFILE}
    record = {"id": 1, **columns}
    record = {name: value for name, value in record.items() if value is not None}
    properties = {name: types[type(value)] for name, value in record.items()}
    return {"type": "object", "properties": properties, **(more or {})}, list(key), record


def users(**columns):
    return stream(**{"email_address": EMAIL, "profile": {"phone": PHONE}, "ssn": "078", **columns})


def set_source(project, sent_as=None, **streams):
    """The tap sends every column whatever its catalog selects, as many do.

    `sent_as` gives, for a stream, the name and the stream that its messages have instead.
    """
    catalog, messages = [], {}
    for name, (schema, key, record) in streams.items():
        described = [["properties", column] for column in schema["properties"]]
        metadata = [
            {"breadcrumb": each, "metadata": {"inclusion": "available"}} for each in described
        ]
        entry = {"tap_stream_id": name, "stream": name, "schema": schema, "key_properties": key}
        catalog.append({**entry, "metadata": metadata})
        sent, (schema, key, record) = (sent_as or {}).get(name, (name, (schema, key, record)))
        messages[name] = [
            {"type": "SCHEMA", "stream": sent, "schema": schema, "key_properties": key},
            {"type": "RECORD", "stream": sent, "record": record},
        ]
    project.write("source.json", json.dumps({"catalog": catalog, "messages": messages}))
    rewrite(project, "tap", _TAP, discovers=False)
    return messages


def loaded(project):
    """All that the loader has written, as text."""
    return "".join(path.read_text() for path in sorted(project.root.glob("out/*/*")))
