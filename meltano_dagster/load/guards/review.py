"""The review of a source before a load: what has changed there, and whether the maps still hold.

It stores nothing. `commit_review` does, once the load has succeeded or the user accepts.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.load.guards import drift_findings as findings
from meltano_dagster.load.guards.drift import (
    Expected,
    Outlines,
    after_accepting,
    after_load,
    compare,
    holding_back,
    outlines_of,
)
from meltano_dagster.load.guards.drift_findings import Changes
from meltano_dagster.load.guards.mappings import judge_catalog, judge_settings
from meltano_dagster.load.guards.masks import Remembered, Verdict
from meltano_dagster.load.plan.discovery import Selection, select_streams
from meltano_dagster.load.plan.one_off import one_off_of
from meltano_dagster.load.plan.pipeline import Pipeline, resolve_pipeline
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.request import LoadRequest, StateKey, route_of
from meltano_dagster.load.stored.contract import (
    Baseline,
    Party,
    SourceContract,
    digest_of,
    read_contract,
    update_contract,
)
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import install_missing
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.settings.sources import Store
from meltano_dagster.singer import rules
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.singer.state import bookmark_of, bookmarks_in


class SourceReview(Struct, frozen=True):
    """A source as it is, beside what was last accepted of it."""

    request: LoadRequest
    pipeline: Pipeline
    contract: SourceContract
    party: Party
    expected: Expected
    discovered: Selection | None
    source: Outlines
    changes: Changes
    """Every change, whether or not this load accepts it."""
    drift: Changes
    """Those of the streams that `select_filter` lets through."""
    subjects: frozenset[str]
    """The streams that the load is about."""
    unaccepted: Changes
    """The drift that this load does not accept."""
    blocked_columns: Mapping[str, frozenset[str]]
    absent: frozenset[str]
    """Streams that may be asked for and are not loaded: gone, blocked, or variable and empty."""
    selection: Selection | None
    """What was discovered, less what is absent or blocked."""
    matches: Remembered
    """What the masks have matched, in earlier loads and in the catalog."""
    is_overridden: bool
    """Whether it was set up at launch to be unlike the usual load, so that nothing is stored."""
    held: Sequence[Refusal] = ()
    """The refusals that hold back some of its streams."""

    @property
    def accepts(self) -> bool:
        return self.request.options.accept_changes

    @property
    def blocked_streams(self) -> frozenset[str]:
        return frozenset(name for name, change in self.unaccepted.items() if change.is_blocked)

    @property
    def held_streams(self) -> frozenset[str]:
        return frozenset(name for refusal in self.held for name in refusal.streams)

    @property
    def accept(self) -> Remedy:
        """The run that accepts the changes. Only a load sees what no catalog or usual run has."""
        if self.discovered is None or self.is_overridden:
            return Remedy("If that is right", "run", options={"accept_changes": True})
        return Remedy("If that is right", "accept")


def review_source(
    context: RunContext, request: LoadRequest, pipeline: Pipeline, discovered: Selection | None
) -> SourceReview:
    """Compare before loading. This raises for what stops every stream."""
    workspace = context.workspace
    review = compare_source(workspace, request, pipeline, discovered)
    held = _heeded(context, review, judge_settings(workspace, pipeline))
    held += _refusals(workspace, review)
    # Before the masks are judged, or a broken catalog would be blamed on them.
    _raise_if_for_all(workspace, review, held)
    masks = judge_masks(review)
    held += _heeded(context, review, masks)
    _raise_if_for_all(workspace, review, held)
    review = replace(review, held=held, matches={**review.matches, **masks.matches})
    shown = (review.subjects | review.absent) - review.held_streams
    report_drift(context, review, _only(review.drift, shown))
    return review


def compare_source(
    workspace: Workspace, request: LoadRequest, pipeline: Pipeline, discovered: Selection | None
) -> SourceReview:
    """The review of a source, with nothing refused or reported yet."""
    extractor = request.pair.extractor
    party = Party(_state_id(workspace, request), digest_of(pipeline.destination.location))
    contract = read_contract(workspace, extractor.name, party.state_id)
    has_own_catalog = _is_given_for_this_run(pipeline.extractor, "catalog")
    expected = replace(contract.expected(party, extractor.annotations), is_partial=has_own_catalog)
    source = outlines_of(discovered.catalog) if discovered else {}
    changes = compare(expected, source) if discovered else {}
    drift = _only(
        changes, rules.filtered(changes, _patterns(pipeline, discovered, "select_filter"))
    )
    subjects = _subjects(request.streams, discovered, drift)
    accepted = subjects if request.options.accept_changes else frozenset()
    unaccepted = {name: change for name, change in drift.items() if name not in accepted}
    blocked_columns = {
        name: change.blocked
        for name, change in changes.items()
        if change.blocked and name not in accepted
    }
    left_out = {name for name, change in unaccepted.items() if change.is_blocked}
    left_out |= {name for name, change in drift.items() if change.is_empty and change.is_variable}
    gone = {name for name, change in drift.items() if change.is_gone}
    # An asset outlives its variable stream, which the contract forgets as soon as it has gone.
    gone |= {
        name
        for name in request.streams or ()
        if name not in source and expected.policy.varies(name)
    }
    selection = discovered
    if discovered and (left_out or blocked_columns):
        selection = discovered.without(left_out, blocked_columns)
    return SourceReview(
        request=request,
        pipeline=pipeline,
        contract=contract,
        party=party,
        expected=expected,
        discovered=discovered,
        source=source,
        changes=changes,
        drift=drift,
        subjects=subjects,
        unaccepted=unaccepted,
        blocked_columns=blocked_columns,
        absent=frozenset(left_out | gone),
        selection=selection,
        matches=contract.matches(party),
        is_overridden=has_own_catalog or one_off_of(workspace, request, pipeline) is not None,
    )


def _only(changes: Changes, streams: Collection[str]) -> Changes:
    return {name: change for name, change in changes.items() if name in streams}


def _state_id(workspace: Workspace, request: LoadRequest) -> str:
    """A load that keeps no state is compared as the pair's own: it may not slip by."""
    pair = request.pair
    try:
        return request.state_id or StateKey.of(workspace, pair).id
    except ConfigurationError:  # `el` runs a pair whose names cannot make a state ID.
        return route_of(pair.extractor, pair.loader)


