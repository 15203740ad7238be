"""The watch on an extractor's messages: the part of the review that no catalog allows.

A tap may have no catalog, or send other names, columns or kinds of message than its catalog says.
Each block is seen here before a mapper or the loader gets it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from io import BytesIO
from typing import Any

from msgspec import structs

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.guards import drift_findings as findings
from meltano_dagster.load.guards.drift import Change, Outline, change_of, gone_streams, types_in
from meltano_dagster.load.guards.mappings import (
    MapProblem,
    PipelineCheck,
    shapes_of,
    unmapped_batch,
)
from meltano_dagster.load.guards.review import (
    SourceReview,
    commit_review,
    raise_for_maps,
    report_drift,
)
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.filters import ColumnFilter, Columns, messages_naming
from meltano_dagster.singer.messages import Tally, key_of, parse_message
from meltano_dagster.singer.stream_maps import Shape

MOST_WAITING_BYTES = 128 * 2**20


class SourceWatch:
    """The check of what an extractor sends in one part of a load, before anything else gets it.

    `streams` are those that the extractor was asked for, or None if it has no catalog.
    """

    def __init__(
        self, context: RunContext, review: SourceReview, streams: Sequence[Stream] | None
    ) -> None:
        self._context = context
        self._review = review
        self._pipeline = review.pipeline
        self._extractor = review.pipeline.pair.extractor
        self._streams = streams
        self._check = PipelineCheck(review.pipeline, review.matches, sent=True)
        self._blocked_streams = review.blocked_streams
        self._seen: set[str] = set()
        self._with_rows: set[str] = set()
        self._batched: set[str] = set()
        self._open: dict[str, Shape] = {}
        """The streams whose rows may have columns that no schema lists."""
        self._blocked = ColumnFilter()
        self._source: dict[str, Outline] = {}
        self._drift: dict[str, Change] = {}
        """These two hold what the messages have shown, and no catalog has."""
        # The rest is for an extractor with no catalog.
        self._is_familiar = review.expected.outlines is not None and self._check.is_as_before
        self._unproven: Problem | None = None
        self._waiting = bytearray()
        self._last_stream = ""

    @property
    def is_needed(self) -> bool:
        review = self._review
        is_mapped = self._check.is_needed or self._pipeline.extractor_maps.is_given
        is_blocking = review.expected.policy.new_columns == "block" or bool(self._blocked_streams)
        settings = self._pipeline.extractor.settings
        may_be_stale = bool(settings["_catalog"] or settings["_use_cached_catalog"])
        return self._streams is None or is_mapped or is_blocking or may_be_stale

    @property
    def changes(self) -> Mapping[str, Sequence[str]]:
        """By stream, a sentence for each change that has not been accepted."""
        review = self._review
        own = review.absent | {stream.id for stream in self._streams or ()}
        found = findings.waiting_sentences({n: c for n, c in review.unaccepted.items() if n in own})
        if not review.accepts:
            for name, lines in findings.waiting_sentences(self._drift).items():
                found.setdefault(name, []).extend(lines)
        return found

    def passed(self, block: bytes, extracted: Tally) -> bytes:
        """What may go on, now that the tally has seen this block. Raise to stop the load."""
        if news := list(self._news(extracted)):
            for name, schema, key in news:
                self._check_schema(name, schema, key)
            if self._streams is None:
                self._unproven = next((each.problem for each in self._doubts()), None)
        for name in extracted.batched - self._batched:
            self._batched.add(name)
            self._refuse_batch(name)
        if len(extracted.rows) > len(self._with_rows):
            first = extracted.rows.keys() - self._with_rows
            self._with_rows |= first
            self._refuse_ignored_drops(block, first)
            self._check_first_rows(block, first & self._open.keys())
        block = self._blocked.passed(block)
        return self._after_waiting(block) if self._unproven or self._waiting else block

    def rest(self, extracted: Tally) -> bytes:
        """What was held back, once the extractor has ended well. Raise to withhold it for good."""
        review = self._review
        if self._streams is not None:
            report_drift(self._context, review, self._drift)
            return b""
        if self._seen:
            raise_for_maps(self._context, review, self._doubts())
            # All that passed was as safe as in the last load.
            others = (replace(each, is_fatal=False) for each in self._check.verdict())
            raise_for_maps(self._context, review, others)
        self._drift |= gone_streams(review.expected, self._source)
        report_drift(self._context, review, self._drift)
        return bytes(self._waiting)

    def commit(self) -> None:
        """Remember the source, now that the load has succeeded."""
        workspace, review = self._context.workspace, self._review
        source = {**review.source, **self._source}
        if self._streams is None:
            commit_review(
                workspace, review, source, {*source, *self._drift}, self._check.remembered
            )
        else:
            commit_review(workspace, review, source, review.subjects, review.matches)

    def _doubts(self) -> Iterator[MapProblem]:
        """With no catalog, what would stop the run if the extractor sent no other schema."""
        if not self._is_familiar:
            yield from (f for f in self._check.verdict() if f.is_fatal and not f.is_loss)
        if not self._review.accepts:
            yield from self._check.lost_columns()

    def _news(self, extracted: Tally) -> Iterator[tuple[str, Any, Any]]:
        """Each schema since the last block, and each stream that has begun without one."""
        for message in extracted.new_schemas:
            yield message["stream"], message.get("schema"), message.get("key_properties")
        if len(extracted.rows) > len(self._with_rows) or extracted.batched - self._batched:
            unannounced = {*extracted.rows, *extracted.batched} - extracted.schemas.keys()
            yield from ((name, None, None) for name in sorted(unannounced - self._seen))

    def _check_schema(self, name: str, schema: Any, key: Any) -> None:
        self._seen.add(name)
        shape = Shape.of(name, schema, is_sent=True)
        if shape.is_open and self._check.is_needed:
            self._open[name] = shape
        if self._streams is None:
            self._check_without_catalog(shape, schema, key)
            return
        origins, review = self._expected.get(name, []), self._review
        if origins and all(stream in self._blocked_streams for stream, _ in origins):
            self._refuse(f"sends the new stream '{name}' although it was left out")
        # A catalog's `db-public-users` may be sent as `public-users`.
        sources = [stream for stream, _ in origins] or self._blocked_by_table.get(_table(name), [])
        if blocked := {c for s in sources for c in review.blocked_columns.get(s, ())}:
            self._strip(name, blocked)
        for stream, listed in origins:
            # Against the catalog, the review has checked the columns that it lists.
            more = {c for c in shape.properties.keys() - listed.properties if c[:5] != "_sdc_"}
            self._note_unlisted(name, stream, more)
            if more:
                unsent = review.source[stream].unsent if stream in review.source else ()
                removed = listed.removed | {*unsent}
                listed = replace(shape, other_name=listed.other_name, removed=removed)
            self._refuse_misnamed_key(name, listed.other_name)
            sent = replace(listed, is_sent=True, new_columns=frozenset(more))
            self._raise_if_fatal(self._check.add(sent))
            self._raise_if_fatal(self._unlisted.add(sent, is_last=True) if more else ())
        if not origins:
            self._raise_if_fatal(self._unlisted.add(replace(shape, is_unlisted=True), is_last=True))
            self._raise_if_fatal(self._unlisted.near_misses())

    def _check_first_rows(self, block: bytes, streams: set[str]) -> None:
        """Check the maps against each stream's first row, since an open schema lacks columns."""
        for line in BytesIO(block):
            if not streams:
                return
            kind, message = parse_message(line)
            name, record = str(message.get("stream")), message.get("record")
            if kind == "RECORD" and name in streams and isinstance(record, dict):
                streams.remove(name)
                shape = self._open[name]
                columns = {**{column: {} for column in record}, **shape.properties}
                listed = (each for _, each in self._expected.get(name, ()))
                unsent = {c for s in listed for c in (*s.properties, *s.removed)} - columns.keys()
                shape = replace(shape, properties=columns, removed=frozenset(unsent))
                self._raise_if_fatal(self._of_rows.add(shape, is_last=True))

    @cached_property
    def _of_rows(self) -> PipelineCheck:
        return PipelineCheck(self._pipeline, sent=True)

    def _note_unlisted(self, name: str, stream: str, columns: set[str]) -> None:
        """Note the columns that a stream is sent with, and that an older catalog lacks."""
        review = self._review
        outline = self._source.get(stream) or review.source.get(stream)
        if not (outline and outline.is_selected):
            return
        expected, old = review.expected, review.expected.outline(stream)
        known = {*(outline.unlisted or ()), *(old.unlisted or ())}
        # The first load that is watched takes them as they are, unless another state ID's has.
        is_judged = old.unlisted is not None or (
            expected.accepted_columns(stream) and not old.known
        )
        if is_judged and (new := columns - old.known):
            added = {*new, *self._drift.get(stream, Change()).added}
            blocked = frozenset() if review.accepts else expected.blocked(stream, added)
            self._drift[stream] = Change(
                added=tuple(sorted(added)), blocked=blocked, is_variable=expected.varies(stream)
            )
            if blocked:
                self._strip(name, blocked)
                columns = columns - blocked
        self._source[stream] = structs.replace(outline, unlisted=tuple(sorted(known | columns)))

    def _strip(self, name: str, columns: Iterable[str]) -> None:
        earlier = self._blocked.withheld.get(name, Columns(()))
        self._blocked.withhold(name, Columns(earlier.names.union(columns)))

    def _refuse_misnamed_key(self, name: str, other: str | None) -> None:
        """Refuse an extractor's own map that goes by a name which it does not send."""
        maps = self._pipeline.extractor_maps
        if other and not maps.matching(name) and (entry := maps.primary(other)).changes_rows:
            raise ConfigurationError(
                f"The key '{entry.key}' in the `stream_maps` of the {self._extractor} does not "
                f"match the stream that it sends as '{name}'.",
                f"Did you mean '{name}'? As it stands, the data would be loaded unchanged.",
                self._extractor.location,
            )

    @cached_property
    def _blocked_by_table(self) -> Mapping[str, list[str]]:
        streams = defaultdict(list)
        for stream in self._review.blocked_columns:
            streams[_table(stream)].append(stream)
        return streams

    @cached_property
    def _unlisted(self) -> PipelineCheck:
        """The check of the streams and columns that the catalog did not foretell."""
        return PipelineCheck(self._pipeline, sent=True)

    def _raise_if_fatal(self, problems: Iterable[MapProblem]) -> None:
        raise_for_maps(self._context, self._review, [each for each in problems if each.is_fatal])

    def _check_without_catalog(self, shape: Shape, schema: Any, key: Any) -> None:
        review, name = self._review, shape.name
        outline = Outline(types_in(schema), key=key_of(key))
        if earlier := self._source.get(name):
            outline = structs.replace(outline, columns={**earlier.columns, **outline.columns})
        self._source[name] = outline
        change = change_of(review.expected, name, outline)
        self._drift[name] = change
        self._is_familiar = self._is_familiar and not (change.is_new or change.added)
        self._last_stream = name
        marked = replace(shape, is_new=change.is_new, new_columns=frozenset(change.added))
        self._raise_if_fatal(self._check.add(marked))
        if review.accepts:
            return
        if change.is_blocked:
            # Dropping its rows would let its bookmark move on without them.
            self._refuse(f"sends the new stream '{name}', and takes no catalog to leave it out by")
        changes = {name: change}
        self._raise(*findings.empty_streams(self._extractor, changes, ()))
        self._raise(*findings.broken_keys(self._extractor, changes, self._source, review.accept))
        if change.blocked:
            self._strip(name, change.blocked)

    @cached_property
    def _expected(self) -> Mapping[str, list[tuple[str, Shape]]]:
        """By each name that the extractor may send, the catalog's streams and their shapes then."""
        expected = defaultdict(list)
        discovered, maps = self._review.discovered, self._pipeline.extractor_maps
        for shape in shapes_of(discovered.catalog) if discovered else ():
            forms = [replace(shape, is_selected=True)]  # What is sent is selected.
            if shape.other_name:
                forms.append(replace(forms[0], name=shape.other_name, other_name=shape.name))
            for sent in (sent for form in forms for sent in maps.shapes(form)):
                expected[sent.name].append((shape.name, sent))
        asked = {stream.id for stream in self._streams or ()}
        return {n: [e for e in each if e[0] in asked] or each for n, each in expected.items()}

    def _sources_of(self, name: str) -> list[str]:
        origins = self._expected.get(name, [])
        is_aliased = name not in self._pipeline.extractor_maps.outputs(name) or any(
            stream != name and shape.other_name is None for stream, shape in origins
        )
        return [stream for stream, _ in origins] if origins and is_aliased else [name]

    def _refuse_batch(self, name: str) -> None:
        if problem := unmapped_batch(self._pipeline, name, self._sources_of(name)):
            raise ConfigurationError.of(problem)
        if name in self._blocked.withheld:
            self._refuse(f"sends '{name}' as batch files, out of which no new column can be left")

    def _refuse_ignored_drops(self, block: bytes, streams: Iterable[str]) -> None:
        """Refuse first rows that still have a column which the extractor's own maps drop."""
        maps = self._pipeline.extractor_maps
        dropped = {
            name: columns
            for name in streams
            if len(applied := maps.applied(name)) == 1 and self._sources_of(name) == [name]
            if (columns := {c for c, rule in applied[0].rules.items() if rule.drops})
        }
        for message in messages_naming(block, set().union(*dropped.values())):
            record = message.get("record")
            columns = dropped.get(str(message.get("stream")), set())
            if isinstance(record, dict) and (left := columns & record.keys()):
                raise ConfigurationError(
                    f"The {self._extractor} sends the column '{min(left)}' of "
                    f"'{message['stream']}', which its own `stream_maps` drop.",
                    "It seems to ignore them. Move them to a mapping of a mapper.",
                    self._extractor.location,
                )

    def _after_waiting(self, block: bytes) -> bytes:
        """Hold the output back until a later stream has shown that a key or a rule is no slip."""
        self._waiting += block
        if self._unproven is None:
            released, self._waiting = bytes(self._waiting), bytearray()
            return released
        if len(self._waiting) > MOST_WAITING_BYTES:
            hint = (
                f"The extractor has no catalog, and at most {MOST_WAITING_BYTES >> 20} MiB can "
                "wait for a stream that it does match. If one follows, give the streams that come "
                f"first keys of their own, such as `{self._last_stream}: {{}}`."
            )
            raise ConfigurationError.of(replace(self._unproven, hint=hint))
        return b""

    def _refuse(self, reason: str) -> None:
        self._raise(findings.unblockable(self._extractor, reason, self._review.accept))

    def _raise(self, *refusals: Refusal) -> None:
        if refusals:
            raise RefusedError(refusals, self._review.request, self._context.workspace)


def _table(stream: str) -> str:
    return re.split("[-.]", stream)[-1].lower()
