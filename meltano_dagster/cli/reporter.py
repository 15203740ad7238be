"""The display of a run on standard error: live on a terminal, else in plain lines or JSON."""

from __future__ import annotations

import datetime as dt
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins
from msgspec.structs import asdict

from meltano_dagster.cli.tables import table
from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.masking.escapes import colours_only, plain
from meltano_dagster.project.setting import LOG_LEVELS
from meltano_dagster.runtime.events import Event, LoadEnded, Notice, Output, Progress, StreamResult
from meltano_dagster.runtime.logs import prefixed
from meltano_dagster.singer.exact_json import dump_json

if TYPE_CHECKING:
    from rich.live import Live

_COLOURS = {"debug": "blue", "info": "green", "warning": "yellow", "error": "red"}
_LONGEST_BOOKMARK = 100
_MOST_STREAMS = 12


class Reporter:
    """The command line's listener: it shows a run's events, and at the end a summary."""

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
            case Notice(level) if self._is_for_programs and self._shows(level):
                self._write_records(level, [_notice_record(event)])
            case Notice(level):
                self._log(level, str(event))
            case Progress() if self._is_fancy and self._shows("info"):
                self._progress.update(event)
            case LoadEnded():
                self._loads.append(event)
                self._progress.end(event.label)

    def fail(self, error: MeltanoDagsterError) -> None:
        if self._is_for_programs:
            notices = (Notice.of("error", problem) for problem in error.problems)
            self._write_records("error", list(map(_notice_record, notices)))
        else:
            label = click.style("Error:", fg="red", bold=True)
            self._write(f"{label} {Notice.of('error', error.problem)}\n")

    def summarize(self) -> None:
        """End with each stream's rows and bookmark, what is amiss, and where the time went."""
        loads, self._loads = self._loads, []
        self._progress.close()
        for load in loads if self._shows("info") else ():
            outcome = "Loaded" if load.succeeded else "Did not finish"
            title = f"{outcome} {load.label} in {load.seconds:.1f} s"
            if self._is_for_programs:
                self._write_records("info", [{"event": title, **_summary_record(load)}])
            else:
                results = load.streams.values()
                rows = [[s.name, _count(s.rows), _brief(s.bookmark)] for s in results]
                lines = [table(["Stream", "Rows", "Bookmark"], rows, title=title), *_remarks(load)]
                self._write("\n  ".join(lines) + "\n")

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
            lines = plain(text).removesuffix("\n").split("\n")
            self._write_records(level, [{"event": line, "name": plugin} for line in lines])
            return
        label = plugin or level
        if self._is_fancy:
            label = click.style(label, fg="cyan" if plugin else _COLOURS[level])
        now = dt.datetime.now(dt.timezone.utc).astimezone().strftime("%H:%M:%S")
        self._write(prefixed("" if self._format == "plain" else f"{now} {label} | ", text))

    def _write_records(self, level: str, records: list[dict[str, Any]]) -> None:
        common = {"timestamp": dt.datetime.now(dt.timezone.utc).isoformat(), "level": level}
        render = dump_json if self._format == "json" else _key_values
        self._write("".join(f"{render({**common, **record})}\n" for record in records))

    def _write(self, text: str) -> None:
        """Write to standard error. A closed pipe or terminal does not stop a load."""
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


def _notice_record(notice: Notice) -> dict[str, Any]:
    code = {"code": notice.code} if notice.code else {}
    return {"event": plain(notice.text), **code}


def _summary_record(load: LoadEnded) -> dict[str, Any]:
    streams = [
        {
            "stream": each.name,
            "rows": each.rows,
            "bookmark": each.bookmark,
            "seconds": round(each.seconds or 0.0, 3),
            "bytes": each.bytes,
            "requests": each.requests,
            "loaded": (load.succeeded and not each.is_silent) or each.has_landed,
            "silent": each.is_silent,
            "direct_copy": each.is_direct,
            "why_not_direct": each.why_not_direct,
            "verification": each.verification and asdict(each.verification),
        }
        for each in load.streams.values()
    ]
    return {
        "state_id": load.state_id,
        "streams": streams,
        "drift": {name: list(changes) for name, changes in load.drift.items() if changes},
        "timing": load.timing and to_builtins(load.timing),
    }


