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
from pathlib import Path

from msgspec import Struct, field

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.masking.escapes import plain
from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.cancellation import POLL_SECONDS, Cancellation
from meltano_dagster.processes.guard import Command, Guard, signal_group
from meltano_dagster.processes.pipes import (
    EXIT_POLL_SECONDS,
    DataOutlet,
    Inlet,
    Outlet,
    TextOutlet,
    transfer,
)

_KILL_AFTER_SECONDS = 3.0
_LINGER_SECONDS = 2.0
_TAIL_LINES = 15
_TAIL_LINE_LENGTH = 500
_GATHER_SECONDS = 0.005
_SMALL_BLOCK_BYTES = 48 * 1024
_TRICKLE_STEPS = 16


class Relay(Struct, frozen=True):
    """What stands between two commands, and decides what the second gets of the first's output.

    Each function gives the blocks to pass on. Once one has raised, nothing more passes.
    """

    passed: Callable[[bytes], Iterable[bytes]] = lambda block: [block]
    """Called with each block of whole lines."""
    rest: Callable[[], Iterable[bytes]] = tuple
    """Called before the second command's input is closed, if nothing has failed."""


class _Trickle(Struct):
    """A tap that writes each record apart, for which waking each time would cost a core."""

    new_bytes: int = 0
    small_steps: int = 0

    def let_gather(self) -> None:
        new_bytes, self.new_bytes = self.new_bytes, 0
        if new_bytes:
            self.small_steps = self.small_steps + 1 if new_bytes < _SMALL_BLOCK_BYTES else 0
            if self.small_steps > _TRICKLE_STEPS:
                time.sleep(_GATHER_SECONDS)


class _Passage(Struct):
    """The way of a command's output: through a relay, to the next command or to nowhere."""

    relay: Relay
    inlet: Inlet | None
    trickle: _Trickle
    is_shut: bool = False

    def take(self, block: bytes) -> None:
        self.trickle.new_bytes += len(block)
        self._offer(lambda: self.relay.passed(block))

    def finish(self) -> None:
        self._offer(self.relay.rest)
        self.is_shut = True

    def _offer(self, blocks: Callable[[], Iterable[bytes]]) -> None:
        if self.is_shut or (self.inlet and self.inlet.abandoned):
            return
        try:
            for block in blocks():
                if self.inlet:
                    self.inlet.offer(block)
        except Exception:
            self.is_shut = True  # Nothing after what was refused may pass either.
            raise


