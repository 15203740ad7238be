"""The start of one part of a load: which streams may run, and from where, now that it is locked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.files import read_json, read_text
from meltano_dagster.load.capture.checks import log_refusals, loses_changes
from meltano_dagster.load.guards.earlier_rows import Finding
from meltano_dagster.load.guards.limits import limit_refusals
from meltano_dagster.load.guards.shared_tables import shared_by_streams, take_tables
from meltano_dagster.load.guards.stored_values import emptied_refusals
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.plan import LoadPlan, Part, unheld
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.resume.receipts import check_receipts, refilling_missing_tables
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.resume.settings_switch import say_what_changed
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.exact_json import parse_json
from meltano_dagster.singer.state import State
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.session import StateSession


class Start(Struct, frozen=True):
    """A part that is ready to run, less the streams that its guards hold back."""

    plan: LoadPlan
    part: Part
    session: StateSession | None
    resumption: Resumption
    policy: StatePolicy
    state: State
    """The one for the extractor, before a slot or a lookback moves it."""
    findings: Mapping[str, Finding]
    """By the loader's name for it, what was found of each stream that rests on earlier rows."""
    held: Sequence[Refusal]


def checked_start(
    resumption: Resumption,
    session: StateSession | None,
    inspector: Inspector,
    source: SourceConnection,
) -> Start:
    """Put a part through the guards that need its state. This raises if no stream is left."""
    context, plan = resumption.context, resumption.plan
    held = log_refusals(context, plan, resumption.part, resumption.policy, source)
    with inspector.visit():
        findings, lacking_rows = check_receipts(resumption, inspector)
        held += [*lacking_rows, *_table_refusals(resumption, inspector)]
    resuming = resumption.resuming(resumption.policy)
    held += limit_refusals(plan, resumption.part, resumption.memory, resuming)
    held += emptied_refusals(context.workspace, plan.pipeline, resuming)
    if held:
        part = unheld(context, plan, resumption.part, held)
        resumption = replace(resumption, part=part)
        if loses_changes(plan, part, resumption.policy):
            raise RefusedError(held, plan.request, context.workspace)
        findings = [each for each in findings if each.route.id in part.routes.by_id]

    policy = refilling_missing_tables(resumption, findings)
    part = replace(resumption.part, resumed=resumption.resuming(policy))
    say_what_changed(context, plan, resumption.changed_settings, part.resumed)
    if session:
        session.follow(policy)
    state = given_state(context, plan, policy)
    findings = [each for each in findings if each.route.id not in policy.resync]
    by_name = {} if policy.full_refresh else {each.name: each for each in findings}
    return Start(plan, part, session, resumption, policy, state, by_name, held)


def _table_refusals(resumption: Resumption, inspector: Inspector) -> list[Refusal]:
    """The refusals of tables with two sources, as far as the plan could not know of them."""
    plan, running = resumption.plan, resumption.part.routes.by_id
    if not plan.pipeline.destination.family.is_known:
        with suppress(CannotLookError):
            return shared_by_streams(plan.routes, running, inspector.tables)
    taker = plan.state_id if plan.moves_bookmarks else None
    return take_tables(resumption.context.workspace, plan.routes, running, resumption.memory, taker)


def given_state(context: RunContext, plan: LoadPlan, policy: StatePolicy) -> State:
    """The state for the extractor."""
    extractor, state = plan.request.pair.extractor, policy.given()
    if not policy.is_refresh:
        state = starting_state(context, plan.pipeline, state)
    if not state or plan.takes_state:
        return state
    context.warn(
        Problem(
            f"There is state for the {extractor}, but it does not declare the `state` "
            "capability, so it starts from scratch.",
            "If it can resume, add `state` to its capabilities.",
            extractor.location,
            code="state-ignored",
        )
    )
    return {}


def starting_state(context: RunContext, pipeline: Pipeline, stored: State) -> State:
    """The file that the `state` extra names, or else what is stored."""
    name = pipeline.extractor.settings["_state"]
    if not name:
        return stored
    path = context.workspace.project.root / str(name)
    if not isinstance(read_json(path), dict):
        raise ConfigurationError("The state must be a JSON object.", location=Location(path))
    return dict(parse_json(read_text(path)))
