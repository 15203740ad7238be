"""The loop that answers requests, each a line of JSON on standard input."""

from __future__ import annotations

import gc
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .keys import CannotLookError

# The text of these quotes a value. Every driver has the first, and DuckDB the second.
_ABOUT_A_VALUE = ("DataError", "ConstraintException")


class UnreachableError(CannotLookError):
    """No connection could be made, so that another request is no use for now."""


class Service:
    """What a process answers. Each request names a public method."""

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        return getattr(self, request)(*arguments)

    def release(self) -> None:
        """Let go of the database. The next request connects again."""


def serve(make_service: Callable[..., Service]) -> None:
    """Answer requests until they end. Usage: SCRIPT CONFIG [ARGUMENT]..."""
    script, config_file, *options = sys.argv[1:]
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)  # The plugin's code must reach neither.
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    logging.disable()

    def answer(**fields: Any) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        gc.disable()  # Imports make no garbage, and searching for it would add a fifth to them.
        service = make_service(Path(script), json.loads(Path(config_file).read_bytes()), *options)
        gc.freeze()
        gc.enable()
    except (Exception, SystemExit) as error:  # noqa: BLE001  (It is the plugin's code that runs.)
        for _ in requests:
            answer(error=reason_of(error), is_lasting=False)
        return
    for line in requests:
        name, arguments = json.loads(line)
        try:
            answer(value=service.answer(name, arguments))
        except (Exception, SystemExit) as error:  # noqa: BLE001
            with suppress(Exception):  # A transaction may refuse all else after an error.
                service.release()
            answer(error=reason_of(error), is_lasting=isinstance(error, UnreachableError))


def reason_of(error: BaseException) -> str:
    """Why a look failed, with no value: drivers and SQLAlchemy quote rows after the first line."""
    if isinstance(error, CannotLookError):
        return str(error)
    cause = getattr(error, "orig", None) or error
    quotes_a_value = any(each.__name__ in _ABOUT_A_VALUE for each in type(cause).__mro__)
    frames = traceback.walk_tb(error.__traceback__)
    is_of_a_rule = any(frame.f_code.co_name == "_eval" for frame, _ in frames)  # The SDK's maps.
    first = "" if quotes_a_value or is_of_a_rule else str(cause).strip().partition("\n")[0]
    return f"the look failed: {first or type(cause).__name__}"
