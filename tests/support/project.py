"""A Meltano project on the stand-in plugins, driven as a user would drive it."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml
from click.testing import CliRunner

from meltano_dagster.cli.main import main
from tests.support.commands import run_command
from tests.support.environment import CLI, customize_plugins

STATE_ID = "dev:tap-shop-to-target-files"


def wait_until(condition, seconds=120, pause=0.02):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


class Project:
    """`tap-shop` with 3 users and 5 orders, `target-files`, the utility `tool`, and `dev`.

    Change `document`, or `tap` and `target` which are parts of it, and then `save`.
    """

    def __init__(self, root):
        self.root = Path(root)
        for role in ("tap", "mapper", "target", "util"):
            script = Path(__file__).with_name("standins.py")
            command = shlex.join([sys.executable, "-IS", str(script), role])
            self.write(f"bin/{role}", f'#!/bin/sh\nexec {command} "$@"\n')
        self.tap = self.extractor("tap-shop")
        self.target = self.loader("target-files")
        tool = self.plugin("tool", "util", commands={"one": "first", "two": "second"})
        self.document = {
            "default_environment": "dev",
            "environments": [{"name": "dev"}],
            "env": {"CALLS": "${MELTANO_PROJECT_ROOT}/calls.txt"},
            "plugins": {"extractors": [self.tap], "loaders": [self.target], "utilities": [tool]},
        }
        self.source(users=3, orders=5)
        self.save()

    @staticmethod
    def plugin(name, role, **keys):
        return {
            "name": name,
            "namespace": name.replace("-", "_"),
            "executable": f"bin/{role}",
            **keys,
        }

    def extractor(self, name):
        config = {"source": "source.json", "calls": "tap-calls.jsonl"}
        return self.plugin(
            name, "tap", capabilities=["discover", "catalog", "state"], config=config
        )

    def loader(self, name):
        config = {"destination": f"out/{name}", "default_target_schema": "raw"}
        return self.plugin(name, "target", config=config)

    def add_mappings(self, **stream_maps):
        """One mapping for each name, with these `stream_maps`."""
        mappings = [{"name": k, "config": {"stream_maps": v}} for k, v in stream_maps.items()]
        self.document["plugins"]["mappers"] = [self.plugin("mapper", "mapper", mappings=mappings)]
        return self.save()

    def source(self, streams=None, **more):
        """Each stream is a number of rows, or a mapping with `rows`, `columns` and `method`."""
        given = {**(streams or {}), **more}
        full = {k: v if isinstance(v, dict) else {"rows": v} for k, v in given.items()}
        self.write("source.json", json.dumps(full))

    def save(self, **top_level):
        self.document.update(top_level)
        self.write("meltano.yml", yaml.safe_dump(self.document, sort_keys=False))
        return self

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
        return path

    def lines(self, name):
        path = self.root / name
        return path.read_text().splitlines() if path.exists() else []

    def rows(self, stream, loader="target-files"):
        return list(map(json.loads, self.lines(f"out/{loader}/{stream.replace('/', '%')}.jsonl")))

    def tap_calls(self):
        return list(map(json.loads, self.lines("tap-calls.jsonl")))

    def bookmarks(self, state_id=STATE_ID):
        """Each stream's stored offset."""
        marks = self.state(state_id).get("bookmarks", {})
        return {stream: mark["offset"] for stream, mark in marks.items()}

    def state(self, state_id=STATE_ID):
        return json.loads(self.inline("state", "get", state_id)).get("singer_state", {})

    def held(self, name="release"):
        """Wait for a plugin with `hold: <name>`, and return the IDs of all that are held."""
        return wait_until(lambda: [int(p.suffix[1:]) for p in self.root.glob(f"{name}.*")])

    def cli(self, *arguments, ok=True, env=None, **options):
        """Run a command. With `ok`, True or False, check that it succeeds or fails cleanly."""
        result = run_command(arguments, self.root, {**os.environ, **(env or {})}, **options)
        customize_plugins(self.root)
        assert "Traceback" not in result.stderr, result.stderr
        assert ok is None or (result.returncode == 0) == ok, result.stderr
        return result

    def inline(self, *arguments):
        """Run a command in the test's own process, which saves starting one, and return its output.

        It is for setting a test up and for reading its outcome. What is under test goes to `cli`.
        """
        words = ["--cwd", str(self.root), *map(str, arguments)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    @contextmanager
    def started(self, *arguments, env=None):
        """A command in the background, whose output goes to `output.txt`."""
        with (self.root / "output.txt").open("ab") as output:
            process = subprocess.Popen(
                [CLI, *map(str, arguments)],
                cwd=self.root,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            process.terminate()
            process.wait()
