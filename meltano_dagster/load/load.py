"""A load from end to end: plan it, then for each part lock, check, transfer, verify, commit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import (
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
    RunCancelledError,
)
from meltano_dagster.load.capture.capture import Capture, capturing
from meltano_dagster.load.direct.direct_copy import DirectCopy, PluginRun
from meltano_dagster.load.guards.earlier_rows import rows_found_before, rows_gone
from meltano_dagster.load.guards.landing import Landing, check_landing, rows_lost
from meltano_dagster.load.guards.leftovers import warn_of_leftovers
from meltano_dagster.load.guards.stored_values import check_values
from meltano_dagster.load.guards.watch import SourceWatch
from meltano_dagster.load.plan.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.remedies import RefusedError, worded
from meltano_dagster.load.request import LoadRequest, StateKeyKind, route_of
from meltano_dagster.load.resume.issuing import Issuer
from meltano_dagster.load.resume.lookback import Lookback
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.resume.start import Start, checked_start, given_state
from meltano_dagster.load.stored.table_notes import note_window
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.ends import Sink, Source, extractor_source, loader_sink
from meltano_dagster.load.transfer.pace import bottleneck_of, remember_pace
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.load.transfer.sent_streams import remember_sent_streams
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import LoadEnded, Notice
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.logs import remove_logs_before
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.state import State
from meltano_dagster.singer.state_policy import StoredState
from meltano_dagster.storage.session import StateSession


def load(context: RunContext, request: LoadRequest) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not.

    If a guard holds some streams back, the others load, and then this raises `RefusedError`.
    """
    pair, key = request.pair, request.state_key
    if request.window:
        windowed = context.workspace.with_settings(pair.extractor.name, request.window)
        context = context.within(windowed)
    name = key.id if key else route_of(pair.extractor, pair.loader)
    with context.logged(name), Inspector(context) as inspector:
        plan = plan_load(context, request, inspector)
        if plan.one_off and key:
            context.inform(
                f"With {plan.one_off.description}, this run keeps its progress aside, and leaves "
                f"the bookmarks of '{key.id}' as they are."
            )
        errors = _load_parts(context, plan, inspector)
        if all(isinstance(error, PluginFailedError | RefusedError) for error in errors.values()):
            _remove_old_history(context, name)
        _raise_for(context, plan, errors)


def _load_part(context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector) -> None:
    resumption = Resumption(context, plan, part)
    outcome, session, succeeded = None, None, False
    try:
        with (
            _locked(context, plan, resumption) as session,
            plan.source_for(context, part) as source,
        ):
            policy = session.policy if session else resumption.policy(StoredState())
            start = checked_start(context, plan, resumption, policy, inspector, source)
            if session:
                session.follow(start.policy)
            state = given_state(context, plan, start.policy)
            with capturing(context, plan, start.part, state, source) as capture:
                outcome = _transfer_and_verify(
                    context, plan, start, session, inspector, source, capture
                )
                capture.checked(outcome.account, has_lost_rows=bool(outcome.losses))
                _raise_if_failed(context, plan, start, session, outcome)
                _commit(context, plan, start, session, outcome)
                capture.committed(session.state if session else outcome.account.confirmed or {})
        succeeded = True
    finally:
        if outcome:
            context.emit(_ended(context, plan, session, outcome, succeeded=succeeded))
    if outcome.held:
        raise RefusedError(outcome.held, plan.request, context.workspace)


@contextmanager
def _locked(
    context: RunContext, plan: LoadPlan, resumption: Resumption
) -> Iterator[StateSession | None]:
    """Hold the state ID, if there is one, and the loader's database file, if it has one."""
    workspace, key, options = context.workspace, plan.request.state_key, plan.request.options
    session = None
    if key:
        session = workspace.storage.session(
            key.id,
            run_id=context.run_id,
            trigger=context.trigger,
            # Another run may have generated the same ID in the same second.
            force=options.force or key.kind is StateKeyKind.GENERATED,
            wait=context.waiter(f"the run that holds '{key.id}'") if options.waits else None,
            save=options.save_state,
            policy_for=resumption.policy,
            shard=resumption.shard,
            on_lock=resumption.on_lock,
        )
    files = files_written(workspace, plan.pipeline.loader, workspace.cwd)
    # Always in this order, so that two runs cannot wait for each other.
    with session or nullcontext(), holding(context, files):
        yield session


