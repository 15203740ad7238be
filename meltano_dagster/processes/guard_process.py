"""The guard: it outlives the runner, however that ends, and leaves nothing of the run behind.

Usage: python -IS guard_process.py MARK DIRECTORY

Its standard input is a pipe from the runner, on which `+N` and `-N` name the process groups to
end. The pipe closes when the runner closes it or dies. Then the guard kills those groups and,
where /proc shows them, every process that inherited MARK or descends from one that did, which
finds the ones that left their group. Last it removes the run's private directory, and waits for
what it killed to end.

It may inherit the writing end of a process's input, so that the process is dead before that input
ends. `!N` tells it to close that descriptor.

It starts with every run, so it imports next to nothing.
"""

import os
import signal
import sys
import time

_MOST_SWEEPS = 100
_TEARDOWN_SECONDS = 5


def main(mark: str, directory: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    groups: set[int] = set()
    for line in sys.stdin.buffer:
        {b"+": groups.add, b"-": groups.discard, b"!": os.close}[line[:1]](int(line[1:]))
    # Look before killing: a process's children are known by their parent only while it lives.
    doomed = _marked_processes(mark.encode())
    _kill({-group for group in groups} | doomed)
    killed = set(doomed)
    for _ in range(_MOST_SWEEPS):  # One may have forked meanwhile.
        if not doomed:
            break
        doomed = _marked_processes(mark.encode())
        _kill(doomed)
        killed |= doomed
    if os.path.isdir(directory):
        import shutil

        shutil.rmtree(directory, ignore_errors=True)
    # A killed process loses its mark at once, but holds its files and ports a little longer.
    deadline = time.monotonic() + _TEARDOWN_SECONDS
    while any(map(_parent_if_alive, killed)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _marked_processes(mark: bytes) -> set[int]:
    pids = [int(name) for name in _listing("/proc") if name.isdigit()]
    found = [pid for pid in pids if mark in _read(f"/proc/{pid}/environ")]
    if found:
        children: dict[bytes, list[int]] = {}
        for pid in pids:
            if parent := _parent_if_alive(pid):
                children.setdefault(parent, []).append(pid)
        for pid in found:  # The list grows as it is walked.
            found += children.pop(b"%d" % pid, [])
    return set(found)


def _parent_if_alive(pid: int) -> bytes | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return fields[1] if fields and fields[0] != b"Z" else None


def _kill(pids: set[int]) -> None:
    for pid in pids:
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError:
            pass


def _listing(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # The runner is waiting, and there is nothing to tidy.
