"""A tap for an API that takes each refresh token once. Usage: rotating_tap.py --config FILE ...

The API is the folder `api`, with a file for each token that is still good. The token `alice-0`
buys `alice-1`, which the tap writes into its config file and prints. Its settings:

    at         the dotted key that holds the token
    rotate_in  the modes in which it spends the token: `discover` and `sync`
    also       further keys to write into the config file, with `{token}` for the new token
    then       after that in a sync: `fail`, `tear` to leave half a file, or `hold`
"""

import json
import os
import sys
import time
from functools import reduce
from pathlib import Path

STREAMS = ("users", "orders")


def path_after(flag):
    return Path(sys.argv[sys.argv.index(flag) + 1])


def emit(message):
    print(json.dumps(message), flush=True)


def rotate(config):
    *outer, key = config.get("at", "refresh_token").split(".")
    holder = reduce(dict.get, outer, config)
    try:
        Path("api", holder[key]).unlink()
    except FileNotFoundError:
        sys.exit("invalid_grant")
    account, _, number = holder[key].rpartition("-")
    holder[key] = token = f"{account}-{int(number) + 1}"
    Path("api", token).touch()
    config.update({k: v.format(token=token) for k, v in config.get("also", {}).items()})
    text = json.dumps(config)
    with path_after("--config").open("w") as file:  # In two halves, as a long config is written.
        file.write(text[:20])
        file.flush()
        time.sleep(0.08)
        file.write(text[20:])
    print(f"now using {token}", file=sys.stderr, flush=True)


def main():
    config = json.loads(path_after("--config").read_text())
    mode = "discover" if "--discover" in sys.argv else "sync"
    call = {"mode": mode, "file": str(path_after("--config")), "config": config}
    with Path("tap-calls.jsonl").open("a") as log:
        log.write(json.dumps({**call, "variable": os.environ.get("TAP_API_REFRESH_TOKEN")}) + "\n")
    if mode in config.get("rotate_in", ["discover", "sync"]):
        rotate(config)
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    if mode == "discover":
        own = [{"breadcrumb": [], "metadata": {}}]
        entries = [
            {"tap_stream_id": s, "stream": s, "schema": schema, "metadata": own} for s in STREAMS
        ]
        return emit({"streams": entries})
    if config.get("then") == "hold":
        Path(f"release.{os.getpid()}").touch()
        while not Path("release").exists():
            time.sleep(0.02)
    if config.get("then") == "tear":
        path_after("--config").write_text('{"refresh_token": "al')
    if config.get("then") in ("fail", "tear"):
        sys.exit("the source broke")
    for stream in json.loads(path_after("--catalog").read_text())["streams"]:
        if stream["selected"]:
            name = stream["stream"]
            emit({"type": "SCHEMA", "stream": name, "schema": schema, "key_properties": ["id"]})
            emit({"type": "RECORD", "stream": name, "record": {"id": 1}})
            emit({"type": "STATE", "value": {"bookmarks": {name: {"offset": 1}}}})
    return None


if __name__ == "__main__":
    main()
