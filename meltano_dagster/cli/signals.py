"""Turning the signals that ask a program to stop into an orderly stop."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from meltano_dagster.processes.cancellation import Cancellation


@dataclass
class StopSignals:
    first: int | None = None
    """The one that stopped the run, which decides the exit code."""

    @contextmanager
    def cancelling(self, cancellation: Cancellation) -> Iterator[None]:
        def stop(number: int, _: FrameType | None) -> None:
            self.first = self.first or number
            if number == signal.SIGINT:
                cancellation.request("Ctrl-C")
                # A second one kills us, and then the guard ends the rest.
                signal.signal(number, signal.SIG_DFL)
            else:
                cancellation.request(signal.Signals(number).name)

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
