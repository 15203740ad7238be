"""A tap that keeps its state in any of many styles, as a function and as a process.

A source maps each stream to its rows, and a row is the time at which it was made. In every style
the tap is sound: a whole run that resumes from any state that it sent misses no row.
"""

import copy
import json
import sys
from decimal import Decimal
from pathlib import Path

STREAMS = ("date", "orders", "users")
_EPOCH = Decimal("1700000000.123456700")


def _get(state, path):
    for key in path:
        state = state.get(key, {})
    return state or 0


def _put(state, path, value):
    for key in path[:-1]:
        state = state.setdefault(key, {})
    state[path[-1]] = value


def _rows(source, stream, since):
    return [(stream, row) for row in source[stream] if row > since]


def _now(source):
    return max((row for rows in source.values() for row in rows), default=0)


def _own_bookmarks(path_of, marker=("currently_syncing",), stamp=None):
    def read(state, streams, source):
        # As real taps do, it looks for the stream that it was reading, and skips those on the way.
        for stream in streams if _get(state, marker) in (0, *streams) else ():
            _put(state, marker, stream)
            for record in _rows(source, stream, _get(state, path_of(stream))):
                yield record
                _put(state, path_of(stream), record[1])
                yield state
        _put(state, marker, None)
        if stamp:
            state[stamp] = _now(source)
        yield state

    return read


def _one_cursor(*path, beside_bookmarks=False):
    def read(state, streams, source):
        since = _get(state, path)
        for stream in streams:
            yield from _rows(source, stream, since)
            if beside_bookmarks:
                _put(state, ("bookmarks", stream), {"seen": len(source[stream]) + 1})
                yield state
        _put(state, path, _now(source))
        yield state

    return read


def _decimal_cursor(state, streams, source):
    since = (Decimal(str(state.get("at", _EPOCH))) - _EPOCH).scaleb(9)
    for stream in streams:
        yield from _rows(source, stream, since)
    yield {"at": _EPOCH + Decimal(_now(source)).scaleb(-9)}


def _paged(*outer):
    def read(state, streams, source):
        since, offset = _get(state, (*outer, "since")), _get(state, (*outer, "offset"))
        offset = offset if _get(state, (*outer, "of")) == " ".join(streams) else 0
        records = sorted((r for s in streams for r in _rows(source, s, since)), key=lambda r: r[1])
        for number, record in enumerate(records[offset:], offset + 1):
            yield record
            position = {"since": since, "offset": number, "of": " ".join(streams)}
            yield {outer[0]: position} if outer else position
        yield {outer[0]: {"since": _now(source)}} if outer else {"since": _now(source)}

    return read


def _paged_apart(state, streams, source):
    """Its page is a bookmark of its own, which it removes at the end."""
    marks = state.get("bookmarks", {})
    flat = {**marks.get("account", {}), **marks.get("page", {})}
    for message in _paged()(flat, streams, source):
        if isinstance(message, dict):
            account = {"account": {"since": message.pop("since")}}
            yield {"bookmarks": {**account, "page": message} if message else account}
        else:
            yield message


def _leaning(*, moves_it):
    """`users` is read from the bookmark of `orders`, which moves whenever that, or either, runs."""

    def read(state, streams, source):
        since = _get(state, ("bookmarks", "orders", "at"))
        if "date" in streams:
            yield from _own_bookmarks(lambda s: ("bookmarks", s, "at"))(state, ["date"], source)
        for stream in [each for each in streams if each != "date"]:
            yield from _rows(source, stream, since)
        if "orders" in streams or (moves_it and "users" in streams):
            _put(state, ("bookmarks", "orders", "at"), _now(source))
        yield state

    return read


def _airbyte_streams(state, streams, source):
    entries = {e["stream"]["stream_descriptor"]["name"]: e for e in state.get("airbyte_state", [])}
    for stream in streams:
        since = _get(entries.get(stream, {}), ("stream", "stream_state", "at"))
        own = {"stream_descriptor": {"name": stream}, "stream_state": {"at": _now(source)}}
        entries[stream] = {"type": "STREAM", "stream": own}
        yield {**own, "airbyte_state": list(entries.values())}  # Ahead of its records.
        yield from _rows(source, stream, since)


def _airbyte_global(state, streams, source):
    since = _get(next(iter(state.get("airbyte_state", [])), {}), ("global", "shared_state", "at"))
    shared = {"shared_state": {"at": _now(source)}}
    yield {**shared, "airbyte_state": [{"type": "GLOBAL", "global": shared}]}
    for stream in streams:
        yield from _rows(source, stream, since)


def _listed(state, streams, source):
    positions = {entry["name"]: entry["at"] for entry in state.get("streams", [])}
    for stream in streams:
        yield from _rows(source, stream, positions.get(stream, 0))
        positions[stream] = _now(source)
        yield {"streams": [{"name": name, "at": at} for name, at in positions.items()]}