@dataclass(frozen=True)
class _Outcome:
    """What one part sent, and what the destination was then found to have."""

    part: Part
    account: Account
    watch: SourceWatch
    lookback: Lookback
    landings: Sequence[Landing]
    held: Sequence[Refusal]

    @property
    def losses(self) -> dict[str, str]:
        return {each.route.id: each.loss for each in self.landings if each.loss}


def _transfer_and_verify(
    context: RunContext,
    plan: LoadPlan,
    start: Start,
    session: StateSession | None,
    inspector: Inspector,
    connection: SourceConnection,
    capture: Capture,
) -> _Outcome:
    part = start.part
    watch = SourceWatch(context, plan.review, part.routes)
    lookback = Lookback.of(plan, start, capture.state)

    with closing(SentRows(context, plan, part, inspector)) as sent:
        issuer = Issuer(context.workspace.storage.ledger, plan, start, sent)

        def confirmed(state: State) -> None:
            sent.confirm(state)
            issuer.at_checkpoint()
            if session:
                session.checkpoint(lookback.rewind.undone(state))

        def plugins(run: PluginRun) -> Account:
            its_watch = None if run.is_repeat else watch  # A watch counts for one run.
            source = extractor_source(context, run.plan, run.part, run.state, its_watch)
            source = Source(
                run.replay or source.command, [*capture.stages, *source.stages], source.tally
            )
            sink = loader_sink(context, run.plan, [*run.stages, *stages], confirmed)
            return transfer(context, run.plan, run.part, source, sink)

        stages = [sent, lookback.newest, _Saving(session, start)] if session else [sent]
        context.inform(f"Running {part.label}.")
        listeners = Sink(stages, confirmed=confirmed)
        direct = DirectCopy(context, capture.plan, part, connection, inspector, sent, listeners)
        account = direct.transfer(lookback.rewind.given(), plugins)
        if isinstance(account.error, RunCancelledError):
            return _Outcome(part, account, watch, lookback, [], start.held)

        is_complete = account.error is None
        with inspector.visit():
            inspector.prepare_for(rows_found_before(account.loaded_routes, start.findings))
            check = partial(check_landing, inspector, sent=sent, before=start.findings)
            landings = [
                check(route, is_complete=is_complete, counts=context.reports_assets)
                for route in account.loaded_routes
            ]
            if is_complete:
                landings = check_values(context, plan, part, inspector, sent, landings)
                warn_of_leftovers(context, plan, account, inspector)
            reached = lookback.rewind.undone(account.confirmed or {})
            gone = issuer.at_end(inspector, landings, account, reached)
    landings = [replace(each, doubt=gone.get(each.route.id, each.doubt)) for each in landings]
    held = [*start.held, rows_gone(plan, gone)] if gone else start.held
    return _Outcome(part, account, watch, lookback, landings, held)


@dataclass
class _Saving(Stage):
    """The stage that ties a transfer to its state: it stops if that can no longer be saved."""

    session: StateSession
    start: Start
    has_sent: bool = False

    def passed(self, block: Block) -> Iterable[Block]:
        if not self.has_sent:
            self.has_sent = True
            self.session.before_sending()
            self.start.resumption.note_that_it_runs(self.session.policy)
        return [block]

    def tick(self) -> None:
        self.session.raise_if_failed()


def _raise_if_failed(
    context: RunContext,
    plan: LoadPlan,
    start: Start,
    session: StateSession | None,
    outcome: _Outcome,
) -> None:
    """Raise if a plugin failed or rows are missing, once their bookmarks have been put back."""
    losses = outcome.losses
    if session and losses:
        session.revert(losses, start.resumption.with_lineage(session.policy))
    lost = rows_lost(plan, outcome.landings) if losses else None
    first = outcome.account.error or lost
    if first is None:
        return
    if lost and lost is not first:
        context.report(lost)
    for refusal in outcome.held:
        context.report(worded(refusal, plan.request, context.workspace))
    raise first


