"""The command line, run to its end: as a copy of `startup/fork_server.py` where that will do."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from tests.support.environment import CLI

# What an interpreter reads as it starts, and so before the fork.
_START_UP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "LD_")


def _start_up(env):
    return {name: value for name, value in env.items() if name.startswith(_START_UP_VARIABLES)}


class ForkServer:
    """One `fork_server.py`, which runs a command at a time."""

    def __init__(self):
        self.start_up = _start_up(os.environ)
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("startup") / "fork_server.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        atexit.register(self.process.stdin.close)

    def run(self, argv, cwd, env):
        options = {"mode": "r", "errors": "replace"}
        with NamedTemporaryFile(**options) as stdout, NamedTemporaryFile(**options) as stderr:
            request = {"argv": argv, "cwd": str(cwd), "env": env}
            request |= {"stdout": stdout.name, "stderr": stderr.name}
            try:
                print(json.dumps(request), file=self.process.stdin, flush=True)
                exit_code = int(self.process.stdout.readline())
            except BaseException:  # The test has run out of time, or was interrupted.
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
                _server.cache_clear()
                raise
            return subprocess.CompletedProcess(argv, exit_code, stdout.read(), stderr.read())


_server = cache(ForkServer)


def run_command(arguments, cwd, env, **options):
    """`options` are those of `subprocess.run`. With any, the installed program is started."""
    argv = [CLI, *map(str, arguments)]
    is_alone = threading.current_thread() is threading.main_thread()
    may_fork = is_alone and not (options or os.environ.get("NO_FORKS"))
    if may_fork and _start_up(env) == _server().start_up:
        return _server().run(argv, cwd, env)
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(
        argv, cwd=cwd, env=env, capture_output=True, text=True, errors="replace", **options
    )
