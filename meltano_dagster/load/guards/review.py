"""The review of a source before a load: what has changed there, and whether the maps still hold.

It stores nothing. `SourceReview.commit` does, once the load has succeeded or the user accepts.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.guards.drift import (
    Change,
    Outlines,
    SourceRecord,
    after_load,
    compare,
    outlines_of,
)
from meltano_dagster.load.guards.exclusions import missed_exclusions
from meltano_dagster.load.guards.mappings import (
    MapProblem,
    PipelineCheck,
    Remembered,
    config_findings,
    merged,
    shapes_of,
)
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.request import LoadRequest, StateKey, StateKeyKind, route_of
from meltano_dagster.project.annotations import Annotations
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.settings.sources import Store
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.state import bookmark_of, bookmarks_in

_MOST_LINES = 20


@dataclass(frozen=True)
class SourceReview:
    """A source as it is, beside what was last accepted of it for a state ID and destination."""

    request: LoadRequest
    pipeline: Pipeline
    discovered: Selection | None
    record: SourceRecord
    accepted: Outlines | None
    """None before the first load."""
    remembered: Remembered
    is_last_destination: bool
    accept_command: str
    is_overridden: bool = False
    """Whether it was set up at launch to be unlike the usual load, so that nothing is stored."""

    @cached_property
    def check(self) -> PipelineCheck:
        """The check of the maps against the catalog."""
        return PipelineCheck(self.pipeline, self.remembered)

    @cached_property
    def source(self) -> Outlines:
        return outlines_of(self.discovered.catalog) if self.discovered else {}

    @cached_property
    def changes(self) -> Mapping[str, Change]:
        """Every change, whether or not this load accepts it."""
        changes = compare(self.accepted, self.source) if self.discovered else {}
        if self.has_own_catalog:
            return {n: Change(is_new=c.is_new, added=c.added) for n, c in changes.items()}
        return changes

    @cached_property
    def drift(self) -> Mapping[str, Change]:
        """The changes of the streams that `select_filter` lets through."""
        passing = rules.filtered(self.changes, self._patterns("select_filter"))
        return {name: change for name, change in self.changes.items() if name in passing}

    @property
    def has_own_catalog(self) -> bool:
        """Whether this run was given a catalog. What that lacks has not left the source."""
        return _is_given_for_this_run(self.pipeline.extractor, "catalog")

    @cached_property
    def subjects(self) -> frozenset[str]:
        """The streams that the load is about.

        If all the known ones are asked for, new ones count too.
        """
        chosen = {stream.id for stream in self.discovered.chosen} if self.discovered else set()
        known = {name for name in chosen if not self.drift.get(name, Change()).is_new}
        asked = self.request.streams
        if asked is not None and not (known and asked >= known):
            return asked
        return frozenset({*chosen, *self.drift})

    @cached_property
    def unaccepted(self) -> Mapping[str, Change]:
        accepted = self.subjects if self.accepts else ()
        return {name: change for name, change in self.drift.items() if name not in accepted}

    @property
    def accepts(self) -> bool:
        return self.request.options.accept_changes

    @property
    def policy(self) -> Annotations:
        return self.request.pair.extractor.annotations

    @cached_property
    def blocked_streams(self) -> frozenset[str]:
        is_on = self.policy.new_streams == "block"
        return frozenset(name for name, each in self.unaccepted.items() if each.is_new and is_on)

    @cached_property
    def blocked_columns(self) -> Mapping[str, frozenset[str]]:
        """By stream, the new columns to hold back, unselected ones too: a tap may send those."""
        if self.policy.new_columns != "block" or not self.accepted:
            return {}
        waiting = self.source.keys() & self.accepted.keys() - (
            self.subjects if self.accepts else set()
        )
        new = {name: self.source[name].beyond(self.accepted[name]) for name in waiting}
        return {name: columns for name, columns in new.items() if columns}

    @cached_property
    def absent(self) -> frozenset[str]:
        """Streams that may be asked for, and cannot be loaded: vanished ones and blocked ones."""
        return self.blocked_streams | {name for name, each in self.drift.items() if each.is_gone}

    @cached_property
    def selection(self) -> Selection | None:
        """What was discovered, less what is blocked."""
        if self.discovered and (self.blocked_streams or self.blocked_columns):
            return self.discovered.without(self.blocked_streams, self.blocked_columns)
        return self.discovered

    def sentences(self, changes: Mapping[str, Change]) -> dict[str, list[str]]:
        """By stream, what waits for the user to accept it."""
        found = {}
        for name, change in changes.items():
            lines = list(change.losses())
            if change.is_new and self.policy.new_streams == "block":
                lines.append("It is new, and is left out.")
            if self.policy.new_columns == "block":
                lines += [f"`{column}` is new, and is left out." for column in change.added]
            if lines:
                found[name] = lines
        return found

    def report(self, context: RunContext, changes: Mapping[str, Change]) -> None:
        """Warn of what waits to be accepted and of what is new, or say what this load accepts."""
        extractor = self.request.pair.extractor
        if self.accepts and (
            taken := {n: c for n, c in changes.items() if n not in self.unaccepted}
        ):
            said = {n: [*c.losses(), *_additions(c, True, True)] for n, c in taken.items()}
            limit = ", for this run alone" if self.is_overridden else ""
            context.inform(f"Accepting these changes of the {extractor}{limit}:{_listed(said)}")
            changes = {name: change for name, change in changes.items() if name not in taken}
        if waiting := self.sentences(changes):
            message = f"The source of the {extractor} has changed:{_listed(waiting)}"
            context.warn(Problem(message, f"If that is right, {self.remedy}"))
        warned = (self.policy.new_streams == "warn", self.policy.new_columns == "warn")
        if new := {n: lines for n, c in changes.items() if (lines := _additions(c, *warned))}:
            context.warn(
                Problem(
                    f"The source of the {extractor} has grown:{_listed(new)}",
                    "The annotations `new_columns: block` and `new_streams: block` hold back what "
                    "is new until you accept it.",
                )
            )

    @property
    def remedy(self) -> str:
        """The way to accept the changes, in words that complete "If that is right, ..."."""
        how = "--accept-changes (in Dagster's launchpad, `accept_changes`)."
        if self.discovered is None or self.is_overridden:
            return f"run it with {how}"
        return f"run `{self.accept_command}`, or load with {how}"

    def raise_for(self, context: RunContext, findings: Iterable[MapProblem]) -> None:
        """Stop at the first fatal finding of the maps, and otherwise warn of the others."""
        forgives = self.accepts or self.has_own_catalog
        findings = [each for each in findings if not (each.is_loss and forgives)]
        for finding in sorted(findings, key=lambda each: each.is_loss):
            if finding.is_fatal:
                hint = f"Remove it. If it is still needed elsewhere, {self.remedy}"
                problem = finding.problem
                raise ConfigurationError.of(
                    replace(problem, hint=hint) if finding.is_loss else problem
                )
        for finding in findings[:_MOST_LINES]:
            context.warn(finding.problem)
        if len(findings) > _MOST_LINES:
            more = len(findings) - _MOST_LINES
            context.warn(Problem(f"`meltano-dagster check` lists {more} more like these."))

    def commit(self, source: Outlines, streams: Iterable[str], matches: Remembered) -> None:
        """Remember the source, after a load of some `streams` or as the user accepts them."""
        if self.is_overridden or not (source or self.accepts):
            return
        names = frozenset(streams)
        matches = matches if self.accepts else merged(self.remembered, matches)
        is_narrowed = _is_given_for_this_run(self.pipeline.extractor, "select")

        def change(accepted: Outlines | None) -> Outlines:
            if self.accepts and accepted is not None:
                accepted = {n: each for n, each in accepted.items() if n not in names}
                accepted |= {n: each for n, each in source.items() if n in names}
            return after_load(accepted, source, names, self.policy, is_narrowed=is_narrowed)

        is_matched = all(self.remembered.get(stage) == each for stage, each in matches.items())
        if not (self.is_last_destination and is_matched and change(self.accepted) == self.accepted):
            self.record.update(change, matches)

    def refusals(self, context: RunContext) -> Iterator[str]:
        """Why the catalog is more likely to be broken than changed."""
        if self.discovered is None:
            return
        gone = [name for name, change in self.unaccepted.items() if change.is_gone]
        if self.accepted is None and not (self.accepts or self.is_overridden):
            gone = self._gone_since_bookmarked(context)
        known = (name for name, outline in (self.accepted or {}).items() if outline.is_selected)
        is_replaced = self.accepted and not (self.is_overridden or self.source.keys() & set(known))
        if gone and (is_replaced or not self.source):
            yield "has lost all of its streams"
        for name in sorted(self._named_outright().intersection(gone)):
            if name in self.subjects or self.accepted is None:
                yield f"has lost the stream '{name}', which its `select` names"
        if gone and not self.discovered.chosen:
            yield f"has lost all that this run is for, such as the stream '{min(gone)}'"
        for name in sorted(() if self.accepts else self.subjects - self.absent):
            outline, change = self.source.get(name), self.drift.get(name, Change())
            if change.lost_key:
                yield f"has lost the key of '{name}' ({', '.join(change.lost_key)})"
            elif outline and outline.is_hollow and name not in (self.accepted or ()):
                yield f"has no columns for '{name}', not even its key"
            elif outline and (
                new := self.blocked_columns.get(name, frozenset()) & set(outline.key)
            ):
                yield f"has a key for '{name}' that needs the blocked column '{min(new)}'"
        if self.blocked_streams and not self.discovered.flag:
            yield f"has the new stream '{min(self.blocked_streams)}', and no way to leave it out"

    def _gone_since_bookmarked(self, context: RunContext) -> list[str]:
        """The streams that have a bookmark and are gone, for a source with nothing remembered."""
        missing = self._named_outright() - self.source.keys()
        if not (key := self.request.state_key) or (self.source and not missing):
            return []
        state = context.workspace.storage.states.get(key.id).get("singer_state") or {}
        names = missing if self.source else bookmarks_in(state)
        passing = rules.filtered(names, self._patterns("select_filter"))
        return [name for name in passing if bookmark_of(state, name) is not None]

    def _named_outright(self) -> set[str]:
        patterns = map(rules.Pattern.parse, self._patterns("select"))
        return {p.stream for p in patterns if not p.excludes and not set(p.stream) & set("*?[")}

    def _patterns(self, extra: str) -> Sequence[str]:
        is_used = self.discovered and self.discovered.flag
        return (self.pipeline.extractor.settings[f"_{extra}"] or []) if is_used else []


def review_source(
    context: RunContext, request: LoadRequest, pipeline: Pipeline, selection: Selection | None
) -> SourceReview:
    """Compare before loading. This raises for a broken catalog, and for maps that would miss."""
    review = _compared(context, request, pipeline, selection)
    extractor = request.pair.extractor
    review.raise_for(context, config_findings(pipeline))
    check = review.check
    if selection is None:
        review.raise_for(context, check.ignored(context.workspace, has_catalog=False))
        if pipeline.extractor_maps.changes_rows:
            raise ConfigurationError(
                f"The {extractor} has no catalog to check its own `stream_maps` against.",
                "Add `discover` and `catalog` to its capabilities: a tap that takes `stream_maps` "
                "has both.",
                extractor.location,
            )
        return review
    for reason in review.refusals(context):
        raise ConfigurationError(
            f"The catalog of the {extractor} {reason}.",
            f"Check its config and its rights at the source. If that is right, {review.remedy}",
            extractor.location,
        )
    drift = (review.accepted, review.changes, review.blocked_columns)
    for problem in missed_exclusions(pipeline.extractor, review.selection or selection, *drift):
        raise ConfigurationError.of(problem)
    if check.is_needed:
        findings = []
        for shape in shapes_of(selection.catalog):
            change = review.changes.get(shape.name, Change())
            marked = replace(shape, is_new=change.is_new, new_columns=frozenset(change.added))
            findings += check.add(marked)
        ignored = check.ignored(context.workspace, has_catalog=True)
        review.raise_for(context, [*ignored, *findings, *check.verdict()])
    asked = request.streams
    if asked and asked <= review.absent and not (request.shard or review.accepts):
        lines = _listed(review.sentences({name: review.drift[name] for name in sorted(asked)}))
        message = f"The {extractor} has none of the streams that were asked for:{lines}"
        raise ConfigurationError(message, f"If that is right, {review.remedy}")
    shown = review.subjects | review.absent
    review.report(context, {name: each for name, each in review.drift.items() if name in shown})
    return review


def source_changes(context: RunContext, request: LoadRequest) -> Mapping[str, Sequence[str]]:
    """By stream, a sentence for each change that is not accepted. Nothing is loaded or stored."""
    pipeline = resolve_pipeline(context, request.pair)
    install_missing(context, [request.pair.extractor])
    selection = select_streams(context, pipeline.extractor, refresh=True, with_columns=False)
    review = _compared(context, request, pipeline, selection)
    return review.sentences(review.drift)


def streams_to_keep(
    context: RunContext, pipeline: Pipeline, state_key: StateKey | None, selection: Selection
) -> list[Stream]:
    """The streams that are assets: not the blocked ones, but vanished ones until it is accepted."""
    review = _compared(context, LoadRequest(pipeline.pair, state_key), pipeline, selection)
    if waiting := review.sentences(review.drift):
        message = f"The source of the {pipeline.pair.extractor} has changed:{_listed(waiting)}"
        context.warn(Problem(message, f"If that is right, run `{review.accept_command}`."))
    accepted = review.accepted or {}
    gone = [accepted[name].as_stream(name) for name, each in review.drift.items() if each.is_gone]
    return [*(review.selection or selection).chosen, *gone]


def _compared(
    context: RunContext, request: LoadRequest, pipeline: Pipeline, selection: Selection | None
) -> SourceReview:
    """The review of a source, with nothing refused or reported yet.

    A load that keeps no state is compared with the pair's own record: it may not slip by.
    """
    workspace, pair, key = context.workspace, request.pair, request.state_key
    try:
        own = StateKey.of(workspace, pair)
    except ConfigurationError:  # `el` runs a pair whose names cannot make a state ID.
        own = StateKey(route_of(pair.extractor, pair.loader))
    if key is None or key.kind is StateKeyKind.GENERATED:
        key = own
    location = pipeline.destination.location
    record = SourceRecord.of(workspace.storage.ledger, key.id, pair.extractor.name, location)
    words = ["accept", *str(pair).split(" ")] + ([] if key.id == own.id else ["--state-id", key.id])
    schedule = workspace.project.schedules.get(key.id)
    if schedule and not schedule.job and key.id not in workspace.project.jobs:
        words = ["accept", key.id]
    if (environment := workspace.environment_name) != workspace.resolver.default_environment:
        words.insert(0, f"--environment={environment}" if environment else "--no-environment")
    return SourceReview(
        *(request, pipeline, selection, record, *record.read()),
        accept_command=shlex.join(["meltano-dagster", *words]),
        is_overridden=one_off_of(workspace, request, pipeline) is not None
        or _is_given_for_this_run(pipeline.extractor, "catalog"),
    )


def _is_given_for_this_run(extractor: ResolvedPlugin, extra: str) -> bool:
    found = extractor.settings.value_of(f"_{extra}").source
    return found is not None and found.store in (Store.OVERRIDE, Store.ENV)


def _additions(change: Change, streams: bool, columns: bool) -> list[str]:
    lines = ["It is new."] if change.is_new and streams else []
    return lines + [f"`{name}` is new." for name in change.added if columns]


def _listed(sentences: Mapping[str, Sequence[str]]) -> str:
    lines = [f"{name}: {line}" for name, each in sentences.items() for line in each]
    if len(lines) > _MOST_LINES + 1:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more."]
    return "".join(f"\n  {line}" for line in lines)
