"""A tap for `source.json`, whose streams resume from an offset.

A stream has `columns` (JSON Schemas by name), `keys`, and `rows`: a number of them, or a list in
which each is a record, the JSON text of one, or `{"message": ...}` for any other message. With
`is_whole` it keeps no bookmark. `id` and `listed_as` are its ID and its name in the catalog.
`replication_key` is named in its catalog, and `bookmark_properties` in its schema.
The settings `fail_after` and `hold_after` name a stream after which it fails, or waits for ever.
A file `hold-after-STREAM` makes it wait too, with no change of settings.
The settings `since` and `until` keep the records whose `day` lies between them.
"""

import json
import sys
import time
from pathlib import Path


def option(name):
    return (
        json.loads(Path(sys.argv[sys.argv.index(name) + 1]).read_text()) if name in sys.argv else {}
    )


def emit(**message):
    print(json.dumps(message))


def schema_of(stream):
    columns = stream.get("columns") or {"id": {"type": "integer"}}
    return {"type": "object", "properties": {**columns, "note": {"type": ["string", "null"]}}}


def entry(name, stream):
    method = stream.get("method") or ("FULL_TABLE" if stream.get("is_whole") else "INCREMENTAL")
    own = {"table-key-properties": stream.get("keys", ["id"]), "replication-method": method}
    own["replication-key"] = stream.get("replication_key")
    return {
        "tap_stream_id": stream.get("id", name),
        "stream": stream.get("listed_as", name),
        "schema": schema_of(stream),
        "metadata": [{"breadcrumb": [], "metadata": {**own, "schema-name": "source"}}],
    }


def send(name, stream, bookmarks, config):
    emit(
        type="SCHEMA",
        stream=name,
        schema=schema_of(stream),
        key_properties=stream.get("keys", ["id"]),
        bookmark_properties=stream.get("bookmark_properties", []),
    )
    rows, mark = stream["rows"], stream.get("id", name)
    start = bookmarks.get(mark, {}).get("offset", 0)
    total = rows if isinstance(rows, int) else len(rows)
    prefix = json.dumps({"type": "RECORD", "stream": name, **stream.get("fields", {})})[:-1]
    for number in range(start, total):
        row = f'{{"id": {number + 1}}}' if isinstance(rows, int) else rows[number]
        if isinstance(row, dict) and "message" in row:
            emit(stream=name, **row["message"])
        elif "since" not in config or config["since"] <= row["day"] < config["until"]:
            print(f'{prefix}, "record": {row if isinstance(row, str) else json.dumps(row)}}}')
    bookmarks[mark] = {} if stream.get("is_whole") else {"offset": total}
    emit(type="STATE", value={"bookmarks": bookmarks})


def main():
    source, config = json.loads(Path("source.json").read_text()), option("--config")
    if "--discover" in sys.argv:
        return emit(streams=[entry(*each) for each in source.items()])
    with Path("tap-calls.jsonl").open("a") as calls:
        print(json.dumps({"state": option("--state")}), file=calls)
    catalog = option("--catalog")
    left_out = [
        each["tap_stream_id"] for each in catalog.get("streams", ()) if not each["selected"]
    ]
    chosen = [name for name, stream in source.items() if stream.get("id", name) not in left_out]
    bookmarks = option("--state").get("bookmarks", {})
    for name in chosen:
        send(name, source[name], bookmarks, config)
        if config.get("fail_after") == name:
            sys.exit("the source broke")
        if config.get("hold_after") == name or Path(f"hold-after-{name}").exists():
            sys.stdout.flush()
            time.sleep(600)
    return None


main()
