"""A loader on the real Singer SDK, which appends the ID of each record to `loaded.txt`.

It also writes its config to `config.json`.
"""

import shutil
import sys
from pathlib import Path

from singer_sdk import Target
from singer_sdk.sinks import RecordSink


class Lines(RecordSink):
    def process_record(self, record, context):
        with Path("loaded.txt").open("a") as file:
            file.write(f"{record.get('id')}\n")


class TargetLines(Target):
    name = "target-lines"
    default_sink_class = Lines


def main():
    shutil.copy(sys.argv[2], "config.json")
    TargetLines.cli()
