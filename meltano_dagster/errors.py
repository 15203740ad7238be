"""Errors that say where, what happened and what to do. Their types follow what a caller can do."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace


class Location(Struct, frozen=True):
    """A place in one of the user's files. Lines count from 1."""

    path: Path
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)


class Problem(Struct, frozen=True):
    """Something that is wrong, as a value: the text of a warning or of an error."""

    message: str
    hint: str | None = None
    location: Location | None = None
    code: str | None = None
    """The stable name of its kind, which is shown with it and which docs/refusals.md lists."""

    def __str__(self) -> str:
        where = f"{self.location}: " if self.location else ""
        advice = f"\n{self.hint}" if self.hint else ""
        return f"{where}{self.message}{advice}"

    def or_at(self, location: Location | None) -> Problem:
        """The same, with a location if it had none."""
        return replace(self, location=self.location or location)

    def masked(self, mask: Callable[[str], str]) -> Problem:
        return replace(self, message=mask(self.message), hint=self.hint and mask(self.hint))


Warn = Callable[[Problem], None]


class MeltanoDagsterError(Exception):
    """The base of every error that is meant for a user, and so is shown without a traceback."""

    default_code = "failed"

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        location: Location | None = None,
        *,
        code: str | None = None,
    ) -> None:
        self.problem = Problem(message, hint, location, code or self.default_code)
        self.problems: tuple[Problem, ...] = (self.problem,)
        """Each with its own code, where `problem` has the words of several."""
        super().__init__(str(self.problem))

    def mask(self, mask: Callable[[str], str]) -> None:
        """Take the secrets out of its text, as it leaves the run that knows them."""
        self.problem = self.problem.masked(mask)
        self.problems = tuple(problem.masked(mask) for problem in self.problems)
        self.args = (str(self.problem),)


class ConfigurationError(MeltanoDagsterError):
    """The project or the request is wrong, so trying again cannot help."""

    default_code = "invalid"

    @classmethod
    def of(cls, problem: Problem) -> ConfigurationError:
        return cls(problem.message, problem.hint, problem.location, code=problem.code)


class PluginFailedError(MeltanoDagsterError):
    """A plugin's process failed. Another try may succeed."""

    default_code = "plugin-failed"

    def __init__(
        self, message: str, hint: str | None = None, *, exit_code: int = 1, code: str | None = None
    ) -> None:
        super().__init__(message, hint, code=code)
        self.exit_code = exit_code


class InstallError(MeltanoDagsterError):
    """A plugin's definition or package could not be fetched or installed."""

    default_code = "not-installed"


class StorageError(MeltanoDagsterError):
    """The system database or the state backend could not be read or written."""

    default_code = "storage-failed"


class StateLockedError(MeltanoDagsterError):
    """Another run holds the state ID."""

    default_code = "state-locked"


class RunCancelledError(MeltanoDagsterError):
    """The run was stopped by a signal, a timeout or Dagster."""

    default_code = "stopped"


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """Return a hint that names the nearest of `known`, if one is near."""
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else None


def suggest(name: str, known: Iterable[str]) -> str | None:
    """Return a hint that names the nearest of `known`, or all of them if none is near."""
    choices = sorted(set(known))
    if hint := did_you_mean(name, choices):
        return hint
    return f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= 20 else None