def _commit(
    context: RunContext,
    plan: LoadPlan,
    start: Start,
    session: StateSession | None,
    outcome: _Outcome,
) -> None:
    """Save the state, and remember the source and the pace for the next load."""
    workspace, pair = context.workspace, plan.request.pair
    part, account = outcome.part, outcome.account
    if session and not account.is_confirmed:
        context.warn(
            Problem(
                f"The {pair.loader} never confirmed the last state of the {pair.extractor}.",
                "The next run starts from the last one that it did confirm.",
                code="state-unconfirmed",
            )
        )
    if line := bottleneck_of(workspace, plan, part, account):
        context.inform(line)
    if session:
        details = {
            "extractor": pair.extractor.name,
            "loader": pair.loader.name,
            "environment": workspace.environment_name,
            "rows": account.rows,
            "read_again": outcome.lookback.read_again,
        }
        session.commit(details, sent=account.rows)
        outcome.lookback.commit(context, plan, session.stored.state)
        remember_sent_streams(workspace, plan, account.rows, account.routes.sent_names)
        if problem := session.why_aside():
            context.warn(problem)
    outcome.watch.commit()
    remember_pace(workspace, plan, part, account)
    note_window(workspace, plan.pipeline, plan.request, account.rows)


def _ended(
    context: RunContext,
    plan: LoadPlan,
    session: StateSession | None,
    outcome: _Outcome,
    *,
    succeeded: bool,
) -> LoadEnded:
    """The report of a part, with the bookmarks that the next such load would start from."""
    account, pair, key = outcome.account, plan.request.pair, plan.request.state_key
    state = session.state if session else account.confirmed or {}
    landed: set[str] = set()
    if account.error is None and outcome.losses:  # The load has failed, but the others are whole.
        landed = set(account.results)
    elif account.error and not plan.pipeline.destination.overwrites:
        landed = account.finished(plan.selection.catalog if plan.selection else None)
    read_again = set(outcome.lookback.read_again)
    verifications = {each.route.id: each.verification for each in outcome.landings}
    streams = {
        id_: replace(
            account.described(id_, state, with_columns=context.reports_assets),
            verification=verifications.get(id_),
            has_landed=id_ in landed,
            is_read_again=id_ in read_again,
        )
        for id_ in account.results
    }
    for id_ in outcome.losses.keys() & landed:
        streams[id_] = replace(streams[id_], has_landed=False)
    drift = dict(outcome.watch.changes)
    for each in outcome.landings:
        if each.altered:
            drift[each.route.id] = [*drift.get(each.route.id, ()), *each.altered]
    return LoadEnded(
        label=outcome.part.label,
        extractor=pair.extractor.name,
        loader=pair.loader.name,
        state_id=key.id if key else None,
        succeeded=succeeded,
        seconds=account.seconds,
        streams=streams,
        drift=drift,
        timing=account.timing,
    )


def _load_parts(
    context: RunContext, plan: LoadPlan, inspector: Inspector
) -> dict[str, MeltanoDagsterError]:
    """Run the parts side by side, and return the error of each that failed, by its label.

    A shard that fails leaves the others to finish and to save their work.
    """

    def error_of(part: Part) -> MeltanoDagsterError | None:
        try:
            _load_part(context, plan, part, inspector)
        except MeltanoDagsterError as error:
            return error
        return None

    if len(plan.parts) > 1:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(len(plan.parts)) as pool:
            errors = list(pool.map(error_of, plan.parts))
    else:
        errors = list(map(error_of, plan.parts))
    return {part.label: error for part, error in zip(plan.parts, errors, strict=True) if error}


def _raise_for(context: RunContext, plan: LoadPlan, errors: dict[str, MeltanoDagsterError]) -> None:
    """Raise the first failure or, if nothing failed, all the refusals. Report the rest."""
    held, failures = list(plan.held), {}
    for label, error in errors.items():
        if isinstance(error, RefusedError):
            held += error.refusals
        else:
            failures[label] = error
    refused = RefusedError(held, plan.request, context.workspace) if held else None
    first = next(iter(failures.values()), refused)
    for label, error in failures.items():
        if str(error) != str(first):
            context.emit(Notice("error", f"{label}: {error}", error.problem.code))
    if refused and failures:
        context.report(refused)
    if first:
        raise first


def _remove_old_history(context: RunContext, state_id: str) -> None:
    """Apply the project's retention. A fault here is none of the run's, so it only warns."""
    workspace = context.workspace
    try:
        retention = workspace.retention()
        remove_logs_before(workspace.directory, retention.cutoff)
        workspace.storage.states.prune(state_id, retention)
    except MeltanoDagsterError as error:
        context.warn(Problem(f"Old history was not removed. {error}", code="history-kept"))