SEPARABLE = {
    "bookmarks": _own_bookmarks(lambda stream: ("bookmarks", stream, "at")),
    "database": _own_bookmarks(lambda stream: ("bookmarks", stream, "at")),
    "marked among bookmarks": _own_bookmarks(
        lambda stream: ("bookmarks", stream, "at"), ("bookmarks", "currently_sync_stream")
    ),
    "flat": _own_bookmarks(lambda stream: (stream,), ("current_stream",)),
    "by tenant": _own_bookmarks(lambda stream: ("bookmarks", "tenant", stream, "at")),
    "airbyte streams": _airbyte_streams,
}
STYLES = {
    **SEPARABLE,
    "last_synced": _one_cursor("bookmarks", "last_synced"),
    "account": _one_cursor("bookmarks", "account", "at"),
    "cursor": _one_cursor("cursor", "at"),
    "cursor named like a stream": _one_cursor("cursor", "date"),
    "last_updated": _one_cursor("last_updated"),
    "beside bookmarks": _one_cursor("synced", beside_bookmarks=True),
    "among bookmarks": _one_cursor("bookmarks", "synced", beside_bookmarks=True),
    "account among bookmarks": _one_cursor("bookmarks", "account", "at", beside_bookmarks=True),
    "database with one log": _one_cursor("lsn", beside_bookmarks=True),
    "stamped": _own_bookmarks(lambda stream: ("bookmarks", stream, "at"), stamp="ran_at"),
    "decimal": _decimal_cursor,
    "paged": _paged(),
    "paged bookmarks": _paged("bookmarks"),
    "paged apart": _paged_apart,
    "listed": _listed,
    "airbyte global": _airbyte_global,
    "leaning": _leaning(moves_it=False),
    "leaning and moving": _leaning(moves_it=True),
    "declared child": _leaning(moves_it=True),
}


def messages(style, state, streams, source):
    """Each is a record, as `(stream, row)`, or a state."""
    return [copy.deepcopy(m) for m in STYLES[style](copy.deepcopy(state), sorted(streams), source)]


def metadata(style, stream):
    if style == "declared child" and stream == "users":
        return {"parent-tap-stream-id": "orders"}
    return {"schema-name": "public"} if style.startswith("database") else {}


def _option(name):
    if name not in sys.argv:
        return None
    return json.loads(Path(sys.argv[sys.argv.index(name) + 1]).read_text(), parse_float=Decimal)


def _line(message):
    text = json.dumps(message, default=lambda number: f"<{number}>")
    return text.replace('"<', "").replace('>"', "") + "\n"


def tap():
    """`world.json` has the `style`, the `source`, and perhaps where to `fail`."""
    world, schema = json.loads(Path("world.json").read_text()), {"properties": {"id": {}}}
    if "--discover" in sys.argv:
        own = {s: [{"breadcrumb": [], "metadata": metadata(world["style"], s)}] for s in STREAMS}
        streams = [{"tap_stream_id": s, "schema": schema, "metadata": own[s]} for s in STREAMS]
        print(json.dumps({"streams": streams}))
        return
    streams = [s["tap_stream_id"] for s in _option("--catalog")["streams"] if s["selected"]]
    source = only_even(world["source"]) if _option("--config").get("even") else world["source"]
    sent = messages(world["style"], _option("--state") or {}, streams, source)
    failing, count = world.get("fail") or (None, None)
    lines = [
        {"type": "SCHEMA", "stream": s, "schema": schema, "key_properties": []} for s in streams
    ]
    for message in sent[:count] if failing in streams else sent:
        is_state = isinstance(message, dict)
        record = None if is_state else {"stream": message[0], "record": {"id": message[1]}}
        lines.append(
            {"type": "STATE", "value": message} if is_state else {"type": "RECORD", **record}
        )
    sys.stdout.write("".join(map(_line, lines)))
    sys.exit(failing in streams)


def target():
    """Appends to `<destination>/<stream>`, after emptying it if `world.json` says `emptied`."""
    world, folder = (
        json.loads(Path("world.json").read_text()),
        Path(_option("--config")["destination"]),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for line in sys.stdin:
        message = json.loads(line, parse_float=Decimal)
        if message["type"] == "STATE":
            sys.stdout.write(_line(message["value"]))
        elif message["type"] == "RECORD":
            for path in (folder / message["stream"], Path(f"sent-{message['stream']}")):
                with path.open("a") as file:
                    file.write(f"{message['record']['id']}\n")
        elif message["stream"] in world.get("emptied", ()):
            (folder / message["stream"]).write_text("")


def only_even(source):
    """What the source looks like under an override that narrows it."""
    return {stream: [row for row in rows if row % 2 == 0] for stream, rows in source.items()}


if __name__ == "__main__":
    globals()[sys.argv[1]]()
