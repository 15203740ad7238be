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
from tests.support.environment import NO_TELEMETRY
from tests.support.project import wait_until

ROOT_PLACEHOLDER = "<root>"
STEP_TIMEOUT_SECONDS = 120
INHERITED_ENV = ("TMPDIR", "PYTHONPYCACHEPREFIX")
FIXED_ENV = {"LANG": "C.UTF-8", "TZ": "UTC", **NO_TELEMETRY}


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
        seen = {"run": step.run}
        process = self._start(step, scratch)
        try:
            if step.during:
                wait_until(lambda: process.poll() is not None or (scratch / "holding").exists())
                seen["during"] = [self._run(Step.parse(raw)) for raw in step.during]
                (scratch / "release").touch()
            seen["ok"] = process.wait(STEP_TIMEOUT_SECONDS) == 0
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        tail = read(scratch / "stderr").splitlines()[-8:]
        self.transcript += [f"$ {step.run}", *(f"  {line[:240]}" for line in tail)]
        if "Traceback (most recent call last)" in read(scratch / "stderr"):
            self.transcript.append("Traceback")
        return {**seen, **self._observe(step, scratch, process.returncode)}

    def _start(self, step, scratch):
        control = {
            "root": str(self.root),
            "watch": self.case.watch,
            "streams": self.case.streams,
            "probe": step.probe,
        }
        (scratch / "control.json").write_text(json.dumps(control))
        env = {
            **{key: os.environ[key] for key in INHERITED_ENV if key in os.environ},
            **FIXED_ENV,
            "HOME": str(self.directory / "home"),
            "PATH": os.pathsep.join([str(self.directory / "bin"), *os.get_exec_path()]),
            "PROBE_DIR": str(scratch),
            **{k: self._with_root(v) for k, v in {**self.case.env, **step.env}.items()},
        }
        with (scratch / "stdout").open("wb") as out, (scratch / "stderr").open("wb") as err:
            return subprocess.Popen(
                [self.program, *map(self._with_root, shlex.split(step.run))],
                cwd=self.root / step.cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def _with_root(self, text):
        return text.replace(ROOT_PLACEHOLDER, str(self.root))

    def _observe(self, step, scratch, exit_code):
        seen = {}
        if step.exit_code:
            seen["exit_code"] = exit_code
        if step.calls and (journal := read(scratch / "journal.jsonl")):
            seen["calls"] = [json.loads(line) for line in journal.splitlines()]
        if step.stdout and exit_code == 0:
            seen["stdout"] = self._parse_stdout(step.stdout, read(scratch / "stdout"))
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
