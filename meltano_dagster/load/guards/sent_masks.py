"""The masks, judged on each stream as the extractor sends it.

Nothing waits here: a stream passes, or stops the run, before a mapper or the loader gets its rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

from meltano_dagster.load.guards import mappings
from meltano_dagster.load.guards.arrivals import Arrivals
from meltano_dagster.load.guards.drift import Change, Outline, change_of, types_in
from meltano_dagster.load.guards.review import SourceReview
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import column_types
from meltano_dagster.singer.exclusion_check import Exposed, note_exclusions, unmatched_exclusions
from meltano_dagster.singer.filters import messages_naming
from meltano_dagster.singer.mapping_check import IN_CLEAR, unmatched_keys
from meltano_dagster.singer.messages import key_of
from meltano_dagster.singer.unmatched import KEY, note


class MaskWatch(Stage):
    """The stage that judges the streams which no catalog has foretold as they are."""

    def __init__(self, context: RunContext, review: SourceReview, arrivals: Arrivals) -> None:
        self._context, self._review, self._arrivals = context, review, arrivals
        self._pipeline = review.pipeline
        self._exclusions = mappings.exclusions_of(review.pipeline.extractor)
        # What is sent has been through the extractor's own maps.
        self._select, _, *self._stages = mappings.stages_of(
            review.pipeline, review.matches, is_whole=False
        )
        self._passed_before = mappings.passed_before(self._stages, review.matches)
        self._passed: dict[str, Outline] = {}
        self._batched: set[str] = set()
        if review.selection:  # A key's streams that are gone, or were not asked for, will not come.
            known = (r.get(KEY, ()) for s in self._stages for r in s.evidence.before.values())
            self._note_as_judged(set().union(*known) - arrivals.routes.by_id.keys())

    @cached_property
    def is_needed(self) -> bool:
        review = self._review
        maps = [self._pipeline.extractor_maps, *(stage.maps for stage in self._stages)]
        has_unjudged_exclusions = self._exclusions.texts and not review.selection
        return any(each.is_given for each in maps) or bool(has_unjudged_exclusions or review.held)

    @property
    def matches(self) -> mappings.Remembered:
        """What to remember of the masks. With no catalog, only the messages have shown it."""
        if self._review.selection or not self.is_needed:
            return self._review.matches
        stages = [self._select, *self._stages]
        return mappings.to_remember(stages, self._passed_before, self._passed)

    def passed(self, block: Block) -> Iterable[Block]:
        arrivals = self._arrivals
        if not self.is_needed:
            return [block]
        for name, message in arrivals.latest:
            self._raise(self._judged(name, message))
        self._raise(self._ignored_drops(block, arrivals.begun))
        for name in arrivals.tally.batched - self._batched:
            self._batched.add(name)
            sources = [route.sent_as for route in arrivals.routes_of(name)] or [name]
            self._raise(mappings.unmapped_batch(self._pipeline, name, sources))
        return [block]

    def rest(self) -> Iterable[Block]:
        """With no catalog, a key whose stream never came only warns: all that came has passed."""
        if self._arrivals.tally.streams and not self._review.selection:
            found: mappings.Found = [
                (stage, refusal)
                for stage in self._stages
                for refusal in unmatched_keys(stage.maps, stage.title, [], stage.evidence)
            ]
            self._warn(mappings.verdict_of(self._pipeline, found).warnings)
        return ()

    def _note_as_judged(self, streams: Set[str]) -> None:
        """Take the catalog's word for some streams, so that no key is still waiting for them."""
        for stage in self._stages:
            for key, rules in stage.evidence.before.items():
                expected = rules.get(KEY, set())
                if not expected or not expected.isdisjoint(streams):
                    note(stage.evidence.now, key, KEY, expected & streams)

    def _judged(self, name: str, message: Mapping[str, Any]) -> Iterator[Refusal]:
        schema = message.get("schema")
        routes = self._arrivals.routes_of(name)
        found: mappings.Found = []
        if self._review.selection is None:
            found = self._without_catalog(name, schema, key_of(message.get("key_properties")))
        elif not routes:  # It may be any of the catalog's streams.
            shape = mappings.shape_of(name, name, schema, Change(is_new=True))
            found = mappings.judge_maps(self._stages, [shape])[0]
        for route in routes:
            # A tap may send a stream that is held back, although it was not asked for it.
            yield from (refusal for refusal in self._review.held if route.id in refusal.streams)
            yield from self._misnamed_key(route)
            found += self._beside_catalog(name, schema, route)
        yield from mappings.verdict_of(self._pipeline, found).refusals

    def _without_catalog(self, name: str, schema: Any, key: tuple[str, ...]) -> mappings.Found:
        earlier = self._passed.get(name, Outline()).columns
        outline = Outline(types_in(schema), key=key)
        self._passed[name] = Outline(earlier | outline.columns)
        change = change_of(self._review.expected, name, outline)
        change = mappings.new_to_masks(change, name, outline, self._passed_before)
        if self._review.accepts:
            change = replace(change, blocked=frozenset())
        shape = mappings.shape_of(name, name, schema, change)
        excluded = self._exclusions.columns(name, schema, key)
        shape = mappings.without(shape, excluded)
        found, warnings, unlimited = mappings.judge_maps(self._stages, [shape])
        self._warn(warnings)

        evidence = self._select.evidence
        note_exclusions(evidence.now, self._exclusions, name, schema)
        left_out = {*excluded, *change.blocked}
        exposed = Exposed(name, schema, left_out, key, change.is_new, change.added)
        missed = unmatched_exclusions(self._exclusions, [exposed] if unlimited else [], evidence)
        return [*found, *((self._select, refusal) for refusal in missed)]

    def _beside_catalog(self, name: str, schema: Any, route: StreamRoute) -> mappings.Found:
        """Judge a stream again if it comes unasked, under another name, or with other columns."""
        review = self._review
        unlisted = self._arrivals.unlisted(route, name, schema)
        unsent = review.source.get(route.id, Outline()).unsent
        is_as_judged = route.sent_as == route.id == route.stream.name and route.stream.selected
        if is_as_judged and not unlisted and column_types(schema).keys().isdisjoint(unsent):
            self._note_as_judged({route.id})
            return []
        blocked = review.blocked_columns.get(route.id, frozenset())
        blocked |= review.expected.blocked(route.id, unlisted)
        change = Change(added=tuple(unlisted), blocked=blocked)
        shape = mappings.shape_of(name, route.id, schema, change)
        shape = mappings.without(shape, self._exclusions.columns(route.id, schema, ()))
        own_maps = self._pipeline.extractor_maps.applied(route.sent_as)
        removed = shape.removed.union(unsent, *(entry.rules for entry in own_maps))
        return mappings.judge_maps(self._stages, [replace(shape, removed=removed)])[0]

    def _misnamed_key(self, route: StreamRoute) -> Iterator[Refusal]:
        """An extractor's own key that goes by a name under which it does not send the stream."""
        maps, extractor = self._pipeline.extractor_maps, self._pipeline.pair.extractor
        for entry in map(maps.primary, {route.id, route.stream.name} - {route.sent_as}):
            if entry.changes_rows and not maps.matching(route.sent_as):
                reason = (
                    f"The key '{entry.key}' in the `stream_maps` of the {extractor} does not match "
                    f"the stream that it sends as '{route.sent_as}'."
                )
                remedy = f"Did you mean '{route.sent_as}'? {IN_CLEAR}"
                yield Refusal("misspelt-name", reason, {}, [remedy], extractor.location)

    def _ignored_drops(self, block: Block, names: Iterable[str]) -> Iterator[Refusal]:
        """First rows that still have a column which the extractor's own maps drop."""
        maps, extractor = self._pipeline.extractor_maps, self._pipeline.pair.extractor
        dropped: dict[str, set[str]] = {}
        for name in names:
            is_own = all(route.sent_as == name for route in self._arrivals.routes_of(name))
            if is_own and len(applied := maps.applied(name)) == 1:
                dropped[name] = applied[0].rules.keys() - applied[0].expressions.keys()
        for message in messages_naming(block.data, set().union(*dropped.values())):
            name, record = str(message.get("stream")), message.get("record")
            left = dropped.get(name, set()) & record.keys() if isinstance(record, dict) else None
            if left:
                reason = (
                    f"The {extractor} sends the column '{min(left)}' of '{name}', which its own "
                    "`stream_maps` drop."
                )
                remedy = "It seems to ignore them. Move them to a mapping of a mapper."
                yield Refusal("ignored-maps", reason, {}, [remedy], extractor.location)
                return

    def _warn(self, warnings: Iterable[Refusal]) -> None:
        for warning in warnings:
            self._context.warn(worded(warning, self._review.request, self._context.workspace))

    def _raise(self, refusals: Iterable[Refusal]) -> None:
        if found := list(refusals):
            raise RefusedError(found, self._review.request, self._context.workspace)