def _remarks(load: LoadEnded) -> Iterator[str]:
    """The lines under a load's table."""
    results = load.streams.values()
    if landed := [each.name for each in results if each.has_landed]:
        yield f"Loaded in full before it stopped: {_listed(landed)}."
    if silent := [each.name for each in results if each.is_silent]:
        yield f"The extractor sent nothing, not even a schema, of: {_listed(silent)}."
    yield from _paths(results)
    yield from _verifications(load)
    for cause, by_loader in (("Changed at the source", False), ("Altered by the loader", True)):
        for name, changes in load.changes(by_loader=by_loader).items():
            yield from (f"{cause}, in {name}: {change}" for change in changes)
    if load.timing:
        yield str(load.timing)


def _verifications(load: LoadEnded) -> Iterator[str]:
    """A line for the streams that were checked alike, and for those not verified for one reason."""
    verified, reasons, left_out = dict[str | None, list[str]](), dict[str, list[str]](), []
    for each in load.streams.values():
        found = each.verification
        if found and found.is_verified:
            about = "about " if found.is_estimate else ""
            held = "" if found.row_count is None else f" ({about}{found.row_count:,} rows)"
            verified.setdefault(found.checked, []).append(f"{found.table or each.name}{held}")
            left_out += [f"{each.name}.{column}" for column in found.left_out]
        elif found:
            reasons.setdefault((found.reason or "").rstrip("."), []).append(each.name)
    for checked, tables in verified.items():
        extent = f" Checked: {checked}." if checked else ""
        yield f"Verified in the destination: {_listed(tables)}.{extent}"
    if left_out:
        yield f"Columns not compared: {_listed(left_out)}."
    for reason, names in reasons.items():
        yield f"Not verified: {_listed(names)}{f' ({reason})' if reason else ''}."


def _paths(results: Collection[StreamResult]) -> Iterator[str]:
    if direct := [each.name for each in results if each.is_direct]:
        yield f"Copied directly: {_listed(direct)}."
    by_reason: dict[str, list[str]] = {}
    for each in results:
        if each.why_not_direct:
            by_reason.setdefault(each.why_not_direct, []).append(each.name)
    for reason, names in by_reason.items():
        yield f"Through the plugins: {_listed(names)} ({reason})."


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_STREAMS:,} more" if len(names) > _MOST_STREAMS else ""
    return ", ".join(names[:_MOST_STREAMS]) + more


def _key_values(record: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value!r}" for key, value in record.items())


def _count(rows: int | None) -> str:
    return "in batches" if rows is None else f"{rows:,}"


def _brief(bookmark: Any) -> str:
    text = "" if bookmark in (None, {}) else dump_json(bookmark)
    return text if len(text) <= _LONGEST_BOOKMARK else f"{text[: _LONGEST_BOOKMARK - 3]}..."


class LiveProgress:
    """The lines at the foot of a terminal that show how far each running load has come."""

    def __init__(self) -> None:
        self._running: dict[str, Progress] = {}
        self._live: Live | None = None

    @property
    def is_shown(self) -> bool:
        return self._live is not None

    def update(self, progress: Progress) -> None:
        self._running[progress.label] = progress
        self._draw()

    def end(self, label: str) -> None:
        self._running.pop(label, None)
        if self._running:
            self._draw()
        else:
            self.close()

    def close(self) -> None:
        self._running.clear()
        live, self._live = self._live, None
        if live:
            with suppress(OSError):
                live.stop()

    def write_above(self, text: str) -> None:
        """Print text above the progress, as it is: laying out a flood would hold up the records."""
        from rich.segment import Segment, Segments

        assert self._live is not None
        self._live.console.print(Segments([Segment(text)]), crop=False)

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        if self._live is None:
            self._spinner = Spinner("dots")
            console = Console(stderr=True)
            self._live = Live(self._spinner, console=console, transient=True, redirect_stderr=False)
            self._live.start()
            console.show_cursor()  # If we are killed, nobody would restore it.
        lines = []
        for label, progress in sorted(self._running.items()):
            waiting = f", waiting for '{progress.awaited}'" if progress.awaited else ""
            lines.append(f"{label}: {sum(progress.rows.values()):,} rows{waiting}")
            newest = sorted(list(progress.streams)[-_MOST_STREAMS:])
            lines += [f"  {name}  {progress.streams[name]}" for name in newest]
        self._spinner.update(text=Text(plain("\n  ".join(lines))))
