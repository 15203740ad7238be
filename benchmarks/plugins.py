"""Stand-in plugins that cost next to nothing. Usage: plugins.py tap|target --config FILE ...

The tap's settings: `streams`, `columns`, `records`, `interleaved`, `states`, `logs` and `wait`.
The target confirms each state, and appends to `receipts` how many lines it got.
"""

import gc
import json
import os
import sys
import time

RECORD_BYTES = 265
BLOCK_RECORDS = 4000
READ_BYTES = 120 * 1024  # From 128 KiB on, each block is new memory from the system.
STATE_HEAD = b'{"type": "STATE", "value": '


def option(name):
    if name not in sys.argv:
        return None
    with open(sys.argv[sys.argv.index(name) + 1], "rb") as file:  # noqa: PTH123
        return json.load(file)


def line(message):
    return json.dumps(message).encode() + b"\n"


def stream_name(number):
    return f"stream_{number:04}"


def record(stream):
    row = {"id": 1234567, "email": "someone@example.com", "at": "2024-06-01T09:00:00Z", "note": ""}
    message = {"type": "RECORD", "stream": stream, "record": row}
    row["note"] = "x" * (RECORD_BYTES - len(line(message)))
    return line(message)


def discover(config):
    columns = [f"column_{number:02}" for number in range(config.get("columns", 4))]
    schema = {"type": "object", "properties": {c: {"type": ["string", "null"]} for c in columns}}
    crumbs = [[], *(["properties", column] for column in columns)]
    metadata = [{"breadcrumb": crumb, "metadata": {"inclusion": "available"}} for crumb in crumbs]
    shared = json.dumps({"schema": schema, "metadata": metadata})[1:]
    names = map(stream_name, range(config["streams"]))
    entries = (f'{{"tap_stream_id": "{name}", "stream": "{name}", {shared}' for name in names)
    # A line for each stream, since Meltano hangs on a catalog of several MB on one line.
    print('{"streams": [', ",\n".join(entries), "]}")


def selected(stream):
    """The number of its columns that are selected, or None if the stream itself is not."""
    chosen = [each["breadcrumb"] for each in stream["metadata"] if each["metadata"].get("selected")]
    return len(chosen) - 1 if [] in chosen else None


def repeat(write, lines, times):
    per_block = BLOCK_RECORDS // len(lines)
    block = b"".join(lines) * per_block
    for _ in range(times // per_block):
        write(block)
    write(b"".join(lines) * (times % per_block))


def tap(config):
    if "--discover" in sys.argv:
        discover(config)
        return
    out = sys.stdout.buffer
    counts = {s["tap_stream_id"]: selected(s) for s in option("--catalog")["streams"]}
    columns = {name: count for name, count in counts.items() if count is not None}
    each = config.get("records", 0) // config["streams"]
    for name in columns:
        out.write(line({"type": "SCHEMA", "stream": name, "schema": {}, "key_properties": []}))
    for group in [columns] if config.get("interleaved") else [[name] for name in columns]:
        if wait := config.get("wait"):
            time.sleep(wait)
        if each:
            repeat(out.write, list(map(record, group)), each)
    for number in range(config.get("logs", 0)):
        os.write(2, b"INFO Fetched page %d of the source\n" % number)
    for number in range(1, config.get("states", 1) + 1):
        marks = {name: {"at": number, "columns": count} for name, count in columns.items()}
        out.write(line({"type": "STATE", "value": {"bookmarks": marks}}))
        out.flush()


def target(config):
    lines, rest = 0, b""
    while data := os.read(0, READ_BYTES):
        end = data.rfind(b"\n") + 1
        lines += len(data) - len(data.replace(b"\n", b""))  # Four times as quick as `count`.
        # No record has a capital S, and one byte is far quicker to look for than a word.
        if end and (b"S" in rest or b"S" in data):
            for message in (rest + data[:end]).split(b"\n"):
                if message.startswith(STATE_HEAD):
                    print(message[len(STATE_HEAD) : -1].decode(), flush=True)
        rest = data[end:] if end else rest + data
    with open(config["receipts"], "a") as receipts:  # noqa: PTH123
        print(lines, file=receipts)


if __name__ == "__main__":
    gc.disable()  # It would search a wide catalog many times over.
    {"tap": tap, "target": target}[sys.argv[1]](option("--config"))
