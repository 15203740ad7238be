"""Running the steps of a case in a temporary project."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.conformance import probe
from tests.conformance.model import Step
from tests.support.commands import allow_forks, run_command
from tests.support.environment import CLI, NO_TELEMETRY
from tests.support.project import wait_until

ROOT_PLACEHOLDER = "<root>"
STEP_TIMEOUT_SECONDS = 120
INHERITED = ("TMPDIR", "PYTHONPYCACHEPREFIX")
BASE_ENV = {
    **{name: os.environ[name] for name in INHERITED if name in os.environ},
    **NO_TELEMETRY,
    "LANG": "C.UTF-8",
    "TZ": "UTC",
}

allow_forks(BASE_ENV)


class Sandbox:
    """`transcript` gathers the end of each step's stderr, which is shown but never compared."""

    def __init__(self, program, case, directory):
        self.program = program
        self.case = case
        self.directory = Path(directory).resolve()
        self.root = self.directory / "project"
        self.transcript = []
        (self.directory / "home").mkdir()
        write_files(self.root, case.files)
        script = shlex.join([sys.executable, "-IS", probe.__file__])
        write_files(
            self.directory / "bin",
            {f"probe-{r}": f'#!/bin/sh\nexec {script} {r} "$@"\n' for r in probe.NAME_VARIABLES},
        )

    def run_case(self):
        """Return what each step was seen to do."""
        seen = [self._run(Step.parse(raw)) for raw in self.case.steps]
        return json.loads(json.dumps(seen).replace(str(self.root), ROOT_PLACEHOLDER))

    def _run(self, step):
        write_files(self.root, step.files)
        scratch = Path(tempfile.mkdtemp(dir=self.directory))
        env = self._prepare(step, scratch)
        arguments = [self._with_root(word) for word in shlex.split(step.run)]
        if self.program == CLI and not step.during:
            result, during = run_command(arguments, self.root / step.cwd, env), None
        else:
            result, during = self._run_in_background(step, scratch, arguments, env)
        tail = result.stderr.splitlines()[-8:]
        self.transcript += [f"$ {step.run}", *(f"  {line[:240]}" for line in tail)]
        if "Traceback (most recent call last)" in result.stderr:
            self.transcript.append("Traceback")
        seen = {"run": step.run, "during": during} if during else {"run": step.run}
        return {**seen, "ok": result.returncode == 0, **self._observe(step, scratch, result)}

    def _run_in_background(self, step, scratch, arguments, env):
        """Return its result, and what was seen of the steps that ran while its probe was held."""
        with (scratch / "stdout").open("wb") as out, (scratch / "stderr").open("wb") as err:
            process = subprocess.Popen(
                [self.program, *arguments],
                cwd=self.root / step.cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        during = []
        try:
            if step.during:
                wait_until(lambda: process.poll() is not None or (scratch / "holding").exists())
                during = [self._run(Step.parse(raw)) for raw in step.during]
                (scratch / "release").touch()
            process.wait(STEP_TIMEOUT_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        printed = read(scratch / "stdout"), read(scratch / "stderr")
        return subprocess.CompletedProcess(process.args, process.returncode, *printed), during

    def _prepare(self, step, scratch):
        """Tell the probes what to do, and return the step's variables."""
        control = {
            "root": str(self.root),
            "watch": self.case.watch,
            "streams": self.case.streams,
            "probe": step.probe,
        }
        (scratch / "control.json").write_text(json.dumps(control))
        return {
            **BASE_ENV,
            "HOME": str(self.directory / "home"),
            "PATH": os.pathsep.join([str(self.directory / "bin"), *os.get_exec_path()]),
            "PROBE_DIR": str(scratch),
            **{k: self._with_root(v) for k, v in {**self.case.env, **step.env}.items()},
        }

    def _with_root(self, text):
        return text.replace(ROOT_PLACEHOLDER, str(self.root))

    def _observe(self, step, scratch, result):
        seen = {}
        if step.exit_code:
            seen["exit_code"] = result.returncode
        if step.calls and (journal := read(scratch / "journal.jsonl")):
            seen["calls"] = [json.loads(line) for line in journal.splitlines()]
        if step.stdout and result.returncode == 0:
            seen["stdout"] = self._parse_stdout(step.stdout, result.stdout)
        if step.find:
            names = sorted({*self.case.files, ".env"})
            seen["found_in"] = [name for name in names if step.find in read(self.root / name)]
        if step.count:
            seen["count"] = len(list(self.root.glob(step.count)))
        return seen

    def _parse_stdout(self, form, text):
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        streams = self.case.streams or probe.DEFAULT_STREAMS
        parse = {
            "json": lambda: json.loads(text),
            "catalog": lambda: probe.summarise_catalog(json.loads(text), streams),
            "env": lambda: dict(word.split("=", 1) for word in shlex.split(text)),
            "lines": lambda: sorted(lines),
        }[form]
        try:
            return parse()
        except (ValueError, LookupError, TypeError):
            return {f"not {form}": lines}


def read(path):
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def write_files(directory, files):
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if text.startswith("#!"):
            path.chmod(0o755)
