"""The stage that keeps what the check after a load needs to know of the rows that were sent."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Expectation, Inspector, Traits
from meltano_dagster.load.guards.shared_tables import shared_table
from meltano_dagster.load.plan.applied_maps import volatile_columns
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.transfer.sent_keys import SentKeys, SentStream
from meltano_dagster.load.transfer.stages import Bulk, Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.state import State


class SentRows(Stage):
    """The keys that a loader is sent, and the earlier size of each table that has no key.

    Where the destination cannot be looked into, it keeps nothing and decodes nothing.
    """

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector
    ) -> None:
        self._context, self._plan, self._inspector = context, plan, inspector
        self.keys: SentKeys | None = None
        self.unseen: str | None = None
        """Why no stream can be verified."""
        self.awaiting_bulk: set[str] = set()
        """The names of which the loader gets only a sample, until a direct copy adds the rest."""
        self._traits: Traits | None = None
        self._all_rows_before: Mapping[str, int] | None = None
        self._rows_before: dict[str, int | None] = {}
        self._keyless: dict[str, dict[str, SentStream]] = {}
        """For each table of a stream with no key, the streams that add to it."""
        self._first_into: dict[str, str] = {}
        with inspector.visit():
            try:
                self._traits = inspector.traits()
                self.keys = self._new_keys(part, self._traits)
                if self._traits.is_exclusive:  # It cannot be asked once the loader runs.
                    self._all_rows_before = inspector.count_all()
            except CannotLookError as error:
                self.unseen = None if self._traits else str(error)

    @property
    def streams(self) -> Mapping[str, SentStream]:
        return self.keys.streams if self.keys else {}

    def passed(self, block: Block) -> Iterable[Block]:
        if self.keys is None:
            return [block]
        try:
            for stream in self.keys.observe(block):
                self._refuse_shared_table(stream)
                self._count_if_keyless(stream)
        except sqlite3.Error as error:
            self.close()
            self.keys = None
            self.unseen = f"its keys could not be kept in the temporary folder: {error}"
        return [block]

    def confirm(self, state: State) -> None:
        if self.keys:
            self.keys.states.confirm(state)

    def bypassed(self, bulk: Bulk) -> None:
        self.awaiting_bulk.discard(bulk.stream)
        if bulk.stream in self.streams:
            self.streams[bulk.stream].rows += bulk.unseen_rows
            self.streams[bulk.stream].is_copied = True

    def close(self) -> None:
        if self.keys:
            self.keys.close()

    def vouched_for(self, name: str) -> int:
        """The position before which the loader has confirmed a name's records."""
        return self.keys.states.vouched_for(name) if self.keys else 0

    def expectation(self, name: str, *, is_complete: bool) -> Expectation:
        """What a name's tables must hold: all that was sent, or else what was confirmed."""
        assert self.keys
        sent = self.streams[name]
        before = None if is_complete else self.vouched_for(name)
        expectation = self.keys.expectation(sent, before=before)
        return replace(expectation, rows_before=self._other_rows(sent, is_complete))

    def whole_records(self, name: str) -> Expectation | None:
        """Some of a name's records, whole, if there are any whose rows must equal them."""
        sent = self.streams.get(name)
        whole = self.keys.whole_records(sent) if self.keys and sent else None
        volatile = volatile_columns([self._plan.pipeline.loader_maps], name)
        return whole and replace(whole, volatile=volatile)

    def _new_keys(self, part: Part, traits: Traits) -> SentKeys:
        pipeline = self._plan.pipeline
        replication_keys: dict[str, str | None] | None = {
            name: route.stream.replication_key
            for route in part.routes
            for name in route.may_load_as
        }
        if pipeline.pair.extractor.annotations.shared_tables or pipeline.destination.has_one_table:
            replication_keys = None  # One stream's row may replace a newer one of another's.
        return SentKeys(
            self._context.guard.private_directory() / "keys.db",
            pipeline.loader_maps if traits.follows_maps else None,
            replication_keys=replication_keys,
        )

    def _refuse_shared_table(self, sent: SentStream) -> None:
        """Stop a stream that no catalog foretold before it goes into another's table."""
        plan = self._plan
        for output, table in self._tables(sent.name).items():
            first = self._first_into.setdefault(table, output)
            refusals = (
                shared_table(plan.pipeline, table, [first, output]) if first != output else []
            )
            if refusals:
                raise RefusedError(refusals, plan.request, self._context.workspace)

    def _count_if_keyless(self, sent: SentStream) -> None:
        """Count the tables of a stream with no key, before the first row goes into them."""
        if not (sent.may_have_no_key and sent.ends_at):
            return
        tables = self._tables(sent.name).values()
        for table in tables:
            self._keyless.setdefault(table, {})[sent.name] = sent
        uncounted = [table for table in tables if table not in self._rows_before]
        counts = self._all_rows_before
        if uncounted and not (self._traits and self._traits.is_exclusive):
            with self._inspector.visit(), suppress(CannotLookError):
                counts = self._inspector.count(sent.name)
        for table in uncounted:
            self._rows_before[table] = None if counts is None else counts.get(table.lower(), 0)

    def _other_rows(self, sent: SentStream, is_complete: bool) -> dict[str, int] | None:
        """The rows that each table of a stream with no key must hold beside the stream's own."""
        if not sent.may_have_no_key:
            return {}
        rows = {}
        for table in self._tables(sent.name).values():
            streams = self._keyless.get(table, {}).values()
            if any(map(self._may_replace_table, streams)):
                continue
            counted = self._rows_before.get(table)
            if counted is None:
                return None
            # Or another stream's rows would make up for those that this one lost.
            others = (each for each in streams if each is not sent and not each.schema)
            added = sum(each.rows - each.deletions for each in others)
            rows[table.lower()] = counted + (added if is_complete else 0)
        return rows

    def _may_replace_table(self, sent: SentStream) -> bool:
        assert self._traits
        is_replaced = sent.is_versioned and self._traits.deletes_old_versions
        return is_replaced or self._plan.pipeline.destination.family.overwrites(sent.name)

    def _tables(self, name: str) -> dict[str, str]:
        try:
            return self._inspector.tables(name)
        except CannotLookError:
            return {name: name}  # Nor can it be counted.
