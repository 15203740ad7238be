"""The masks, judged on each stream as the extractor sends it.

Nothing waits here: a stream passes, or stops the run, before a mapper or the loader gets its rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from msgspec.structs import replace

from meltano_dagster.load.guards.arrivals import Arrivals
from meltano_dagster.load.guards.drift import Change, Outline, change_of, types_in
from meltano_dagster.load.guards.mappings import Found, Offered, judge_streams, verdict_of
from meltano_dagster.load.guards.mask_stages import Masks, Remembered
from meltano_dagster.load.guards.review import SourceReview
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import column_types
from meltano_dagster.singer.messages import key_of
from meltano_dagster.singer.unmatched import IN_CLEAR


class MaskWatch(Stage):
    """The stage that judges the streams which no catalog has foretold as they are."""

    def __init__(self, context: RunContext, review: SourceReview, arrivals: Arrivals) -> None:
        self._context, self._review, self._arrivals = context, review, arrivals
        self._pipeline, self._extractor = review.pipeline, review.pipeline.pair.extractor
        self._masks = masks = Masks.of(review.pipeline, review.matches, is_whole=False)
        self._stages = masks.maps[1:]  # What is sent has been through the extractor's own maps.
        self._passed: dict[str, set[str]] = defaultdict(set)
        self._batched: set[str] = set()
        self._unchecked: Found = []
        has_unjudged_exclusions = masks.select.masks.texts and not review.selection
        self.is_needed = bool(masks.has_maps or has_unjudged_exclusions or review.held)
        if review.selection:  # A key's streams that are gone, or were not asked for, will not come.
            known = (each for stage in self._stages for each in stage.evidence.before.values())
            self._note_as_judged(set().union(*known) - arrivals.routes.by_id.keys())

    @property
    def matches(self) -> Remembered:
        """What to remember of the masks. With no catalog, only the messages have shown it."""
        return self._masks.to_remember(self._passed) if self._passed else self._review.matches

    def passed(self, block: Block) -> Iterable[Block]:
        if self.is_needed and (refusals := list(self._refusals(block))):
            raise RefusedError(refusals, self._review.request, self._context.workspace)
        return [block]

    def rest(self) -> Iterable[Block]:
        """With no catalog, a key whose stream never came only warns: all that came has passed."""
        if self._passed:
            found = [*self._unchecked, *judge_streams(self._stages, None, [])]
            for warning in verdict_of(self._pipeline, found).warnings:
                self._context.warn(worded(warning, self._review.request, self._context.workspace))
        return ()

    def _refusals(self, block: Block) -> Iterator[Refusal]:
        arrivals = self._arrivals
        found = [each for arrival in arrivals.latest for each in self._judged(*arrival)]
        self._unchecked += [each for each in found if each[1].code == "unchecked-mapping"]
        yield from verdict_of(self._pipeline, found).refusals
        for route in (route for name, _ in arrivals.latest for route in arrivals.routes_of(name)):
            # A tap may send a stream that is held back, although it was not asked for it.
            yield from (refusal for refusal in self._review.held if route.id in refusal.streams)
            yield from self._misnamed_key(route)
        if arrivals.begun and self._pipeline.extractor_maps.is_given:
            yield from self._ignored_drops(block)
        for name in arrivals.tally.batched - self._batched:
            self._batched.add(name)
            yield from self._unmapped_batch(name)

    def _note_as_judged(self, streams: Set[str]) -> None:
        """Take the catalog's word for some streams, so that no key is still waiting for them."""
        for stage in self._stages:
            for key in (entry.key for entry in stage.masks.maps.entries):
                expected = stage.evidence.before.get(key)
                if expected is not None and (not expected or not expected.isdisjoint(streams)):
                    stage.evidence.note(key, expected & streams)

    def _judged(self, name: str, message: Mapping[str, Any]) -> Found:
        schema = message.get("schema")
        if self._review.selection is None:
            stream = self._without_catalog(name, schema, key_of(message.get("key_properties")))
            return judge_streams(self._stages, self._masks.select, [stream])
        routes = self._arrivals.routes_of(name)
        streams = [each for route in routes for each in self._beside_catalog(name, schema, route)]
        if not routes:  # It may be any of the catalog's streams.
            streams = [Offered(name, name, schema, Change(is_new=True))]
        return judge_streams(self._stages, None, streams) if streams else []

    def _without_catalog(self, name: str, schema: Any, key: tuple[str, ...]) -> Offered:
        outline = Outline(types_in(schema), key=key)
        self._passed[name].update(outline.columns)
        change = change_of(self._review.expected, name, outline)
        change = self._masks.widened(change, name, outline.columns)
        if self._review.accepts:
            change = replace(change, blocked=frozenset())
        excluded = self._masks.select.masks.columns(name, schema, key)
        return Offered(name, name, schema, change, excluded, key)

    def _beside_catalog(self, name: str, schema: Any, route: StreamRoute) -> Iterator[Offered]:
        """A stream is judged again if it comes unasked, under another name, or with more."""
        review = self._review
        unlisted = self._arrivals.unlisted(route, name, schema)
        sent, unsent = column_types(schema), review.source.get(route.id, Outline()).unsent
        is_as_judged = route.sent_as == route.id == route.stream.name and route.stream.selected
        if is_as_judged and not unlisted and sent.keys().isdisjoint(unsent):
            self._note_as_judged({route.id})
            return
        blocked = review.blocked_columns.get(route.id, frozenset())
        blocked |= review.expected.blocked(route.id, unlisted)
        own_maps = self._pipeline.extractor_maps.applied(route.sent_as)
        left_out = set(unsent).union(*(entry.rules for entry in own_maps)) - sent.keys()
        left_out |= self._masks.select.masks.columns(route.id, schema, ()).keys()
        change = Change(added=tuple(unlisted), blocked=blocked)
        yield Offered(route.id, name, schema, change, left_out)

    def _misnamed_key(self, route: StreamRoute) -> Iterator[Refusal]:
        """An extractor's own key that goes by a name under which it does not send the stream."""
        maps = self._pipeline.extractor_maps
        for entry in map(maps.primary, {route.id, route.stream.name} - {route.sent_as}):
            if entry.changes_rows and not maps.matching(route.sent_as):
                what = f"sends as '{route.sent_as}' the stream that its key '{entry.key}' is for"
                remedy = f"Did you mean '{route.sent_as}'? {IN_CLEAR}"
                yield self._refusal("misspelt-name", what, remedy)

    def _ignored_drops(self, block: Block) -> Iterator[Refusal]:
        """First rows that still have a column which the extractor's own maps drop."""
        for name in self._arrivals.begun:
            applied = self._pipeline.extractor_maps.applied(name)
            is_own = all(route.sent_as == name for route in self._arrivals.routes_of(name))
            if is_own and len(applied) == 1:
                dropped = applied[0].rules.keys() - applied[0].expressions.keys()
                records = (m.record for m in block.messages if m.stream == name and m.record)
                for column in sorted(dropped.intersection(next(records, ()))):
                    what = f"sends '{name}.{column}', which its own `stream_maps` drop"
                    remedy = "It seems to ignore them. Move them to a mapping of a mapper."
                    yield self._refusal("ignored-maps", what, remedy)

    def _unmapped_batch(self, sent: str) -> Iterator[Refusal]:
        """The SDK hands on a `BATCH` file as it is, whatever the maps say."""
        names = [route.sent_as for route in self._arrivals.routes_of(sent)] or [sent]
        for masks in (stage.masks for stage in self._masks.maps):
            maps = masks.maps
            if any(e.changes_rows for n in names for e in (maps.primary(n), *maps.applied(n))):
                what = f"sends '{sent}' as batch files, to which {masks.title} cannot be applied"
                yield self._refusal("batch-unmasked", what, "Remove its `batch_config`.")
            is_own = maps is self._pipeline.extractor_maps
            names = [sent] if is_own else [out for name in names for out in maps.outputs(name)]

    def _refusal(self, code: str, what: str, remedy: str) -> Refusal:
        extractor = self._extractor
        return Refusal(code, f"The {extractor} {what}.", {}, [remedy], extractor.location)
