"""The command line, run to its end: as a copy of `startup/fork_server.py` where that will do."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import NamedTemporaryFile

from tests.support.environment import CLI

# What an interpreter reads as it starts, and so before the fork.
_START_UP_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "LD_")


def _start_up(env):
    return frozenset(item for item in env.items() if item[0].startswith(_START_UP_VARIABLES))


class ForkServer:
    """One `fork_server.py`, which starts when it is first needed and runs a command at a time."""

    def __init__(self, env):
        self._env, self._process = dict(env), None
        atexit.register(self._stop)

    def _start(self):
        return subprocess.Popen(
            [sys.executable, Path(__file__).with_name("startup") / "fork_server.py"],
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def _stop(self):
        if self._process:
            with self._process:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process = None

    def run(self, argv, cwd, env):
        self._process = self._process or self._start()
        options = {"mode": "r", "errors": "replace"}
        with NamedTemporaryFile(**options) as stdout, NamedTemporaryFile(**options) as stderr:
            request = {"argv": argv, "cwd": str(cwd), "env": env}
            request |= {"stdout": stdout.name, "stderr": stderr.name}
            try:
                print(json.dumps(request), file=self._process.stdin, flush=True)
                exit_code = int(self._process.stdout.readline())
            except BaseException:  # The test has run out of time, or was interrupted.
                self._stop()
                raise
            return subprocess.CompletedProcess(argv, exit_code, stdout.read(), stderr.read())


_servers = {}


def allow_forks(env):
    """Have each command forked whose interpreter would start as it does with these variables."""
    _servers[_start_up(env)] = ForkServer(env)


def run_command(arguments, cwd, env, **options):
    """`options` are those of `subprocess.run`. With any, the installed program is started."""
    argv = [CLI, *map(str, arguments)]
    is_alone = threading.current_thread() is threading.main_thread()
    may_fork = is_alone and not (options or os.environ.get("NO_FORKS"))
    if may_fork and (server := _servers.get(_start_up(env))):
        return server.run(argv, cwd, env)
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(
        argv, cwd=cwd, env=env, capture_output=True, text=True, errors="replace", **options
    )