def _subjects(
    asked: frozenset[str] | None, discovered: Selection | None, drift: Changes
) -> frozenset[str]:
    """If all the known streams are asked for, the load is about the new and the gone ones too."""
    chosen = {stream.id for stream in discovered.chosen} if discovered else set()
    known = chosen - {name for name, change in drift.items() if change.is_new}
    if asked is None or (known and asked >= known):
        return frozenset({*chosen, *drift})
    return asked


def _refusals(workspace: Workspace, review: SourceReview) -> Iterator[Refusal]:
    """Why the catalog, or a part of it, is more likely to be broken than changed."""
    discovered, extractor, accept = review.discovered, review.request.pair.extractor, review.accept
    if discovered is None:
        return
    gone = _gone(workspace, review)
    expected = {name for name, each in (review.expected.outlines or {}).items() if each.is_selected}
    is_replaced = expected and expected.isdisjoint(review.source) and not review.is_overridden
    if gone and (is_replaced or not review.source):
        yield findings.lost_source(extractor, "all of its streams", accept)
        return
    yield from findings.lost_streams(extractor, gone & _named_outright(review), accept)
    if gone and not discovered.chosen:
        what = f"all that this run is for, such as the stream '{min(gone)}'"
        yield findings.lost_source(extractor, what, accept)

    own = _only(review.unaccepted, review.subjects)
    yield from findings.empty_streams(extractor, own, discovered.printed)
    yield from findings.broken_keys(extractor, own, review.source, accept)
    if review.blocked_streams and not discovered.flag:
        what = f"has the new stream '{min(review.blocked_streams)}', and no way to leave it out"
        yield findings.unblockable(extractor, what, accept)

    asked = review.request.streams or frozenset()
    waiting = findings.waiting_sentences(_only(own, asked))
    if waiting and asked <= review.absent and not review.request.shard:
        reason = f"The {extractor} has none of the streams that were asked for:"
        yield Refusal("streams-absent", reason + findings.listed_sentences(waiting), {}, [accept])


