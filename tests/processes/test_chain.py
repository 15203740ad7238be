import os
import time
from pathlib import Path

from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.processes.chain import Chain
from meltano_dagster.processes.guard import Command, Guard


def test_time_that_we_spend_on_a_line_is_no_stall():
    logged = []

    def log(_, text):
        time.sleep(2.5)
        logged.append(text)

    command = Command("echo", ["sh", "-c", "echo hello"], os.environ, Path.cwd())
    with Guard() as guard:
        Chain([command], guard, Masker([]), Cancellation(), log, stall_seconds=2).run()
    assert logged == ["hello\n"]
