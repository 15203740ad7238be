"""A state session: one run's lock on a state ID, from reading its state to writing it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import Any, TypeVar
from uuid import UUID

from meltano_dagster.errors import MeltanoDagsterError, Problem, StateLockedError, StorageError
from meltano_dagster.singer.state import AIRBYTE, Checkpoints, Shard, State
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage import locks
from meltano_dagster.storage.aside import read_aside, write_aside
from meltano_dagster.storage.backends import StateBackend
from meltano_dagster.storage.database import SystemDatabase
from meltano_dagster.storage.runs import Run, RunState

_HEARTBEAT_SECONDS = 1.0

_Result = TypeVar("_Result")


def _pause_after_save(seconds: float) -> float:
    """How long to wait before the next save.

    A loader that confirms nonstop must not keep the database locked, or the relay waiting.
    """
    return min(max(0.1, 4 * seconds), _HEARTBEAT_SECONDS)


class StateSession:
    """The lock on a state ID, and the thread that saves what its policy allows.

    `Storage.session` makes one. Use it once, in `with`, and give it a policy to `follow`.

    Args:
        force: Start even if another run holds the ID.
        wait: Called between tries while the ID is held. Without it, StateLockedError.
        save: False reads state and records the run, but never writes state.
        shard: Share the ID with the other shards of the same group.
    """

    def __init__(
        self,
        database: SystemDatabase,
        backend: StateBackend,
        state_id: str,
        *,
        run_id: UUID,
        trigger: str = "cli",
        force: bool = False,
        wait: Callable[[], None] | None = None,
        save: bool = True,
        shard: Shard | None = None,
    ) -> None:
        self.state_id = state_id
        self.stored = StoredState()
        """What was read under the lock; once the run has ended, what is now stored."""

        self._database = database
        self._backend = backend
        self._run_id = run_id
        self._trigger = trigger
        self._force = force
        self._wait = wait
        self._save = save
        self._shard = shard

        # Each checkpoint binds this to a new object, so the saver reads it without a lock.
        self._unsaved: Checkpoints | None = None
        self._saved: Checkpoints | None = None
        self._connection_lock = threading.Lock()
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

    def amend(self, change: Callable[[StoredState], StoredState]) -> None:
        """Change what is stored, before a policy is made of it. Unless it saves, only pretend."""
        if self._save:
            self.stored = self._reconnecting(lambda: self._store_now(change))
        else:
            self.stored = change(self.stored)

    def follow(self, policy: StatePolicy) -> None:
        """Go by this policy. It may be changed until the loader is sent anything."""
        self.policy, self._progress = policy, policy.progress()
        if self._shard:
            policy.require_bookmarks_for_shards(policy.start)

    @property
    def state(self) -> State:
        """What a run of this kind resumes from: before this one has ended, and then after it."""
        return self.policy.resumed_next(self.stored)

    def before_sending(self) -> None:
        """Let a refresh forget its old positions, now that the loader may empty its tables."""
        if self.policy.is_refresh and self._save:
            self._reconnecting(lambda: self._store_now(self.policy.before_sending))
            self._unsaved = self.policy.progress()

    def checkpoint(self, singer_state: State) -> None:
        """Hand over a state that the loader confirmed, from one thread. Do not change it after."""
        if not (singer_state and self._save):
            return
        if self._shard:
            self.policy.require_bookmarks_for_shards(singer_state)
        self._progress = self._progress.after(singer_state)
        # An Airbyte tap sends a state while that state's records still wait in its queues.
        if self.policy.saves_early and AIRBYTE not in singer_state:
            self._unsaved = self._progress
            self._wake.set()

    def revert(self, streams: Collection[str], policy: StatePolicy) -> None:
        """Have these streams resume from where they started, since their rows are not all there."""
        if self._unsaved is not None:
            state = policy.reverted(self._unsaved.state, streams)
            self._unsaved = Checkpoints(policy.layout, policy.layout.split(state))

    def raise_if_failed(self) -> None:
        """Raise if a save failed, or the lock was lost."""
        if self._failure is not None:
            raise self._failure

    def commit(self, details: Mapping[str, Any] | None = None, sent: Collection[str] = ()) -> None:
        """End a successful run. `sent` names the streams, for an extractor that has no catalog."""
        self._stop_saver()
        self.raise_if_failed()
        if not self.policy.layout.names and (last := self._progress.last):
            self.policy = self.policy.knowing(sent)
            layout = self.policy.layout
            positions, carried = layout.split(self._progress.state), self._progress.carried
            self._progress = Checkpoints(layout, positions, carried=carried).after(last)
        self.stored = self._reconnecting(lambda: self._succeed(details))
        self._committed = True
        self._lock.forget()

    def why_aside(self) -> Problem | None:
        """After `commit`, why an ordinary run will read this one's rows again, if it will."""
        return self.policy.why_aside(self.stored, self._progress.state)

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
        with self._connection_lock:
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
                self.stored = self._read()
            stored = self.stored.state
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
                if self._unsaved is self._saved:
                    self._reconnecting(self._lock.renew)
                else:
                    started = time.monotonic()
                    self._reconnecting(self._save_progress)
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

    def _save_progress(self) -> StoredState:
        progress = self._unsaved
        assert progress is not None
        reached = progress.state
        stored = self._store_now(lambda current: self.policy.in_progress(current, reached))
        self._saved = progress  # Not before: the write can still fail as it is committed.
        return stored

    def _store_now(self, change: Callable[[StoredState], StoredState]) -> StoredState:
        with self._writing():
            return self._write(change)

    def _succeed(self, details: Mapping[str, Any] | None) -> StoredState:
        reached, last = self._progress.state, self._progress.last

        def change(current: StoredState) -> StoredState:
            is_unchanged = not (last or self.policy.is_refresh)
            if is_unchanged or not self._save:
                return current
            return self.policy.after_success(current, reached, last or {})

        with self._writing():
            stored = self._write(change)
            self._lock.finish(RunState.SUCCESS, details)
        return stored

    def _read(self) -> StoredState:
        store, state_id = self._store, self.state_id
        return StoredState(store.read_singer_state(state_id), read_aside(store, state_id))

    def _write(self, change: Callable[[StoredState], StoredState]) -> StoredState:
        """Change what is stored now, which other shards may have changed since we read it."""
        current = self._read()
        stored = change(current)
        # First, since progress aside is void unless the state is the one that it was written for.
        if stored.aside != current.aside:
            write_aside(self._store, self.state_id, stored.aside)
        if stored.state != current.state:
            self._store.write(self.state_id, {"singer_state": stored.state})
        self._lock.record(stored.state)
        return stored

    def _end_as_failed(self) -> None:
        self._connection.reconnect_if_broken()
        try:
            if self._unsaved is not None:
                self.stored = self._save_progress()
        finally:
            self._lock.finish(RunState.FAIL)
            self._lock.forget()
