"""The loop that answers requests, each a line of JSON on standard input."""

from __future__ import annotations

import gc
import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from .keys import CannotLookError


class UnreachableError(CannotLookError):
    """No connection could be made, so that another request is no use for now."""


class Answerer(Protocol):
    def greeting(self) -> Any:
        """The first answer, which is not asked for."""

    def answer(self, request: str, arguments: Sequence[Any]) -> Any: ...

    def release(self) -> None:
        """Let go of the database. The next request connects again."""


def serve(make_answerer: Callable[[], Answerer]) -> None:
    """Answer requests until they end. The first answer says whether we know the plugin."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)  # The plugin's code must reach neither.
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    logging.disable()

    def answer(**fields: Any) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        gc.disable()  # Imports make no garbage, and searching for it would add a fifth to them.
        answerer = make_answerer()
        gc.freeze()
        gc.enable()
        answer(value=answerer.greeting())
    except (Exception, SystemExit) as error:  # noqa: BLE001  (It is the plugin's code that runs.)
        answer(error=reason_of(error), is_lasting=False)
        return
    for line in requests:
        name, arguments = json.loads(line)
        try:
            answer(value=answerer.answer(name, arguments))
        except (Exception, SystemExit) as error:  # noqa: BLE001
            with suppress(Exception):  # A transaction may refuse all else after an error.
                answerer.release()
            answer(error=reason_of(error), is_lasting=isinstance(error, UnreachableError))


def reason_of(error: BaseException) -> str:
    """Why a look failed, in the driver's first line only: SQLAlchemy goes on to quote keys."""
    if isinstance(error, CannotLookError):
        return str(error)
    cause = getattr(error, "orig", None) or error
    first = str(cause).strip().partition("\n")[0]
    return f"the look failed: {first or type(cause).__name__}"
