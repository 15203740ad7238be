"""The pipes of child processes, read and written without ever blocking."""

from __future__ import annotations

import array
import codecs
import fcntl
import os
import select
import termios
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.masking.masker import Masker

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 2**30
EXIT_POLL_SECONDS = 0.002
# From 128 KiB on, the C library gets each block from the system anew, and that is slow.
_READ_BYTES = 120 * 1024
_QUEUE_BYTES = 12 * 2**20
_QUEUE_SECONDS = 2.0
_PAUSE_SECONDS = 0.03


class Pipe:
    """A pipe, either end of which can be closed more than once."""

    def __init__(self, *, large: bool = False) -> None:
        self.reader, self.writer = os.pipe()
        if large and hasattr(fcntl, "F_SETPIPE_SZ"):
            with suppress(OSError):  # The system may allow less.
                fcntl.fcntl(self.writer, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)

    def unread_bytes(self) -> int:
        count = array.array("i", [0])
        fcntl.ioctl(self.reader, termios.FIONREAD, count)
        return count[0]

    def close_reader(self) -> None:
        if self.reader >= 0:
            os.close(self.reader)
            self.reader = -1

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
            self.writer = -1

    def close(self) -> None:
        self.close_reader()
        self.close_writer()


class Outlet(Pipe):
    """A pipe that a child writes to. Call `read` only when it is ready."""

    def __init__(self, *, large: bool = False) -> None:
        super().__init__(large=large)
        self.last_read = time.monotonic()
        self.bytes_read = 0
        # Used again and again: new memory for each read costs more than the reading does.
        self._buffer = bytearray(_READ_BYTES)

    @property
    def is_open(self) -> bool:
        return self.reader >= 0

    @property
    def is_ready(self) -> bool:
        """Whether there is something to read, be it only the end."""
        if not self.is_open:
            return False
        poll = select.poll()
        poll.register(self.reader, select.POLLIN)
        return bool(poll.poll(0))

    def read(self) -> None:
        try:
            if size := os.readv(self.reader, [self._buffer]):
                self.bytes_read += size
                self._take(self._buffer, size)
            else:
                self.finish()
        finally:
            self.last_read = time.monotonic()  # The time that we took is no silence of the child's.

    def drain(self) -> None:
        """Take what is there, and wait for no more."""
        if self.is_open and self.unread_bytes():
            self.read()
        self.finish()

    def finish(self) -> None:
        self.close_reader()

    def _take(self, buffer: bytearray, size: int) -> None:
        raise NotImplementedError


