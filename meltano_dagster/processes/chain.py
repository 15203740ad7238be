"""A chain of processes, each one's output piped into the next, which stops in order.

Every byte passes through here. That is how records are counted, why half a line never reaches a
loader, and why no process dies of a broken pipe and is blamed for another's failure.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct, field

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.masking.escapes import plain
from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.cancellation import POLL_SECONDS, Cancellation
from meltano_dagster.processes.guard import Command, Guard, signal_group
from meltano_dagster.processes.pipes import DataOutlet, Inlet, Outlet, TextOutlet, transfer

KILL_AFTER_SECONDS = 3.0
_LINGER_SECONDS = 2.0
_TAIL_LINES = 15
_TAIL_LINE_LENGTH = 500
_EXIT_POLL_SECONDS = 0.002
_GATHER_SECONDS = 0.005
_SMALL_BLOCK_BYTES = 48 * 1024
_TRICKLE_STEPS = 16

OnBlock = Callable[[bytes], None]


class Link:
    """One process of a chain, with its pipes.

    `deliver` gets the process's standard output. Without it, that is logged like its stderr.
    """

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
        self.awaited_seconds = 0.0
        """For how long it was the one that the chain was waiting for."""
        self.cpu_seconds = 0.0
        self.peak_bytes = 0
        self._sampled_at = -math.inf
        self._own_bytes = 0
        """What had been written to its output when it ended."""
        self._command = command
        self._masker = masker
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

    def log_data(self, text: str) -> None:
        """Log what it wrote as data, but is none. Its last lines are cut, so this masks first."""
        self.log(self._masker.mask(text))

    def stop_within(self, seconds: float) -> None:
        """Send SIGTERM after so long, and SIGKILL a little later, unless it has ended by then."""
        self._terminate_at = min(self._terminate_at, time.monotonic() + seconds)
        self._kill_at = min(self._kill_at, self._terminate_at + KILL_AFTER_SECONDS)

    def kill(self) -> None:
        """End it with no chance to tidy up: on SIGTERM, a loader may commit what it has."""
        self._kill_at = min(self._kill_at, time.monotonic())
        self.signal_if_due()

    def has_just_ended(self) -> bool:
        process, now = self._process, time.monotonic()
        if process is None or self.exit_code is not None:
            return False
        if now - self._sampled_at >= POLL_SECONDS:
            self._sampled_at = now
            self.peak_bytes = max(self.peak_bytes, _peak_bytes(process.pid))
        try:
            pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        except ChildProcessError:  # SIGCHLD is ignored, so the system has kept nothing of it.
            self.exit_code = process.wait()
        else:
            if not pid:
                return False
            self.exit_code = process.returncode = os.waitstatus_to_exitcode(status)
            self.cpu_seconds = usage.ru_utime + usage.ru_stime
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            if peak > _peak_bytes("self"):  # Linux starts a child's count at its parent's size.
                self.peak_bytes = peak
        self._ended_at = now
        if self.stdout.is_open:
            self._own_bytes = self.stdout.bytes_read + self.stdout.unread_bytes()
        return True

    def signal_if_due(self) -> None:
        """Send the signal that is due, even once it has ended: a wrapper's group outlives it."""
        now = time.monotonic()
        if now >= self._kill_at:
            self._signal(signal.SIGKILL)
        elif now >= self._terminate_at and not self.was_signalled:
            self._signal(signal.SIGTERM)

    def give_up_on_descendants(self, patience: float, *, is_held_back: bool) -> None:
        """Stop waiting for pipes that a child of the ended process keeps open.

        One that seems to be sending its data may be silent for `patience` seconds. Then this
        raises, since what the next process got may not be whole.
        """
        now = time.monotonic()
        if now > self._kill_at + _LINGER_SECONDS and not is_held_back:
            quiet_since = -math.inf
        elif is_held_back or self.stdout.is_ready:
            return
        else:
            # Data may still come through a child, such as `tee`; chatter must not hold us up.
            is_data = isinstance(self.stdout, DataOutlet)
            quiet_since = max(self._ended_at, self.stdout.last_read if is_data else 0.0)
        if self.exit_code is None or now <= quiet_since + _LINGER_SECONDS:
            return
        is_unfinished = self._kill_at == math.inf and self._may_send_more()
        if is_unfinished and now <= quiet_since + patience:
            return
        if is_unfinished:
            raise PluginFailedError(
                f"'{self.name}' ended, but left a process that may have had more to send, and "
                "that then fell silent.",
                "Have its script `wait` for that process. If it is not to send data, start it "
                "with `>/dev/null`.",
                code="unfinished-plugin",
            )
        self.was_cut_off |= self.stdout.is_open and isinstance(self.stdout, DataOutlet)
        for outlet in (self.stdout, self.stderr):
            if outlet.is_open and outlet.unread_bytes():
                outlet.read()
            outlet.finish()

    def _may_send_more(self) -> bool:
        """Whether data for the next process could still come from one that this has left.

        It cannot if this wrote whole lines before it ended, none has come since, and what is left
        passes nothing on, as with a tunnel.
        """
        output = self.stdout
        if not (isinstance(output, DataOutlet) and output.feeds and output.is_open):
            return False
        is_whole = 0 < output.bytes_read == self._own_bytes and not output.rest
        return not is_whole or output.is_written_by_a_filter(other_than=self.inlet)

    def release(self, *, keep_descendants: bool) -> None:
        process, self._process = self._process, None
        if process:
            self._guard.release(process, keep_descendants=keep_descendants and self.exit_code == 0)

    def close(self) -> None:
        self.release(keep_descendants=False)
        for pipe in filter(None, [self.inlet, self.stdout, self.stderr]):
            pipe.close()

    @property
    def ending(self) -> str:
        """How it failed, in words that follow its name."""
        code = self.exit_code or 0
        if code == 0:
            return "exited before it had read all of its input"
        if code > 0:
            return f"failed with exit code {code}"
        return f"was killed by {_signal_name(-code)}"

    def failure(self) -> PluginFailedError:
        code = self.exit_code or 0
        lines = "".join(f"\n    {line.rstrip()}" for line in self._tail)
        return PluginFailedError(
            f"'{self.name}' {self.ending}.{' Its last lines:' if lines else ''}{lines}",
            exit_code=128 - code if code < 0 else code or 1,
        )

    def _signal(self, number: int) -> None:
        if self._process:
            self.was_signalled = True
            signal_group(self._process, number)


