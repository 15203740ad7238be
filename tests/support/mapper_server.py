"""The published mapper, started once for many configs. Each line is a config and its messages."""

import json
import logging
import sys

from meltano_map_transform.mapper import StreamTransform


def mapped(config, messages):
    mapper = StreamTransform(config=config, validate_config=False)
    steps = {"SCHEMA": mapper.map_schema_message, "RECORD": mapper.map_record_message}
    for message in messages:
        # As it is written out at once, no later step can alter what an earlier one gave.
        yield from (
            json.dumps(out.to_dict(), default=str) for out in steps[message["type"]](message)
        )


logging.disable()
for line in sys.stdin:
    try:
        answer = list(map(json.loads, mapped(*json.loads(line))))
    except Exception:  # noqa: BLE001
        answer = None
    print(json.dumps(answer), flush=True)
