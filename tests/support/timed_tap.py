"""A tap that reads tables by `updated_at`, as a database's does, as a function and as a process.

`source.json` has each stream's rows, as `{id: updated_at}`. The settings `start_date`, `below`
and `custom_where_clauses` of the form `id > N` narrow them. The file `fail` has after how many
rows it fails.
"""

import json
import sys
from pathlib import Path

SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "updated_at": {"type": ["string", "null"], "format": "date-time"},
    },
}


def rows_of(stream, table, config, state):
    """The rows that it sends of a table, in order."""
    bookmark = state.get("bookmarks", {}).get(stream, {}).get("replication_key_value")
    since = max(bookmark or "", config.get("start_date", ""))
    clauses = config.get("stream_options", {}).get(stream, {}).get("custom_where_clauses", ())
    above = max((int(clause.rpartition(">")[2]) for clause in clauses), default=0)
    rows = [
        {"id": int(key), "updated_at": at}
        for key, at in table.items()
        if (at or "") >= since and above < int(key) < config.get("below", sys.maxsize)
    ]
    return sorted(rows, key=lambda row: row["updated_at"] or "")


def messages(source, config, state):
    state = json.loads(json.dumps(state))
    for stream, table in source.items():
        yield {"type": "SCHEMA", "stream": stream, "schema": SCHEMA, "key_properties": ["id"]}
        for row in rows_of(stream, table, config, state):
            yield {"type": "RECORD", "stream": stream, "record": row}
            if row["updated_at"]:
                mark = {"replication_key": "updated_at", "replication_key_value": row["updated_at"]}
                state = {"bookmarks": {**state.get("bookmarks", {}), stream: mark}}
                yield {"type": "STATE", "value": state}
        yield {"type": "STATE", "value": state}


def _option(name):
    given = name in sys.argv
    return json.loads(Path(sys.argv[sys.argv.index(name) + 1]).read_text()) if given else {}


def main():
    source = json.loads(Path("source.json").read_text())
    if "--discover" in sys.argv:
        own = {
            "schema-name": "public",
            "table-key-properties": ["id"],
            "replication-key": "updated_at",
            "replication-method": "INCREMENTAL",
        }
        metadata = [{"breadcrumb": [], "metadata": own}]
        streams = [{"tap_stream_id": s, "schema": SCHEMA, "metadata": metadata} for s in source]
        print(json.dumps({"streams": streams}))
        return
    chosen = [s["tap_stream_id"] for s in _option("--catalog")["streams"] if s["selected"]]
    left = int(Path("fail").read_text()) if Path("fail").exists() else sys.maxsize
    with Path("sent.jsonl").open("w") as sent:
        for message in messages(
            {s: source[s] for s in chosen}, *map(_option, ("--config", "--state"))
        ):
            if message["type"] == "RECORD":
                if not left:
                    sys.exit("the source broke")
                left -= 1
                print(json.dumps([message["stream"], message["record"]["id"]]), file=sent)
            print(json.dumps(message))


if __name__ == "__main__":
    main()