def _signal_name(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{name}, perhaps for lack of memory" if number == signal.SIGKILL else name


def _peak_bytes(process: int | str) -> int:
    """The most memory that a living process has held, or 0 where /proc does not say."""
    try:
        status = Path(f"/proc/{process}/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split(maxsplit=1)[0]) * 1024
    except (OSError, IndexError):
        return 0


class Relay(Struct, frozen=True):
    """What stands between two commands, and decides what the second gets of the first's output.

    Each function gives the blocks to pass on. Once one has raised, nothing more passes.
    """

    passed: Callable[[bytes], Iterable[bytes]]
    """Called with each block of whole lines."""
    rest: Callable[[], Iterable[bytes]] = tuple
    """Called before the second command's input is closed, if nothing has failed."""


class Chain(Struct, dict=True):
    """Commands that run together, each reading the output of the one before.

    Callbacks run in the caller's thread. If one raises, the chain stops and raises that.
    """

    commands: Sequence[Command]
    guard: Guard
    masker: Masker
    cancellation: Cancellation
    log: Callable[[str, str], None]
    """Gets a command's name and masked text that it printed."""
    output: OnBlock | None = None
    """Gets the last command's standard output, in whole lines. Without it, that is logged."""
    relays: Mapping[int, Relay] = field(default_factory=dict)
    """By a command's index: what its standard output goes through, to the next or to nowhere."""
    tick: Callable[[], None] = lambda: None
    warn: Callable[[str], None] = lambda _: None
    flush_seconds: float = 0.0
    """How long the commands after one that stopped have to finish what they were sent."""
    keep_descendants: bool = False
    """Leave what a successful command started, such as a tunnel, until the guard ends it."""
    all_or_nothing: bool = False
    """Kill the last command, rather than let it see the end of an input that is not whole."""
    stall_seconds: float | None = None
    """Fail if no command has written, logged or read anything for so long."""
    links: list[Link] = field(default_factory=list)
    failed: Link | None = None
    """The first to fail by itself."""
    was_aborted: bool = False
    """Whether the last command was killed for the sake of `all_or_nothing`."""

    @property
    def awaited(self) -> str:
        """The name of the command that it is now waiting for."""
        return self.links[self._awaited()].name

    def run(self) -> None:
        self.cancellation.raise_if_requested()
        self._error: Exception | None = None
        self._finished_relays: set[int] = set()
        self._stopped_through = 0
        self._last_guard = self.guard
        self._stepped_at = self._moved_at = time.monotonic()
        self._backlog: list[int] = []
        self._relayed = self._small_steps = 0
        with ExitStack() as exits:
            try:
                self._start(exits)
                while not self._step():
                    pass
            finally:
                for link in self.links:
                    link.close()
        self._warn_of_loose_ends()
        if self.failed:
            raise self.failed.failure()
        if self._error:
            raise self._error

    def _start(self, exits: ExitStack) -> None:
        last = len(self.commands) - 1
        for index, command in enumerate(self.commands):
            is_relayed = index < last or index in self.relays
            deliver = partial(self._relay, index) if is_relayed else self.output
            inlet = Inlet() if index else None
            self.links.append(Link(command, self.masker, self.log, deliver, inlet))
        for index, link in enumerate(self.links):
            if isinstance(link.stdout, DataOutlet):
                link.stdout.feeds = self._inlet_after(index)
        if self.all_or_nothing and (inlet := self.links[last].inlet):
            self._last_guard = exits.enter_context(Guard(holding=inlet.writer))
        # The tap goes last, so that it reads nothing from its source if another cannot start.
        self.links[last].start(self._last_guard)
        for link in reversed(self.links[:last]):
            link.start(self.guard)

    def _step(self) -> bool:
        """Move data, notice what has ended, and tell whether all has."""
        self._let_a_trickle_gather()
        outlets: list[Outlet] = []
        for index, link in enumerate(self.links):
            outlets += [link.stderr] if self._is_held_back(index) else [link.stdout, link.stderr]
        inlets = [link.inlet for link in self.links if link.inlet and link.inlet.pending]
        timeout = _EXIT_POLL_SECONDS if any(map(_is_about_to_end, self.links)) else POLL_SECONDS
        awaited = self.links[self._awaited()]
        self._stopping_on_error(
            transfer, [outlet for outlet in outlets if outlet.is_open], inlets, timeout
        )
        before, self._stepped_at = self._stepped_at, time.monotonic()
        awaited.awaited_seconds += self._stepped_at - before
        # Before exits are looked at: a signal to a whole container reaches plugins and us alike.
        self._stopping_on_error(self.cancellation.raise_if_requested)
        self._stopping_on_error(self.tick)
        if self.stall_seconds and not self._is_failing:
            self._stop_if_stalled(self.stall_seconds)
        for index, link in enumerate(self.links):
            if link.has_just_ended():
                self._ended(index)
            link.signal_if_due()
            self._stopping_on_error(self._pass_on_the_end, index)
            if link.is_drained:
                link.release(keep_descendants=self.keep_descendants)
        return all(link.is_drained for link in self.links)

    def _let_a_trickle_gather(self) -> None:
        """Pause for a tap that writes each record apart: waking for each would cost a core."""
        relayed, self._relayed = self._relayed, 0
        if relayed:
            self._small_steps = self._small_steps + 1 if relayed < _SMALL_BLOCK_BYTES else 0
            if self._small_steps > _TRICKLE_STEPS:
                time.sleep(_GATHER_SECONDS)

    def _relay(self, index: int, block: bytes) -> None:
        self._relayed += len(block)
        relay = self.relays.get(index)
        self._offer(index, lambda: relay.passed(block) if relay else [block])

    def _offer(self, index: int, blocks: Callable[[], Iterable[bytes]]) -> None:
        inlet = self._inlet_after(index)
        if (inlet and inlet.abandoned) or index in self._finished_relays:
            return
        try:
            for block in blocks():
                if inlet:
                    inlet.offer(block)
        except Exception:
            self._finished_relays.add(index)  # Nothing after what was refused may pass either.
            raise

    def _ended(self, index: int) -> None:
        link = self.links[index]
        inlet = link.inlet
        left_input = inlet is not None and (inlet.writer >= 0 or inlet.unread_bytes() > 0)
        if inlet:
            inlet.abandon()
        if (link.exit_code != 0 or left_input) and not link.was_signalled:
            if not self._is_failing:
                self.failed = link
            self._stop(through=index)

    def _pass_on_the_end(self, index: int) -> None:
        """Once a process has ended and its output has gone on, close the next one's input."""
        link, inlet = self.links[index], self._inlet_after(index)
        if link.exit_code is None:
            return
        link.give_up_on_descendants(self.flush_seconds, is_held_back=self._is_held_back(index))
        if link.stdout.is_open:
            return
        # A last line with no newline goes to a process only if its writer ended well, and unasked.
        is_whole = not (link.exit_code or link.was_signalled)
        is_relayed = inlet is not None or index in self.relays
        if isinstance(link.stdout, DataOutlet) and (is_whole or not is_relayed):
            link.stdout.deliver_rest()
        if (relay := self.relays.get(index)) and not self._is_failing:
            self._offer(index, relay.rest)
            self._finished_relays.add(index)
        is_last = inlet is self.links[-1].inlet
        if inlet and not inlet.pending and not (is_last and self.was_aborted):
            inlet.close_writer()
            if is_last:
                self._last_guard.let_go()

    def _awaited(self) -> int:
        """The last command that is behind with its input, or else the first that still runs."""
        links = list(enumerate(self.links))
        behind = [index for index, link in links if link.inlet and link.inlet.pending]
        return behind[-1] if behind else next((i for i, link in links if not link.is_drained), 0)

    def _stop_if_stalled(self, seconds: float) -> None:
        inlets = [link.inlet for link in self.links if link.inlet]
        backlog = [inlet.pending + inlet.unread_bytes() for inlet in inlets]
        if backlog != self._backlog:
            self._backlog, self._moved_at = backlog, self._stepped_at
        outlets = [outlet for link in self.links for outlet in (link.stdout, link.stderr)]
        moved_at = max(self._moved_at, *(outlet.last_read for outlet in outlets))
        if self._stepped_at - moved_at >= seconds:
            index = self._awaited()
            self._error = PluginFailedError(
                f"The run stalled: nothing moved or was logged for {seconds:g} s, while it waited "
                f"for '{self.links[index].name}'.",
                "If such a silence is usual, raise the annotation `stall_seconds`.",
                code="stalled",
            )
            self._stop(through=index)

    def _warn_of_loose_ends(self) -> None:
        for index, link in enumerate(self.links):
            if link.was_cut_off and not self._is_failing:
                self.warn(
                    f"'{link.name}' ended, but left a process that held its output open and "
                    "sent nothing more, so the run went on without it."
                )
            elif link.was_signalled and index > self._stopped_through:
                self.warn(
                    f"'{link.name}' did not finish within `flush_seconds` "
                    f"({self.flush_seconds:g}), so it was stopped."
                )

    def _stopping_on_error(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001  (Raised again once the processes have ended.)
            if not self._is_failing:
                self._error = error
            self._stop(through=0)

    @property
    def _is_failing(self) -> bool:
        return bool(self._error or self.failed)

    def _stop(self, through: int) -> None:
        last = self.links[-1]
        # One that has had the whole of its input is better left to finish its commit.
        if self.all_or_nothing and last.inlet and last.inlet.writer >= 0:
            self.was_aborted, through = True, len(self.links) - 1
            last.inlet.abandon()
            last.kill()
        self._stopped_through = max(self._stopped_through, through)
        for index, link in enumerate(self.links):
            link.stop_within(0 if index <= through else self.flush_seconds)

    def _is_held_back(self, index: int) -> bool:
        """Whether the next process is behind. Reading no further is what keeps memory flat."""
        inlet = self._inlet_after(index)
        return inlet is not None and inlet.is_full

    def _inlet_after(self, index: int) -> Inlet | None:
        return self.links[index + 1].inlet if index + 1 < len(self.links) else None


def _is_about_to_end(link: Link) -> bool:
    """Whether its pipes have just closed, which they do a moment before it can be waited for."""
    has_just_closed = not link.stderr.is_open and time.monotonic() - link.stderr.last_read < 1
    return link.exit_code is None and has_just_closed
