"""A load from end to end: plan it, and then for each part lock, transfer, verify and commit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import (
    ConfigurationError,
    Location,
    MeltanoDagsterError,
    PluginFailedError,
    Problem,
)
from meltano_dagster.files import read_json, read_text
from meltano_dagster.load.guards.landing import Landing, LandingResult
from meltano_dagster.load.guards.log_based import refuse_split_log, reserve_slot
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.plan.resuming import Resumption
from meltano_dagster.load.request import LoadRequest, StateKeyKind, route_of
from meltano_dagster.load.transfer.sent_streams import remember_sent_streams
from meltano_dagster.load.transfer.transfer import Transfer
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.launching import private_json, taking_turns
from meltano_dagster.runtime.logs import remove_logs_before
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.state import State
from meltano_dagster.singer.state_policy import StatePolicy, StoredState
from meltano_dagster.storage.session import StateSession


def load(context: RunContext, request: LoadRequest) -> None:
    """Run a pair. A `LoadEnded` event reports it, or each of its shards, failed or not."""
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
        parts = [_PartLoad(context, plan, part, inspector) for part in plan.parts]
        try:
            _run_at_once(context, parts)
        except PluginFailedError:
            _remove_old_history(context, name)
            raise
        _remove_old_history(context, name)


def _run_at_once(context: RunContext, parts: Sequence[_PartLoad]) -> None:
    """Run the parts side by side.

    A shard that fails leaves the others to finish and to save their work.
    """
    if len(parts) == 1:
        parts[0].run()
        return
    from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    with ThreadPoolExecutor(max(len(parts), 1)) as pool:
        outcomes = {part.label: pool.submit(part.run) for part in parts}
    errors = {label: error for label, done in outcomes.items() if (error := done.exception())}
    if (first := next(iter(errors.values()), None)) is None:
        return
    for label, error in errors.items():
        if not isinstance(error, MeltanoDagsterError):
            raise error
        if str(error) != str(first):
            context.emit(Notice("error", f"{label}: {error}", error.problem.code))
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


class _PartLoad:
    """One part of a plan on its way. A load that keeps no state has no session."""

    def __init__(
        self, context: RunContext, plan: LoadPlan, part: Part, inspector: Inspector
    ) -> None:
        self.label = part.label
        self._context, self._plan, self._part = context, plan, part
        self._resumption = Resumption(context, plan, part)
        self._landing = Landing(context, plan, part, inspector)
        self._outcome = LandingResult()
        self._session: StateSession | None = None
        self._transfer: Transfer | None = None
        self._has_sent = False

    def run(self) -> None:
        context, plan, succeeded = self._context, self._plan, False
        try:
            with ExitStack() as locks:
                self._session = session = self._lock_state(locks)
                # Always second, so that two runs cannot wait for each other.
                workspace = context.workspace
                files = files_written(workspace, plan.pipeline.loader, workspace.cwd)
                locks.enter_context(holding(context, files))
                policy = session.policy if session else self._resumption.policy(StoredState())
                policy = self._check_destination(policy)

                arguments = self._extractor_arguments(policy)
                streams = self._part.streams or ()
                reserve_slot(context, plan.request, plan.pipeline.extractor, streams, policy)
                context.inform(f"Running {self.label}.")
                self._transfer = transfer = self._wired(Transfer(context, plan, self._part))
                self._run_and_verify(transfer, arguments)
                self._commit(transfer)
                transfer.commit()
            succeeded = True
        finally:
            if self._transfer:
                self._report(self._transfer, succeeded=succeeded)

    def _lock_state(self, locks: ExitStack) -> StateSession | None:
        context, request = self._context, self._plan.request
        key, options = request.state_key, request.options
        if key is None:
            return None
        session = context.workspace.storage.session(
            key.id,
            run_id=context.run_id,
            trigger=context.trigger,
            # Another run may have generated the same ID in the same second.
            force=options.force or key.kind is StateKeyKind.GENERATED,
            wait=context.waiter(f"the run that holds '{key.id}'") if options.waits else None,
            save=options.save_state,
            policy_for=self._resumption.policy,
            shard=self._resumption.shard,
        )
        return locks.enter_context(session)

    def _extractor_arguments(self, policy: StatePolicy) -> list[str]:
        context, plan, extractor = self._context, self._plan, self._plan.request.pair.extractor
        arguments = []
        if plan.selection:
            refuse_split_log(plan.selection, policy.stored.state, context.warn)
            arguments += plan.selection.arguments(context, policy.running)
        state = policy.given()
        if not policy.is_refresh:
            state = starting_state(context, plan.pipeline, state)
        if state and "state" in extractor.capabilities:
            arguments += ["--state", private_json(context, "state", dump_json(state))]
        elif state:
            context.warn(
                Problem(
                    f"There is state for the {extractor}, but it does not declare the `state` "
                    "capability, so it starts from scratch.",
                    "If it can resume, add `state` to its capabilities.",
                    extractor.location,
                )
            )
        return arguments

    def _check_destination(self, policy: StatePolicy) -> StatePolicy:
        """Look for the earlier rows, and return the policy that holds given what is there."""
        resumption = self._resumption
        # An extractor that takes no state reads every row, whatever is stored.
        resumes = "state" in self._plan.request.pair.extractor.capabilities
        again = self._landing.before(
            resumption.resuming(policy) if resumes else (),
            lambda: resumption.resuming(resumption.with_lineage(policy)) if resumes else (),
            lambda streams: resumption.with_lineage(policy).resyncable_apart(streams),
        )
        if again and self._session:
            policy = replace(resumption.with_lineage(policy), resync=policy.resync | again)
            self._session.follow(policy)
        return policy

    def _wired(self, transfer: Transfer) -> Transfer:
        transfer.on_sent += [self._landing.observe, self._before_sending]
        transfer.on_confirmed = self._checkpoint
        if self._session:
            transfer.on_tick = self._session.raise_if_failed
        return transfer

    def _checkpoint(self, state: State) -> None:
        self._landing.confirmed(state)
        if self._session:
            self._session.checkpoint(state)

    def _before_sending(self, _block: bytes) -> None:
        if self._session and not self._has_sent:
            self._has_sent = True
            self._session.before_sending()
            self._resumption.note_that_it_runs(self._session.policy)

    def _run_and_verify(self, transfer: Transfer, arguments: Sequence[str]) -> None:
        plugins = [self._plan.pipeline.extractor, self._plan.pipeline.loader]
        try:
            with taking_turns(self._context, plugins, is_shard=self._part.shard is not None):
                transfer.run(arguments)
        except PluginFailedError:
            if lost := self._verify(transfer, completed=False):
                self._context.report(lost)
            raise
        if lost := self._verify(transfer, completed=True):
            raise lost

    def _verify(self, transfer: Transfer, *, completed: bool) -> MeltanoDagsterError | None:
        """Look for the rows at the destination, and put back the bookmarks of lost ones."""
        self._outcome = self._landing.after(
            transfer.account.rows(), transfer.account.sent_as, completed=completed
        )
        if self._session and self._outcome.lost:
            policy = self._resumption.with_lineage(self._session.policy)
            self._session.revert(self._outcome.lost, policy)
        return self._outcome.error

    def _commit(self, transfer: Transfer) -> None:
        context, session, pair = self._context, self._session, self._plan.request.pair
        if session is None:
            return
        rows = transfer.account.rows()
        details: dict[str, Any] = {
            "extractor": pair.extractor.name,
            "loader": pair.loader.name,
            "environment": context.workspace.environment_name,
            "rows": rows,
        }
        session.commit(details, sent=rows)
        remember_sent_streams(context.workspace, self._plan, rows, transfer.account.sent_as)
        if problem := session.why_aside():
            if self._part.shard is None or self._plan.leaves_streams_out:
                context.warn(problem)
            else:
                context.inform(f"The bookmarks of {self.label} wait for every shard to succeed.")

    def _report(self, transfer: Transfer, *, succeeded: bool) -> None:
        session = self._session
        state = session.state if session else transfer.confirmed
        ended, outcome = transfer.ended(succeeded=succeeded, state=state or {}), self._outcome
        # Rows that one stream has lost fail the load, but the others are whole.
        is_whole = bool(outcome.lost) and transfer.account.is_complete
        streams = {
            name: replace(
                result,
                verification=outcome.verifications.get(name),
                has_landed=(is_whole or result.has_landed) and name not in outcome.lost,
            )
            for name, result in ended.streams.items()
        }
        self._context.emit(replace(ended, streams=streams))


def starting_state(context: RunContext, pipeline: Pipeline, stored: State) -> State:
    """The file that the `state` extra names, or else what is stored."""
    if not (name := pipeline.extractor.settings["_state"]):
        return stored
    path = context.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))
