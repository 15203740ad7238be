"""A connection to the system database: a few plain statements, and locks.

The drivers are used directly, because importing SQLAlchemy would take longer than all the
rest of an empty run's storage work.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timezone
from typing import Any, ClassVar

from meltano_dagster.errors import ConfigurationError, StorageError

Row = tuple[Any, ...]
Query = Callable[..., list[Row]]
"""Runs a statement with its parameters, as `Connection.execute` does."""

BUSY_SECONDS = 60


class Connection(ABC):
    """One connection, for one thread at a time. Outside `transaction` each statement commits."""

    BEGIN: ClassVar[str]
    LIST_TABLES: ClassVar[str]
    LIST_INDEXES: ClassVar[str]
    MAY_INDEX: ClassVar[str]
    """Gives a row if this user may add an index to `runs`."""
    COLUMN_TYPES: ClassVar[Mapping[str, str]]
    SECONDS_TO_RETURN: ClassVar[float]
    """How long a live holder may be without its `show_alive` lock."""

    label: str
    _in_transaction = False

    @abstractmethod
    def execute(self, statement: str, *parameters: object) -> list[Row]:
        """Run a statement that has `?` for each parameter, and return its rows."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def prepare_new_database(self) -> None: ...

    @abstractmethod
    def reconnect_if_broken(self) -> bool:
        """Tell whether it was broken. All of its locks are then gone."""

    @abstractmethod
    def mutex(self, name: str) -> AbstractContextManager[None]:
        """Keep out everyone else who asks for `name`, briefly. Take it before a transaction.

        It may be a transaction itself, so that an error undoes what was done under it.
        """

    @abstractmethod
    def try_to_hold(self, name: str) -> bool:
        """Take a lock until this connection is closed, unless another has it. Do no more on it."""

    @abstractmethod
    def show_alive(self, token: str) -> None:
        """Take a lock that ends with this connection or its process, unless we have it still."""

    @abstractmethod
    def is_alive(self, token: str) -> bool | None:
        """Whether whoever called `show_alive` still holds that lock; None if we cannot tell."""

    @abstractmethod
    def forget(self, token: str) -> None:
        """Remove what is left of a `show_alive` lock that nobody will ask about again."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all or nothing. Inside another transaction, be part of that one."""
        if self._in_transaction:
            yield
            return
        try:
            self._in_transaction = True
            self.execute(self.BEGIN)
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(StorageError):  # The database may have rolled back already.
                self.execute("ROLLBACK")
            raise
        finally:
            self._in_transaction = False


def now() -> datetime:
    return datetime.now(timezone.utc)


def to_column(moment: datetime) -> str:
    """A time as Meltano's columns hold it: UTC with no zone, which SQLite compares as text."""
    return moment.strftime("%Y-%m-%d %H:%M:%S.%f")


def from_column(value: str | datetime | None) -> datetime | None:
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    return value and value.replace(tzinfo=timezone.utc)


def import_extra(module: str, *, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(
            f"{purpose} needs {module}, which cannot be imported: {error}.",
            f"Install it beside meltano-dagster: pip install {package}",
        ) from None
