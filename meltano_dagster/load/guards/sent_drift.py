"""The drift that only an extractor's messages show: it has no catalog, or an outdated one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import structs

from meltano_dagster.load.guards import drift_findings as findings
from meltano_dagster.load.guards.arrivals import Arrivals
from meltano_dagster.load.guards.drift import Change, Outline, change_of, gone_streams, types_in
from meltano_dagster.load.guards.mask_stages import Remembered
from meltano_dagster.load.guards.review import SourceReview, commit_review, report_drift
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.filters import ColumnFilter, Columns
from meltano_dagster.singer.messages import key_of


class DriftWatch(Stage):
    """The stage that notes what is new in the messages, and takes out what is blocked."""

    def __init__(self, context: RunContext, review: SourceReview, arrivals: Arrivals) -> None:
        self._context, self._review, self._arrivals = context, review, arrivals
        self._extractor = review.pipeline.pair.extractor
        self._has_catalog = review.selection is not None
        self._blocked_streams = review.blocked_streams
        self._blocked = ColumnFilter()
        self._source: dict[str, Outline] = {}
        self._drift: dict[str, Change] = {}
        """These two hold what the messages have shown, and no catalog has."""

    @property
    def is_needed(self) -> bool:
        review = self._review
        is_blocking = review.expected.policy.new_columns == "block" or bool(self._blocked_streams)
        settings = review.pipeline.extractor.settings
        may_be_stale = bool(settings["_catalog"] or settings["_use_cached_catalog"])
        return not self._has_catalog or is_blocking or may_be_stale

    @property
    def changes(self) -> Mapping[str, Sequence[str]]:
        """By stream, a sentence for each change that has not been accepted."""
        review = self._review
        own = review.absent | self._arrivals.routes.by_id.keys()
        changes = {name: change for name, change in review.unaccepted.items() if name in own}
        found = findings.waiting_sentences(changes)
        if not review.accepts:
            for name, lines in findings.waiting_sentences(self._drift).items():
                found.setdefault(name, []).extend(lines)
        return found

    def passed(self, block: Block) -> Iterable[Block]:
        for name, message in self._arrivals.latest:
            if self._has_catalog:
                self._check_beside_catalog(name, message.get("schema"))
            else:
                self._check_without_catalog(
                    name, message.get("schema"), message.get("key_properties")
                )
        for name in self._arrivals.tally.batched & self._blocked.withheld.keys():
            self._refuse(f"sends '{name}' as batch files, out of which no new column can be left")
        return [self._blocked.passed(block)]

    def rest(self) -> Iterable[Block]:
        if not self._has_catalog:
            self._drift |= gone_streams(self._review.expected, self._source)
        report_drift(self._context, self._review, self._drift)
        return ()

    def commit(self, matches: Remembered) -> None:
        """Remember the source, now that the load has succeeded."""
        review = self._review
        source = {**review.source, **self._source}
        streams = review.subjects if self._has_catalog else {*source, *self._drift}
        commit_review(self._context.workspace, review, source, streams, matches)

    def _check_beside_catalog(self, name: str, schema: Any) -> None:
        routes = self._arrivals.routes_of(name)
        if routes and all(route.id in self._blocked_streams for route in routes):
            self._refuse(f"sends the new stream '{name}' although it was left out")
        # A catalog's `db-public-users` may be sent as `public-users`.
        streams = [route.id for route in routes] or self._blocked_by_table.get(_table(name), [])
        for stream in streams:
            self._leave_out(name, self._review.blocked_columns.get(stream, ()))
        for route in routes:
            self._note_unlisted(name, route.id, self._arrivals.unlisted(route, name, schema))

    def _note_unlisted(self, name: str, stream: str, columns: set[str]) -> None:
        """Note the columns that a stream is sent with, and that an older catalog lacks."""
        review = self._review
        outline = self._source.get(stream) or review.source.get(stream)
        if not (outline and outline.is_selected):
            return
        expected, old = review.expected, review.expected.outline(stream)
        known = {*(outline.unlisted or ()), *(old.unlisted or ())}
        # The first load that is watched takes them as they are, unless another state ID's has.
        follows_another = bool(expected.accepted_columns(stream)) and not old.known
        new = columns - old.known
        if new and (old.unlisted is not None or follows_another):
            added = {*new, *self._drift.get(stream, Change()).added}
            blocked = frozenset() if review.accepts else expected.blocked(stream, added)
            self._drift[stream] = Change(
                added=tuple(sorted(added)),
                blocked=blocked,
                is_variable=expected.policy.varies(stream),
            )
            self._leave_out(name, blocked)
            columns = columns - blocked
        self._source[stream] = structs.replace(outline, unlisted=tuple(sorted(known | columns)))

    def _leave_out(self, name: str, columns: Collection[str]) -> None:
        if columns:
            earlier = self._blocked.withheld.get(name, Columns(()))
            self._blocked.withhold(name, Columns(earlier.names.union(columns)))

    @cached_property
    def _blocked_by_table(self) -> Mapping[str, list[str]]:
        streams = defaultdict(list)
        for stream in self._review.blocked_columns:
            streams[_table(stream)].append(stream)
        return streams

    def _check_without_catalog(self, name: str, schema: Any, key: Any) -> None:
        review = self._review
        outline = Outline(types_in(schema), key=key_of(key))
        if earlier := self._source.get(name):
            outline = structs.replace(outline, columns={**earlier.columns, **outline.columns})
        self._source[name] = outline
        change = change_of(review.expected, name, outline)
        self._drift[name] = change
        if review.accepts:
            return
        if change.is_blocked:
            # Dropping its rows would let its bookmark move on without them.
            self._refuse(f"sends the new stream '{name}', and takes no catalog to leave it out by")
        changes = {name: change}
        self._raise(*findings.empty_streams(self._extractor, changes, ()))
        self._raise(*findings.broken_keys(self._extractor, changes, self._source, review.accept))
        self._leave_out(name, change.blocked)

    def _refuse(self, reason: str) -> None:
        self._raise(findings.unblockable(self._extractor, reason, self._review.accept))

    def _raise(self, *refusals: Refusal) -> None:
        if refusals:
            raise RefusedError(refusals, self._review.request, self._context.workspace)


def _table(stream: str) -> str:
    return re.split("[-.]", stream)[-1].lower()
