"""One process of a chain: its pipes, its end, and what it said last."""

from __future__ import annotations

import math
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.processes.escapes import plain
from meltano_dagster.processes.guard import Command, Guard, signal_group
from meltano_dagster.processes.masking import Masker
from meltano_dagster.processes.pipes import DataOutlet, Inlet, Outlet, TextOutlet

KILL_AFTER_SECONDS = 3.0
_LINGER_SECONDS = 2.0
_TAIL_LINES = 15
_TAIL_LINE_LENGTH = 500


class Stage:
    """`deliver` gets the process's standard output; without it, that is logged like its stderr."""

    def __init__(
        self,
        command: Command,
        masker: Masker,
        log: Callable[[str, str], None],
        deliver: Callable[[bytes], None] | None,
        inlet: Inlet | None,
    ) -> None:
        self.name = command.name
        self.inlet = inlet
        self.stderr = TextOutlet(masker, self.log)
        self.stdout: Outlet = (
            DataOutlet(self.name, deliver) if deliver else TextOutlet(masker, self.log)
        )
        self.exit_code: int | None = None
        self.was_signalled = False
        self.was_cut_off = False
        """Whether we stopped waiting for a descendant that could still have sent data."""
        self._command = command
        self._log = log
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._process: subprocess.Popen[bytes] | None = None
        self._terminate_at = self._kill_at = self._ended_at = math.inf

    @property
    def is_drained(self) -> bool:
        return self.exit_code is not None and not (self.stdout.is_open or self.stderr.is_open)

    def start(self, guard: Guard) -> None:
        self._guard = guard
        self._process = guard.start(
            self._command,
            stdin=self.inlet.reader if self.inlet else subprocess.DEVNULL,
            stdout=self.stdout.writer,
            stderr=self.stderr.writer,
        )
        self.stdout.close_writer()
        self.stderr.close_writer()

    def log(self, text: str) -> None:
        lines = list(filter(str.strip, text.split("\n")))[-_TAIL_LINES:]
        self._tail.extend(plain(line)[:_TAIL_LINE_LENGTH] for line in lines)
        self._log(self.name, text)

    def stop_within(self, seconds: float) -> None:
        """Send SIGTERM after so long, and SIGKILL a little later, unless it has ended by then."""
        self._terminate_at = min(self._terminate_at, time.monotonic() + seconds)
        self._kill_at = min(self._kill_at, self._terminate_at + KILL_AFTER_SECONDS)

    def has_just_ended(self) -> bool:
        if self._process is None or self.exit_code is not None:
            return False
        self.exit_code = self._process.poll()
        if self.exit_code is not None:
            self._ended_at = time.monotonic()
        return self.exit_code is not None

    def signal_if_due(self) -> None:
        """Its group outlives it if it was only a wrapper, so this goes on after it has ended."""
        now = time.monotonic()
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        elif now >= self._terminate_at and not self.was_signalled:
            self._signal(signal.SIGTERM)

    def give_up_on_descendants(self, *, is_held_back: bool) -> None:
        """A process may leave a child that keeps its pipes open, and so never closes them."""
        now = time.monotonic()
        if now > self._kill_at + _LINGER_SECONDS and not is_held_back:
            quiet_since = -math.inf
        elif is_held_back or (self.stdout.is_open and self.stdout.unread_bytes()):
            return
        else:
            # Data may still come through a child, such as `tee`; chatter must not hold us up.
            is_data = isinstance(self.stdout, DataOutlet)
            quiet_since = max(self._ended_at, self.stdout.last_read if is_data else 0.0)
        if self.exit_code is not None and now > quiet_since + _LINGER_SECONDS:
            self.was_cut_off |= self.stdout.is_open and isinstance(self.stdout, DataOutlet)
            for outlet in (self.stdout, self.stderr):
                if outlet.is_open and outlet.unread_bytes():
                    outlet.read()
                outlet.finish()

    def release(self, *, keep_descendants: bool) -> None:
        process, self._process = self._process, None
        if process:
            self._guard.release(process, keep_descendants=keep_descendants and self.exit_code == 0)

    def close(self) -> None:
        self.release(keep_descendants=False)
        for pipe in filter(None, [self.inlet, self.stdout, self.stderr]):
            pipe.close()

    def failure(self) -> PluginFailedError:
        code = self.exit_code or 0
        if code == 0:
            how = "exited before it had read all of its input"
        elif code > 0:
            how = f"failed with exit code {code}"
        else:
            how = f"was killed by {_signal_name(-code)}"
        lines = "".join(f"\n    {line.rstrip()}" for line in self._tail)
        return PluginFailedError(
            f"'{self.name}' {how}.{' Its last lines:' if lines else ''}{lines}",
            exit_code=128 - code if code < 0 else code or 1,
        )

    def _signal(self, number: int) -> None:
        if self._process:
            self.was_signalled = True
            signal_group(self._process, number)


def _signal_name(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{name}, perhaps for lack of memory" if number == signal.SIGKILL else name