def _gone(workspace: Workspace, review: SourceReview) -> set[str]:
    """The streams of this load that are gone, and were not expected to go."""
    if review.expected.outlines is not None:
        changes = review.unaccepted.items()
        gone = {name for name, change in changes if change.is_gone and name in review.subjects}
    elif review.accepts or review.is_overridden:
        gone = set()
    else:
        gone = _gone_since_bookmarked(workspace, review)
    return {name for name in gone if not review.expected.policy.varies(name)}


def _gone_since_bookmarked(workspace: Workspace, review: SourceReview) -> set[str]:
    """The streams that have a bookmark and are gone, for a state ID with no baseline."""
    key = review.request.state_key
    missing = _named_outright(review) - review.source.keys()
    if key is None or (review.source and not missing):
        return set()
    state = workspace.storage.states.singer_state(key.id)
    names = missing if review.source else bookmarks_in(state)
    passing = rules.filtered(names, _patterns(review.pipeline, review.discovered, "select_filter"))
    return {name for name in passing if bookmark_of(state, name) is not None}


def _named_outright(review: SourceReview) -> set[str]:
    patterns = map(rules.Pattern.parse, _patterns(review.pipeline, review.discovered, "select"))
    return {each.stream for each in patterns if not (each.excludes or rules.is_glob(each.stream))}


def _patterns(pipeline: Pipeline, discovered: Selection | None, extra: str) -> Sequence[str]:
    is_used = discovered and discovered.flag
    return (pipeline.extractor.settings[f"_{extra}"] or []) if is_used else []


def _is_given_for_this_run(extractor: ResolvedPlugin, extra: str) -> bool:
    found = extractor.settings.value_of(f"_{extra}").source
    return found is not None and found.store in (Store.OVERRIDE, Store.ENV)


def judge_masks(review: SourceReview) -> Verdict:
    """The verdict of the masks on the catalog, given what they have matched before."""
    pipeline, extractor = review.pipeline, review.request.pair.extractor
    if review.selection:
        sent_names = review.contract.sent.names
        return judge_catalog(
            pipeline, review.selection, review.matches, review.source, review.changes, sent_names
        )
    if not pipeline.extractor_maps.changes_rows:
        return Verdict()
    reason = f"The {extractor} has no catalog to check its own `stream_maps` against."
    remedy = (
        "Add `discover` and `catalog` to its capabilities: a tap that takes `stream_maps` has both."
    )
    return Verdict([Refusal("no-catalog", reason, {}, [remedy], extractor.location)])


def foreseen_masks(workspace: Workspace, pipeline: Pipeline, discovered: Selection) -> Verdict:
    """The verdict of the pair's next run. With storage out of reach, that of its first."""
    try:
        review = compare_source(workspace, LoadRequest(pipeline.pair, None), pipeline, discovered)
    except (ConfigurationError, StorageError):
        return judge_catalog(pipeline, discovered, {}, outlines_of(discovered.catalog), {}, {})
    return judge_masks(review)


def _heeded(context: RunContext, review: SourceReview, verdict: Verdict) -> list[Refusal]:
    """Give a verdict's warnings, and return those of its refusals that concern this load."""
    for warning in verdict.warnings:
        context.warn(worded(warning, review.request, context.workspace))
    subjects = review.subjects
    return [r for r in verdict.refusals if not r.streams or not subjects.isdisjoint(r.streams)]


