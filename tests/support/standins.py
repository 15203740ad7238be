"""Small but real Singer plugins. Usage: standins.py tap|mapper|target|util [ARGS...]

The tap reads a JSON file of streams and resumes from an offset. The target appends to a file per
stream, and confirms a state only once the rows before it are written. Each takes these settings:

    say       lines to print on stderr first
    exit      the code to end with
    hold      a path: create `<path>.<pid>`, then wait until `<path>` itself exists
"""

import json
import os
import sys
import time


def read(path):
    with open(path, "rb") as file:
        return json.load(file)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def option(name):
    return read(sys.argv[sys.argv.index(name) + 1]) if name in sys.argv else None


def emit(message):
    print(json.dumps(message), flush=True)


def hold(config):
    if path := config.get("hold"):
        append(f"{path}.{os.getpid()}", "")
        deadline = time.monotonic() + 300
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.02)


def schema_of(stream):
    columns = stream.get("columns", {"id": "integer", "email": "string"})
    return {"type": "object", "properties": {k: {"type": v} for k, v in columns.items()}}


def discover(source):
    def entry(name, stream):
        own = {"table-key-properties": ["id"], "replication-method": stream.get("method")}
        metadata = [{"breadcrumb": [], "metadata": own}]
        return {
            "tap_stream_id": name,
            "stream": name,
            "schema": schema_of(stream),
            "metadata": metadata,
        }

    emit({"streams": [entry(name, stream) for name, stream in source.items()]})


def tap(config):
    """Also takes `fail_in` a stream after its first row, and `hold_after` a stream."""
    source = read(config["source"])
    if "--discover" in sys.argv:
        discover(source)
        sys.exit(0)
    if log := config.get("calls"):
        append(log, json.dumps({"config": config, "state": option("--state")}) + "\n")
    if catalog := option("--catalog"):
        chosen = [s["tap_stream_id"] for s in catalog["streams"] if s["selected"]]
        source = {name: source[name] for name in chosen}
    state = option("--state") or {"bookmarks": {}}
    if "hold_after" not in config:
        hold(config)
    for name, stream in source.items():
        schema = schema_of(stream)
        emit({"type": "SCHEMA", "stream": name, "schema": schema, "key_properties": ["id"]})
        for number in range(state["bookmarks"].get(name, {}).get("offset", 0), stream["rows"]):
            values = {"id": number + 1, "email": f"user{number + 1}@example.com"}
            record = {column: values.get(column) for column in schema["properties"]}
            emit({"type": "RECORD", "stream": name, "record": record})
            state["bookmarks"][name] = {"offset": number + 1}
            emit({"type": "STATE", "value": state})
            if config.get("fail_in") == name:
                sys.exit(f"the source broke in {name}")
        if config.get("hold_after") == name:
            hold(config)


def mapper(config):
    """Follows `stream_maps` as far as dropping and renaming streams, and dropping columns."""
    maps = config.get("stream_maps", {})
    for line in sys.stdin:
        message = json.loads(line)
        definition = maps.get(message.get("stream"), {})
        if definition is None:
            continue
        for column in [name for name, expression in definition.items() if expression is None]:
            message.get("record", {}).pop(column, None)
        if "__alias__" in definition:
            message["stream"] = definition["__alias__"]
        emit(message)


def target(config):
    hold(config)
    directory, waiting = config["destination"], []

    def flush():
        os.makedirs(directory, exist_ok=True)
        for message in waiting:
            name = message["stream"].replace("/", "%")
            append(f"{directory}/{name}.jsonl", json.dumps(message["record"]) + "\n")
        waiting.clear()

    for line in sys.stdin:
        message = json.loads(line)
        if message["type"] == "RECORD":
            waiting.append(message)
        elif message["type"] == "STATE":
            flush()
            emit(message["value"])
    flush()


def util(_):
    """Appends its arguments to $CALLS, and fails if one is the name of a file that exists."""
    append(os.environ["CALLS"], " ".join(sys.argv[2:]) + "\n")
    if any(map(os.path.isfile, sys.argv[2:])):
        sys.exit("asked to fail")


if __name__ == "__main__":
    settings = option("--config") or {}
    for text in settings.get("say", []):
        print(text, file=sys.stderr, flush=True)
    globals()[sys.argv[1]](settings)
    sys.exit(settings.get("exit", 0))
