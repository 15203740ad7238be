"""The rows of running loads, counted live at the foot of a terminal. rich is slow to import."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from meltano_dagster.processes.escapes import plain

if TYPE_CHECKING:
    from rich.live import Live

_MOST_STREAMS = 12


class LiveProgress:
    def __init__(self) -> None:
        self._running: dict[str, Mapping[str, int]] = {}
        self._live: Live | None = None

    @property
    def is_shown(self) -> bool:
        return self._live is not None

    def update(self, label: str, rows: Mapping[str, int]) -> None:
        self._running[label] = rows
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
        """As it is: having rich lay out a flood of lines would hold up the records."""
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
        for label, rows in sorted(self._running.items()):
            lines.append(f"{label}: {sum(rows.values()):,} rows")
            newest = list(rows.items())[-_MOST_STREAMS:]
            lines += [f"  {stream}  {count:,}" for stream, count in newest]
        self._spinner.update(text=Text(plain("\n  ".join(lines))))
