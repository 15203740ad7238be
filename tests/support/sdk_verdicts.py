"""Prints whether the real Singer SDK takes each message. Usage: sdk_verdicts.py CONFIG < LINES"""

import json
import logging
import sys

from singer_sdk import Target
from singer_sdk.sinks import RecordSink


class Nowhere(RecordSink):
    def process_record(self, record, context):
        pass

    def _parse_timestamps_in_record(self, *arguments, **keywords):
        """This follows validation, and a loader does it whoever has validated."""


class Judge(Target):
    __module__ = "singer_sdk"  # Older releases need a target to lie in a package.
    name = "judge"
    default_sink_class = Nowhere


logging.disable()
target = Judge(config=json.loads(sys.argv[1]))
for line in sys.stdin:
    try:
        message = getattr(target, "message_reader", target).deserialize_json(line)
        getattr(target, f"_process_{message['type'].lower()}_message")(message)
    except BaseException:  # noqa: BLE001  (A library in Rust may panic, which is no Exception.)
        print(0)
    else:
        print(1)