class Link:
    """One process of a chain, with its pipes.

    Its standard output goes into `passage`, or else to `output`, or else is logged like its stderr.
    """

    def __init__(
        self,
        command: Command,
        guard: Guard,
        masker: Masker,
        log: Callable[[str, str], None],
        inlet: Inlet | None,
        passage: _Passage | None,
        output: Callable[[bytes], None] | None,
    ) -> None:
        self.name = command.name
        self.guard = guard
        self.inlet = inlet
        self.passage = passage
        self.feeds = passage.inlet if passage else None
        """The input of the next process."""
        deliver = passage.take if passage else output
        self.stdout = (
            DataOutlet(self.name, deliver, self.feeds) if deliver else TextOutlet(masker, self.log)
        )
        self.stderr = TextOutlet(masker, self.log)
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

    @property
    def is_about_to_end(self) -> bool:
        """Whether its pipes have just closed, which they do a moment before it can be reaped."""
        has_just_closed = not self.stderr.is_open and time.monotonic() - self.stderr.last_read < 1
        return self.exit_code is None and has_just_closed

    @property
    def is_behind(self) -> bool:
        return self.inlet is not None and self.inlet.pending > 0

    @property
    def is_held_back(self) -> bool:
        """Whether the next process is too far behind. Reading no further keeps memory flat."""
        return self.feeds is not None and self.feeds.is_full

    def start(self) -> None:
        self._process = self.guard.start(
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
        self._kill_at = min(self._kill_at, self._terminate_at + _KILL_AFTER_SECONDS)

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

    def give_up_on_descendants(self, patience: float) -> None:
        """Stop waiting for pipes that a child of the ended process keeps open.

        One that seems to be sending its data may be silent for `patience` seconds. Then this
        raises, since what the next process got may not be whole.
        """
        now, is_held_back = time.monotonic(), self.is_held_back
        if now > self._kill_at + _LINGER_SECONDS and not is_held_back:
            quiet_since = -math.inf
        elif is_held_back or self.stdout.is_ready:
            return
        else:
            # Data may still come through a child, such as `tee`; chatter must not hold us up.
            is_data = isinstance(self.stdout, DataOutlet)
            quiet_since = max(self._ended_at, self.stdout.last_read if is_data else 0.0)
        if now <= quiet_since + _LINGER_SECONDS:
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
        self.stdout.drain()
        self.stderr.drain()

    def deliver_last_line(self) -> None:
        """A line with no newline goes to a process only if its writer ended well, and unasked."""
        is_whole = not (self.exit_code or self.was_signalled)
        if isinstance(self.stdout, DataOutlet) and (is_whole or not self.passage):
            self.stdout.deliver_rest()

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
            self.guard.release(process, keep_descendants=keep_descendants and self.exit_code == 0)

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
        quote = f" Its last lines:{lines}" if lines else ""
        return PluginFailedError(
            f"'{self.name}' {self.ending}.{quote}",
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


class _Movement(Struct):
    """When data last moved between the processes of a chain, or one of them logged."""

    backlog: list[int] = field(default_factory=list)
    changed_at: float = -math.inf

    def still_seconds(self, links: Sequence[Link], now: float) -> float:
        inlets = [link.inlet for link in links if link.inlet]
        backlog = [inlet.pending + inlet.unread_bytes() for inlet in inlets]
        if backlog != self.backlog:
            self.backlog, self.changed_at = backlog, now
        reads = [outlet.last_read for link in links for outlet in (link.stdout, link.stderr)]
        return now - max(self.changed_at, *reads)


class Chain(Struct):
    """Commands that run together, each reading the output of the one before.

    Callbacks run in the caller's thread. If one raises, the chain stops and raises that.
    """

    commands: Sequence[Command]
    guard: Guard
    masker: Masker
    cancellation: Cancellation
    log: Callable[[str, str], None]
    """Gets a command's name and masked text that it printed."""
    output: Callable[[bytes], None] | None = None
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
    _error: Exception | None = None
    """What stopped it, if no command had failed by then."""
    _stopped_through: int = 0
    """The index of the last command that was given no time to finish."""
    _trickle: _Trickle = field(default_factory=_Trickle)
    _movement: _Movement = field(default_factory=_Movement)

    @property
    def awaited(self) -> str:
        """The name of the command that it is now waiting for."""
        return self._awaited().name

    def run(self) -> None:
        self.cancellation.raise_if_requested()
        stepped_at = time.monotonic()
        with ExitStack() as exits:
            try:
                self._start(exits)
                while not all(link.is_drained for link in self.links):
                    stepped_at = self._step(stepped_at)
            finally:
                for link in self.links:
                    link.close()
        self._warn_of_loose_ends()
        if self.failed:
            raise self.failed.failure()
        if self._error:
            raise self._error

    def _start(self, exits: ExitStack) -> None:
        inlet = None
        for index, command in enumerate(self.commands):
            feeds = Inlet() if index + 1 < len(self.commands) else None
            passage = None
            if feeds or index in self.relays:
                passage = _Passage(self.relays.get(index, Relay()), feeds, self._trickle)
            link = Link(command, self.guard, self.masker, self.log, inlet, passage, self.output)
            self.links.append(link)
            inlet = feeds
        last = self.links[-1]
        if self.all_or_nothing and last.inlet:
            last.guard = exits.enter_context(Guard(holding=last.inlet.writer))
        # The tap goes last, so that it reads nothing from its source if another cannot start.
        for link in reversed(self.links):
            link.start()

    def _step(self, stepped_at: float) -> float:
        """Move data, and notice what has ended. Return the time up to which waiting is counted."""
        self._trickle.let_gather()
        awaited = self._awaited()
        self._stopping_on_error(self._move_data)
        now = time.monotonic()
        awaited.awaited_seconds += now - stepped_at
        # Before exits are looked at: a signal to a whole container reaches plugins and us alike.
        self._stopping_on_error(self.cancellation.raise_if_requested)
        self._stopping_on_error(self.tick)
        self._stop_if_stalled(now)
        for link in self.links:
            if link.has_just_ended():
                self._ended(link)
            link.signal_if_due()
            if link.exit_code is not None:
                self._stopping_on_error(self._pass_on_the_end, link)
            if link.is_drained:
                link.release(keep_descendants=self.keep_descendants)
        return now

    def _move_data(self) -> None:
        outlets: list[Outlet] = []
        for link in self.links:
            outlets += [link.stderr] if link.is_held_back else [link.stdout, link.stderr]
        inlets = [link.inlet for link in self.links if link.inlet]
        is_ending = any(link.is_about_to_end for link in self.links)
        transfer(outlets, inlets, EXIT_POLL_SECONDS if is_ending else POLL_SECONDS)

    def _ended(self, link: Link) -> None:
        inlet = link.inlet
        left_input = inlet is not None and (inlet.is_open or inlet.unread_bytes() > 0)
        if inlet:
            inlet.abandon()
        if (link.exit_code != 0 or left_input) and not link.was_signalled:
            if not self._is_failing:
                self.failed = link
            self._stop(through=link)

    def _pass_on_the_end(self, link: Link) -> None:
        """Once an ended process's output has gone on, close the next one's input."""
        link.give_up_on_descendants(self.flush_seconds)
        if link.stdout.is_open:
            return
        link.deliver_last_line()
        if link.passage and not self._is_failing:
            link.passage.finish()
        inlet, last = link.feeds, self.links[-1]
        if inlet is None or inlet.pending:
            return
        if inlet is not last.inlet:
            inlet.close_writer()
        elif not self.was_aborted:
            inlet.close_writer()
            last.guard.let_go()

    def _awaited(self) -> Link:
        """The last command that is behind with its input, or else the first that still runs."""
        if behind := [link for link in self.links if link.is_behind]:
            return behind[-1]
        return next((link for link in self.links if not link.is_drained), self.links[0])

    def _stop_if_stalled(self, now: float) -> None:
        if not self.stall_seconds or self._is_failing:
            return
        if self._movement.still_seconds(self.links, now) >= self.stall_seconds:
            awaited = self._awaited()
            self._error = PluginFailedError(
                f"The run stalled: nothing moved or was logged for {self.stall_seconds:g} s, "
                f"while it waited for '{awaited.name}'.",
                "If such a silence is usual, raise the annotation `stall_seconds`.",
                code="stalled",
            )
            self._stop(through=awaited)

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
            self._stop(through=self.links[0])

    @property
    def _is_failing(self) -> bool:
        return bool(self._error or self.failed)

    def _stop(self, through: Link) -> None:
        """Stop the commands up to this one now, and give those after it time to finish."""
        last = self.links[-1]
        # One that has had the whole of its input is better left to finish its commit.
        if self.all_or_nothing and last.inlet and last.inlet.is_open:
            self.was_aborted, through = True, last
            last.inlet.abandon()
            last.kill()
        self._stopped_through = max(self._stopped_through, self.links.index(through))
        for index, link in enumerate(self.links):
            link.stop_within(0 if index <= self._stopped_through else self.flush_seconds)