def _raise_if_for_all(workspace: Workspace, review: SourceReview, held: Sequence[Refusal]) -> None:
    if not all(refusal.streams for refusal in held):
        raise RefusedError(held, review.request, workspace)


def report_drift(context: RunContext, review: SourceReview, changes: Changes) -> None:
    """Warn of what waits to be accepted and of what is new, or say what this load accepts."""
    request, extractor = review.request, review.request.pair.extractor
    taken = {name for name in changes if review.accepts and name not in review.unaccepted}
    if sentences := findings.all_sentences(_only(changes, taken)):
        limit = ", for this run alone" if review.is_overridden else ""
        lines = findings.listed_sentences(sentences)
        context.inform(f"Accepting these changes of the {extractor}{limit}:{lines}")
    others = _only(changes, changes.keys() - taken)
    warnings = list(findings.changed_source(extractor, others, review.accept))
    if review.expected.outlines is not None:  # To a first load, everything is new.
        warnings += findings.grown_source(extractor, others, resuming_streams(review))
    for warning in warnings:
        context.warn(worded(warning, request, context.workspace))


def resuming_streams(review: SourceReview) -> frozenset[str]:
    """The streams whose earlier rows this load does not read again."""
    request = review.request
    if review.discovered is None or request.state_key is None or request.options.full_refresh:
        return frozenset()
    chosen = review.discovered.chosen
    return frozenset(s.id for s in chosen if s.resumes or s.is_log_based) - request.resync


def commit_review(
    workspace: Workspace,
    review: SourceReview,
    source: Outlines,
    streams: Collection[str],
    matches: Remembered,
) -> None:
    """Remember the source, after a load of some `streams` or as the user accepts them."""
    if review.is_overridden or not (source or review.accepts):
        return
    extractor, party = review.request.pair.extractor, review.party
    is_narrowed = _is_given_for_this_run(review.pipeline.extractor, "select")
    after = after_accepting if review.accepts else after_load

    def change(contract: SourceContract) -> SourceContract:
        expected = contract.expected(party, extractor.annotations)
        outlines = after(expected, source, streams, is_narrowed=is_narrowed)
        outlines = holding_back(expected, source, outlines, review.held_streams)
        return contract.amended(party, Baseline(outlines, {**contract.matches(party), **matches}))

    update_contract(workspace, extractor.name, review.contract, change)


def source_changes(context: RunContext, request: LoadRequest) -> Mapping[str, Sequence[str]]:
    """By stream, a sentence for each change that is not accepted. Nothing is loaded or stored."""
    pipeline = resolve_pipeline(context, request.pair)
    install_missing(context, [request.pair.extractor])
    discovered = select_streams(context, pipeline.extractor, refresh=True, with_columns=False)
    review = compare_source(context.workspace, request, pipeline, discovered)
    return findings.waiting_sentences(review.drift)


def streams_to_keep(
    context: RunContext, pipeline: Pipeline, state_key: StateKey | None, discovered: Selection
) -> list[Stream]:
    """The streams that are assets: not the blocked ones, but lost ones until that is accepted."""
    request = LoadRequest(pipeline.pair, state_key)
    review = compare_source(context.workspace, request, pipeline, discovered)
    masks = judge_settings(context.workspace, pipeline)
    masks = masks if masks.refusals else judge_masks(review)
    extractor, drift = pipeline.pair.extractor, review.drift
    empty = {name for name, change in drift.items() if change.is_empty}
    changes = [
        *findings.empty_streams(extractor, drift, discovered.printed),
        *findings.changed_source(extractor, _only(drift, drift.keys() - empty), review.accept),
    ]
    for warning in (*masks.refusals, *masks.warnings, *changes):
        context.warn(worded(warning, request, context.workspace))
    lost = empty | {name for name, each in drift.items() if each.is_gone and not each.is_variable}
    present = [each for each in (review.selection or discovered).chosen if each.id not in lost]
    return [*present, *(review.expected.outline(name).as_stream(name) for name in sorted(lost))]
