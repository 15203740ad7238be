"""One run's hold on a state ID, from reading its state to writing it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import Any, TypeVar
from uuid import UUID

from meltano_dagster.errors import MeltanoDagsterError, StateLockedError, StorageError
from meltano_dagster.singer.state import (
    Shard,
    State,
    StateStrategy,
    merge_bookmarks,
    merge_shard,
    require_own_bookmarks,
    state_for_shards,
)
from meltano_dagster.storage import locks
from meltano_dagster.storage.backends import StateBackend
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.runs import Run, RunState

_HEARTBEAT_SECONDS = 1.0

_Result = TypeVar("_Result")


def _pause_after_save(seconds: float) -> float:
    """A loader that confirms nonstop must not keep the database locked, or the relay waiting."""
    return min(max(0.1, 4 * seconds), _HEARTBEAT_SECONDS)


class StateSession:
    """Made by `Storage.session`, which describes the arguments. Use it once, in `with`."""

    def __init__(
        self,
        database: SystemDatabase,
        backend: StateBackend,
        state_id: str,
        *,
        run_id: UUID,
        trigger: str,
        force: bool,
        wait: Callable[[], None] | None,
        save: bool,
        strategy: StateStrategy,
        shard: Shard | None,
        streams: Collection[str],
    ) -> None:
        self.state_id = state_id
        self.state: State = {}
        """The Singer state read under the lock; once the run has ended, what is now stored."""

        self._database = database
        self._backend = backend
        self._run_id = run_id
        self._trigger = trigger
        self._force = force
        self._wait = wait
        self._save = save
        self._strategy = strategy
        self._shard = shard
        self._streams = frozenset(streams)

        # Each checkpoint binds these to new objects, so the saver reads them without a lock.
        self._newest: State = {}
        self._confirmed: State = {}  # Every checkpoint, merged: taps may not repeat a bookmark.
        self._saved = self._confirmed

        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="state", daemon=True)
        self._failure: MeltanoDagsterError | None = None
        self._committed = False

    def __enter__(self) -> StateSession:
        self._backend.store().check_id(self.state_id)
        with ExitStack() as stack:
            self._connection = stack.enter_context(self._database.connect())
            self._store = self._backend.store(self._connection)
            while (holder := self._reconnecting(self._try_to_lock)) is not None:
                if self._wait is None:
                    raise StateLockedError(holder, "Wait for it to end, or run with --force.")
                self._wait()
            self._saver.start()
            self._resources = stack.pop_all()
        return self

    def checkpoint(self, singer_state: State) -> None:
        """Hand over a state that the loader confirmed, from one thread. Do not change it after."""
        if singer_state and self._save:
            self._confirmed = merge_bookmarks(self._confirmed, singer_state, self._streams)
            self._newest = singer_state
            self._wake.set()

    def raise_if_failed(self) -> None:
        """Raise if a save failed, the lock was lost, or a shard's state is not per stream."""
        if self._failure is not None:
            raise self._failure

    def commit(self, details: Mapping[str, Any] | None = None) -> None:
        """End a successful run. With no checkpoint, the stored state stays as it is."""
        self._stop_saver()
        self.raise_if_failed()
        if self._shard:
            require_own_bookmarks(self.state, self._confirmed, self._shard, self._streams)
        self.state = self._reconnecting(lambda: self._succeed(details))
        self._committed = True
        self._lock.forget()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._resources:
            self._stop_saver()
            try:
                if not self._committed:
                    self._end_as_failed()
            except MeltanoDagsterError as failure:
                if error is None:
                    raise
                if str(failure) != str(error):
                    raise StorageError(
                        f"{str(error) or type(error).__name__}\n"
                        f"The last state of '{self.state_id}' was not saved either. {failure}"
                    ) from error

    def _reconnecting(self, step: Callable[[], _Result]) -> _Result:
        """Take a step, and take it once more if the connection broke under it."""
        try:
            return step()
        except StorageError:
            if not self._connection.reconnect_if_broken():
                raise
        return step()

    def _try_to_lock(self) -> str | None:
        """Take the state ID and read its state, or say who holds it."""
        connection, store, state_id = self._connection, self._store, self.state_id
        locks.fail_the_dead(connection, store, state_id)
        with locks.state_mutex(connection, state_id):
            holders = locks.holders(connection, state_id)
            if blocker := self._blocker(holders):
                return blocker
            # Taking the backend's lock shows that it can be written, before any row moves.
            with store.writing(state_id) if self._save else nullcontext():
                stored = store.read_singer_state(state_id)
            self.state = state_for_shards(stored) if self._shard else stored
            with connection.transaction():
                # Meltano does not know our mutex, and may have started during that read.
                if blocker := self._blocker(locks.holders(connection, state_id)):
                    return blocker
                if not holders:
                    locks.record_if_unknown(connection, state_id, stored)
                self._lock = locks.RunLock(
                    connection,
                    state_id,
                    stored,
                    run_id=self._run_id,
                    trigger=self._trigger,
                    shard=self._shard,
                )
        return None

    def _blocker(self, holders: list[Run]) -> str | None:
        others = [holder for holder in holders if not locks.can_share(holder, self._shard)]
        return locks.describe(others[0]) if others and not self._force else None

    def _keep_saving(self) -> None:
        try:
            while not self._stopping.is_set():
                self._wake.clear()
                if self._confirmed is self._saved:
                    self._reconnecting(self._lock.renew)
                else:
                    started = time.monotonic()
                    self._reconnecting(self._merge)
                    self._stopping.wait(_pause_after_save(time.monotonic() - started))
                if not self._stopping.is_set():
                    self._wake.wait(_HEARTBEAT_SECONDS)
        except MeltanoDagsterError as error:
            self._failure = error
        except Exception as error:  # noqa: BLE001 - a saver that died unseen would lose state
            self._failure = StorageError(f"The state of '{self.state_id}' was not saved: {error!r}")

    def _stop_saver(self) -> None:
        self._stopping.set()
        self._wake.set()
        self._saver.join()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with (
            locks.state_mutex(self._connection, self.state_id),
            self._store.writing(self.state_id) if self._save else nullcontext(),
        ):
            self._lock.renew()
            yield

    def _merge(self) -> State:
        confirmed = self._confirmed
        with self._writing():
            state = self._write(confirmed, StateStrategy.MERGE)
        self._saved = confirmed  # Not before: the write can still fail as it is committed.
        return state

    def _succeed(self, details: Mapping[str, Any] | None) -> State:
        update = self._newest if self._strategy is StateStrategy.REPLACE else self._confirmed
        with self._writing():
            state = self._write(update, self._strategy)
            self._lock.finish(RunState.SUCCESS, details)
        return state

    def _write(self, update: State, strategy: StateStrategy) -> State:
        """Combine a checkpoint with what is stored now, which other shards may have changed."""
        state = self._store.read_singer_state(self.state_id)
        if update:
            if self._shard:
                state = merge_shard(state, update, self._shard, strategy)
            elif strategy is StateStrategy.MERGE:
                state = merge_bookmarks(state, update, self._streams)
            else:
                state = update
            self._store.write(self.state_id, {"singer_state": state})
        self._lock.record(state)
        return state

    def _end_as_failed(self) -> None:
        self._connection.reconnect_if_broken()
        try:
            if self._confirmed:
                self.state = self._merge()
        finally:
            self._lock.finish(RunState.FAIL)
            self._lock.forget()
