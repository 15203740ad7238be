"""The watch on an extractor's messages: the part of the review that no catalog allows.

A tap may have no catalog, or send other names, columns or kinds of message than its catalog says.
So each stream is judged as it arrives, by the same rules. Nothing waits here: a stream passes, or
stops the run, before a mapper or the loader gets its rows.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from meltano_dagster.load.guards import drift_findings as findings
from meltano_dagster.load.guards import sent_masks
from meltano_dagster.load.guards.arrivals import Arrival
from meltano_dagster.load.guards.drift import Change, Outline, change_of, gone_streams
from meltano_dagster.load.guards.masks import Found, Masks, Offered
from meltano_dagster.load.guards.review import SourceReview, commit_review, report_drift
from meltano_dagster.load.plan.routes import Routes, StreamRoute
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.filters import ColumnFilter, Columns
from meltano_dagster.singer.messages import Tally


class SourceWatch(Stage):
    """The stage that judges what is sent for some `routes`, and takes out what must not load."""

    def __init__(self, context: RunContext, review: SourceReview, routes: Routes) -> None:
        self.tally = Tally()
        """The count of the messages, which the transfer brings up to date before each block."""
        self._context, self._review, self._routes = context, review, routes
        self._pipeline, self._has_catalog = review.pipeline, review.selection is not None
        self._takes_catalog = bool(review.selection and review.selection.flag)
        self._masks = Masks(review.pipeline, review.matches, is_whole=False)
        self._blocked, self._excluded = ColumnFilter(), ColumnFilter(keeps_schema=True)
        self._source = dict(review.source)
        self._changes: dict[str, Change] = {}
        """Where the messages show another change than the catalog did."""
        self._awaited = set(routes.by_id)
        """The streams that have not yet come just as their catalog said."""
        self._begun: set[str] = set()
        self._unfit_for_batches: set[str] = set()

    @property
    def stages(self) -> list[Stage]:
        """Itself, unless there is a fresh catalog and nothing to keep out."""
        review, masks, settings = self._review, self._masks, self._pipeline.extractor.settings
        is_fresh = self._has_catalog and not (
            settings["_catalog"] or settings["_use_cached_catalog"]
        )
        blocks = review.expected.policy.new_columns == "block" or review.blocked_streams
        excludes = masks.exclusions.name_columns if self._takes_catalog else masks.exclusions.texts
        return [self] if blocks or excludes or masks.has_maps or review.held or not is_fresh else []

    @property
    def changes(self) -> Mapping[str, Sequence[str]]:
        """By stream, a sentence for each change that has not been accepted."""
        review = self._review
        own = review.absent | self._routes.by_id.keys()
        changes = {name: change for name, change in review.unaccepted.items() if name in own}
        return findings.waiting_sentences(changes if review.accepts else changes | self._changes)

    def passed(self, block: Block) -> Iterable[Block]:
        tally, begun = self.tally, []
        if len(tally.rows) + len(tally.batched) > len(self._begun):
            begun = sorted({*tally.rows, *tally.batched} - self._begun)
            self._begun.update(begun)
        for message in tally.new_schemas:
            self._admit(message["stream"], message)
        for name in begun:
            if name not in tally.schemas:
                self._admit(name, {})
            if all(route.sent_as == name for route in self._routes_of(name)):
                self._refuse(sent_masks.ignored_drops(self._pipeline, name, block))
        for name in tally.batched:
            self._refuse(self._batch_refusals(name))
        return [self._excluded.passed(self._blocked.passed(block))]

    def rest(self) -> Iterable[Block]:
        if not self._has_catalog:
            self._changes |= gone_streams(self._review.expected, self._source)
        report_drift(self._context, self._review, self._changes)
        if self._source and not self._has_catalog:
            # A key whose stream never came only warns: all that came has passed.
            self._warn(self._masks.judge_maps([]))
        return ()

    def commit(self) -> None:
        """Remember the source and what the masks matched, now that the load has succeeded."""
        review, source = self._review, self._source
        streams, matches = review.subjects, review.matches
        if not self._has_catalog:
            streams = frozenset({*source, *self._changes})
            if self._masks.are_given:
                matches = self._masks.to_remember({n: each.columns for n, each in source.items()})
        commit_review(self._context.workspace, review, source, streams, matches)

    def _admit(self, name: str, message: Mapping[str, Any]) -> None:
        """Judge a stream, and set up the filters for its records."""
        entries = self._review.discovered.entries if self._review.discovered else {}
        routes = self._routes_of(name)
        arrivals = [Arrival(name, message, route, entries.get(route.id)) for route in routes]
        arrivals = arrivals or [Arrival(name, message)]
        for arrival in arrivals:
            # A tap may send a stream that is held back, although it was not asked for it.
            self._refuse(each for each in self._review.held if arrival.id in each.streams)
            change = self._change_of(arrival)
            if change.blocked:
                earlier = self._blocked.withheld.get(name, Columns(()))
                self._blocked.withhold(name, Columns(earlier.names | change.blocked))
            self._judge_masks(arrival, change)
        self._exclude(arrivals[0])

    def _change_of(self, arrival: Arrival) -> Change:
        """How a stream differs from what was accepted. This raises if it must not load."""
        review, id_, extractor = self._review, arrival.id, self._pipeline.pair.extractor
        if self._has_catalog and arrival.route is None:
            # It may be any of the catalog's streams, as `public-users` may be `db-users`.
            alike = (c for n, c in review.blocked_columns.items() if _table(n) == _table(id_))
            return Change(is_new=True, blocked=frozenset().union(*alike))
        if self._has_catalog and not (id_ in self._source and self._source[id_].is_selected):
            return Change()
        self._source[id_] = arrival.added_to(self._source.get(id_), review.expected.outline(id_))
        change = change_of(review.expected, id_, self._source[id_])
        if change != review.changes.get(id_, Change()):
            self._changes[id_] = change
        if review.accepts and id_ not in review.unaccepted:
            return replace(change, blocked=frozenset())
        if change.is_blocked:  # Dropping its rows would let its bookmark move on without them.
            what = f"sends the new stream '{arrival.name}', which it cannot be told to leave out"
            self._refuse([findings.unblockable(extractor, what, review.accept)])
        self._refuse(findings.empty_streams(extractor, {id_: change}, ()))
        self._refuse(findings.broken_keys(extractor, {id_: change}, self._source, review.accept))
        return change

    def _judge_masks(self, arrival: Arrival, change: Change) -> None:
        masks, id_, name, schema = self._masks, arrival.id, arrival.name, arrival.schema
        if not self._has_catalog:
            change = masks.widened(change, id_, self._source[id_].columns)
            excluded = masks.exclusions.columns(id_, schema, ())
            streams = [Offered(id_, name, schema, change, excluded, arrival.key)]
            self._heed([*masks.judge_maps(streams), *masks.judge_exclusions(streams)])
        elif masks.has_maps and (stream := self._unforeseen(arrival, change)):
            for _, stage in masks.stages:  # No key is still waiting for the other streams.
                stage.note_as_before(but=self._awaited)
            self._heed(masks.judge_maps([stream]))
        if arrival.route:
            self._refuse(sent_masks.misnamed_keys(arrival.route))

    def _unforeseen(self, arrival: Arrival, change: Change) -> Offered | None:
        """A stream is judged again if it comes unasked, under another name, or with more."""
        route, schema = arrival.route, arrival.schema
        if route is None:
            return Offered(arrival.id, arrival.name, schema, change)
        unsent = self._source.get(route.id, Outline()).unsent
        is_as_named = route.sent_as == route.id == route.stream.name and route.stream.selected
        if is_as_named and not arrival.unlisted and arrival.columns.isdisjoint(unsent):
            self._awaited.discard(route.id)
            return None
        own_maps = self._pipeline.extractor_maps.applied(route.sent_as)
        left_out = set(unsent).union(*(entry.rules for entry in own_maps)) - arrival.columns
        left_out.update(self._masks.exclusions.columns(route.id, schema, ()))
        change = Change(added=tuple(arrival.unlisted), blocked=change.blocked)
        return Offered(route.id, arrival.name, schema, change, left_out)

    def _exclude(self, arrival: Arrival) -> None:
        """Keep excluded columns out.

        A tap sends them if their inclusion is `automatic`, if it ignores its catalog's choice of
        columns, if it takes no catalog, or if its schema lacks them.
        """
        pipeline, exclusions, id_ = self._pipeline, self._masks.exclusions, arrival.id
        is_loaded = bool(pipeline.mapped_as([arrival.name]))
        if is_loaded and not self._takes_catalog and exclusions.exclude_all_of(id_):
            self._refuse([sent_masks.excluded_stream(pipeline, arrival.name)])
        if not exclusions.look_into(id_):
            return
        entry = arrival.entry
        kept = exclusions.kept(id_, entry) if entry and self._takes_catalog else set()
        announced = exclusions.columns(id_, arrival.schema, kept)
        listed = exclusions.columns(id_, entry.get("schema"), kept) if entry else announced
        if is_loaded:
            keys = exclusions.excluded_keys(id_, arrival.keys - kept)
            self._heed([(pipeline.pair.extractor, each) for each in keys])
            self._refuse(sent_masks.defeated_exclusions(pipeline, arrival.name, listed, announced))
        columns = exclusions.filter(id_, {*listed, *announced}, kept, arrival.keys)
        self._excluded.withhold(arrival.name, columns)
        if announced or (listed and sent_masks.batches_hold_every_column(pipeline, arrival)):
            self._unfit_for_batches.add(arrival.name)

    def _batch_refusals(self, name: str) -> Iterator[Refusal]:
        pipeline = self._pipeline
        if name in self._blocked.withheld:
            what = f"sends '{name}' as batch files, out of which no new column can be left"
            yield findings.unblockable(pipeline.pair.extractor, what, self._review.accept)
        if name in self._unfit_for_batches:
            yield sent_masks.unmasked_batch(pipeline, name, "with a column that `select` excludes")
        own_names = [route.sent_as for route in self._routes_of(name)]
        yield from sent_masks.unmapped_batches(pipeline, self._masks.maps, name, own_names)

    def _heed(self, found: Found) -> None:
        self._refuse(self._masks.verdict(found).refusals)
        self._warn([each for each in found if each[1].code != "unmatched"])  # Others may yet come.

    def _warn(self, found: Found) -> None:
        for warning in self._masks.verdict(found).warnings:
            self._context.warn(worded(warning, self._review.request, self._context.workspace))

    def _refuse(self, refusals: Iterable[Refusal]) -> None:
        if found := list(refusals):
            raise RefusedError(found, self._review.request, self._context.workspace)

    def _routes_of(self, name: str) -> list[StreamRoute]:
        """The catalog's streams that a name stands for. A tap may send one unasked."""
        return self._routes.sent_under(name) or self._all_routes.sent_under(name)

    @cached_property
    def _all_routes(self) -> Routes:
        routes = self._routes
        return Routes.planned(routes.pipeline, routes.catalog, routes.catalog, routes.sent_names)


def _table(stream: str) -> str:
    return re.split("[-.]", stream)[-1].lower()