class DataOutlet(Outlet):
    """An outlet that hands on blocks of whole lines. An unfinished last line waits in `rest`."""

    def __init__(
        self, name: str, deliver: Callable[[bytes], None], feeds: Inlet | None = None
    ) -> None:
        super().__init__(large=True)
        self.rest = bytearray()
        self.feeds = feeds
        """Where its blocks end up."""
        self._name = name
        self._deliver = deliver

    def read(self) -> None:
        """Take all that can go on, since each turn of the chain's loop costs as much as a block."""
        for _ in range(max(self.unread_bytes() // _READ_BYTES, 1)):
            super().read()
            if self.feeds and self.feeds.pending:
                break

    def is_written_by_a_filter(self, other_than: Pipe | None) -> bool:
        """Whether /proc shows a process that writes here and reads some other pipe."""
        us = Path("/proc/self")
        ours, excepted = _file_of(us, self.reader), other_than and _file_of(us, other_than.reader)
        inputs = [_file_of(p, 0) for p in Path("/proc").glob("[0-9]*") if _file_of(p, 1) == ours]
        return any(name.startswith("pipe:") and name != excepted for name in inputs)

    def deliver_rest(self) -> None:
        if self.rest:
            self._take(bytearray(b"\n"), 1)

    def _take(self, buffer: bytearray, size: int) -> None:
        data, end = memoryview(buffer)[:size], buffer.rfind(b"\n", 0, size) + 1
        if end:
            block = b"".join([self.rest, data[:end]])
            self.rest = bytearray(data[end:])
            self._deliver(block)
        elif len(self.rest) < MAX_LINE_BYTES:
            self.rest += data
        else:
            self.finish()
            self.rest.clear()
            raise PluginFailedError(
                f"'{self._name}' wrote a line longer than the limit of {MAX_LINE_BYTES:,} bytes."
            )


class TextOutlet(Outlet):
    """An outlet that hands on masked text, in whole lines unless one is endless or flushed."""

    def __init__(self, masker: Masker, deliver: Callable[[str], None]) -> None:
        super().__init__()
        self._masker = masker
        self._deliver = deliver
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._rest = ""

    def flush(self) -> None:
        """Hand on an unfinished line, such as a prompt, short of what may begin a secret."""
        self._hand_on(self._masker.safe_length(self._rest))

    def finish(self) -> None:
        super().finish()
        self._rest += self._decoder.decode(b"", final=True)
        self._hand_on(len(self._rest))

    def _take(self, buffer: bytearray, size: int) -> None:
        self._rest += self._decoder.decode(buffer[:size])
        self._hand_on(self._rest.rfind("\n") + 1)
        if len(self._rest) > BLOCK_BYTES:
            self.flush()

    def _hand_on(self, end: int) -> None:
        text, self._rest = self._rest[:end], self._rest[end:]
        if text:
            self._deliver(self._masker.mask(text))


class Inlet(Pipe):
    """A pipe that a child reads from. We keep its reading end too, so no write ever breaks.

    A queue before it lets a tap read on while the loader writes a batch. It holds no more than the
    child has shown that it can take in a moment, so that a stop is not held up.
    """

    def __init__(self) -> None:
        super().__init__(large=True)
        os.set_blocking(self.writer, False)
        self.pending = 0
        """The bytes in the queue."""
        self.abandoned = False
        self._queue: deque[memoryview] = deque()
        self._written = 0
        self._opened_at = self._behind_since = time.monotonic()

    @property
    def is_open(self) -> bool:
        return self.writer >= 0

    @property
    def is_full(self) -> bool:
        if not self.pending:
            return False
        now = time.monotonic()
        if now - self._behind_since < _PAUSE_SECONDS:  # Waiting is cheaper than new memory.
            return True
        rate = (self._written - BLOCK_BYTES) / (now - self._opened_at)
        return self.pending > min(rate * _QUEUE_SECONDS, _QUEUE_BYTES)

    def offer(self, block: bytes) -> None:
        if block and not self.abandoned:
            if not self.pending:
                self._behind_since = time.monotonic()
            self._queue.append(memoryview(block))
            self.pending += len(block)
            self.write()

    def write(self) -> None:
        with suppress(BlockingIOError):
            while self._queue:
                size = os.write(self.writer, self._queue[0])
                self.pending -= size
                self._written += size
                if rest := self._queue.popleft()[size:]:
                    self._queue.appendleft(rest)
                    return

    def abandon(self) -> None:
        """Drop what is still to come, since the child has gone or is about to."""
        self.abandoned, self.pending = True, 0
        self._queue.clear()


def _file_of(process: Path, descriptor: int) -> str:
    """What a process's descriptor refers to, as `pipe:[123]`, or nothing once it is closed."""
    try:
        return str((process / "fd" / str(descriptor)).readlink())
    except OSError:
        return ""


def transfer(outlets: list[Outlet], inlets: list[Inlet], timeout: float) -> None:
    """Wait until any of the pipes is ready, then move what can be moved."""
    actions: dict[int, Callable[[], None]] = {}
    poll = select.poll()
    for outlet in outlets:
        if outlet.is_open:
            poll.register(outlet.reader, select.POLLIN)
            actions[outlet.reader] = outlet.read
    for inlet in inlets:
        if inlet.pending:
            poll.register(inlet.writer, select.POLLOUT)
            actions[inlet.writer] = inlet.write
    for descriptor, _ in poll.poll(timeout * 1000):
        actions[descriptor]()
