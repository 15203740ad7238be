"""Showing a run on standard error: live on a terminal, in plain lines or JSON otherwise."""

from __future__ import annotations

import datetime as dt
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import click

from meltano_dagster.cli.progress import LiveProgress
from meltano_dagster.cli.tables import table
from meltano_dagster.processes.escapes import colours_only, plain
from meltano_dagster.processes.masking import Masker
from meltano_dagster.project.project_settings import LOG_LEVELS
from meltano_dagster.runtime.events import Event, LoadEnded, Notice, Output, Progress
from meltano_dagster.runtime.logs import prefixed
from meltano_dagster.singer.exact_json import dump_json

_COLOURS = {"debug": "blue", "info": "green", "warning": "yellow", "error": "red"}
_LONGEST_BOOKMARK = 100


class Reporter:
    def __init__(self) -> None:
        self._level, self._format = "info", "colored"
        self._loads: list[LoadEnded] = []
        self._progress = LiveProgress()

    def configure(self, level: str | None, log_format: str | None) -> None:
        self._level, self._format = level or self._level, log_format or self._format

    def show(self, event: Event) -> None:
        match event:
            case Output(plugin, text):
                self._log("info", text, plugin)
            case Notice(level, text):
                self._log(level, text)
            case Progress(label, rows) if self._is_fancy and self._shows("info"):
                self._progress.update(label, rows)
            case LoadEnded():
                self._loads.append(event)
                self._progress.end(event.label)

    def fail(self, text: str) -> None:
        if self._is_for_programs:
            self._write_records("error", [{"event": plain(text)}])
        else:
            self._write(f"{click.style('Error:', fg='red', bold=True)} {text}\n")

    def summarize(self, masker: Masker) -> None:
        """End with each stream's rows and bookmark."""
        loads, self._loads = self._loads, []
        self._progress.close()
        for load in loads if self._shows("info") else ():
            outcome = "Loaded" if load.succeeded else "Did not finish"
            title = f"{outcome} {load.label} in {load.seconds:.1f} s"
            streams = [
                {"stream": s.name, "rows": s.rows, "bookmark": masker.mask_values(s.bookmark)}
                for s in load.streams.values()
            ]
            if self._is_for_programs:
                record = {"event": title, "state_id": load.state_id, "streams": streams}
                self._write_records("info", [record])
            else:
                rows = [[s["stream"], _count(s["rows"]), _brief(s["bookmark"])] for s in streams]
                self._write(table(["Stream", "Rows", "Bookmark"], rows, title=title) + "\n")

    @property
    def _is_for_programs(self) -> bool:
        return self._format in ("json", "key_value")

    @property
    def _is_fancy(self) -> bool:
        wants_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return self._format == "colored" and not wants_plain and sys.stderr.isatty()

    def _shows(self, level: str) -> bool:
        return LOG_LEVELS.index(level) >= LOG_LEVELS.index(self._level)

    def _log(self, level: str, text: str, plugin: str | None = None) -> None:
        if not self._shows(level):
            return
        if self._is_for_programs:
            lines = plain(text).removesuffix("\n").split("\n") if plugin else [plain(text)]
            source = {"name": plugin} if plugin else {}
            self._write_records(level, [{"event": line, **source} for line in lines])
            return
        label = plugin or level
        if self._is_fancy:
            label = click.style(label, fg="cyan" if plugin else _COLOURS[level])
        now = dt.datetime.now(dt.timezone.utc).astimezone().strftime("%H:%M:%S")
        self._write(prefixed("" if self._format == "plain" else f"{now} {label} | ", text))

    def _write_records(self, level: str, records: list[dict[str, Any]]) -> None:
        common = {"timestamp": dt.datetime.now(dt.timezone.utc).isoformat(), "level": level}
        render = json.dumps if self._format == "json" else _key_values
        self._write("".join(f"{render({**common, **record})}\n" for record in records))

    def _write(self, text: str) -> None:
        """A display that has gone, such as a closed pipe or terminal, does not stop a load."""
        # The reset ends any colour that a plugin left on.
        text = f"{colours_only(text)}\x1b[0m" if self._is_fancy else plain(text)
        try:
            if self._progress.is_shown:
                self._progress.write_above(text)
            else:
                sys.stderr.write(text)
                sys.stderr.flush()
        except OSError:
            # What is still buffered would fail again, and change the exit code, when Python ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _key_values(record: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value!r}" for key, value in record.items())


def _count(rows: int | None) -> str:
    return "in batches" if rows is None else f"{rows:,}"


def _brief(bookmark: Any) -> str:
    text = "" if bookmark in (None, {}) else dump_json(bookmark)
    return text if len(text) <= _LONGEST_BOOKMARK else f"{text[: _LONGEST_BOOKMARK - 3]}..."
