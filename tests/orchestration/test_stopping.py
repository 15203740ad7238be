import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.dagster import materialize, rows
from tests.support.environment import REPOSITORY
from tests.support.processes import is_alive
from tests.support.project import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["terminated", "killed"])
def test_a_stopped_step_leaves_its_state_and_nothing_else(project, define, tmp_path, how):
    project.tap["config"] |= {"hold": "release", "hold_after": "users"}
    project.tap["annotations"] = {"dagster": {"retries": 3}}  # Stopping is no cause to try again.
    # It confirms only once its input ends, so a bookmark shows that it was given time to flush.
    if how == signal.SIGINT:
        project.write("bin/late", '#!/bin/sh\ncat > sent\nsleep 1\nexec bin/target "$@" < sent\n')
        project.target["executable"] = "bin/late"
    defs = define()
    (temporary := tmp_path / "tmp").mkdir()
    command = ["dagster", "job", "execute", "-j", "tap_shop_to_target_files"]
    step = subprocess.Popen(
        [sys.executable, "-m", *command, "-f", "definitions.py"],
        cwd=REPOSITORY,
        env={
            **os.environ,
            "MELTANO_PROJECT_ROOT": str(project.root),
            "TMPDIR": str(temporary),
            "DAGSTER_HOME": str(tmp_path),
        },
    )
    [tap] = map(psutil.Process, project.held())
    if how == signal.SIGKILL:
        wait_until(lambda: project.bookmarks() == {"users": 3}, pause=0.2)

    step.send_signal(how)
    step.wait()

    def has_config():  # `rglob` raises if a folder goes while it is read.
        return any("config.json" in names for _, _, names in os.walk(temporary))

    wait_until(lambda: not is_alive(tap) and not has_config())
    assert project.bookmarks() == {"users": 3}
    assert len(project.tap_calls()) == 1
    project.write("release", "")
    assert rows(materialize(defs)) == {"users": 0, "orders": 5}
