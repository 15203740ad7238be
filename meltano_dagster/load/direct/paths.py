"""The choice of each stream's path: what the project allows, and then what the source says."""

from __future__ import annotations

import math
from collections.abc import Mapping

from msgspec import Struct

from meltano_dagster.databases.bulk import Layout, SourceStream
from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.load.capture.slot_reading import positions_in
from meltano_dagster.load.direct.eligibility import dialect_of, reasons_against
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.resume.resuming import Resumption
from meltano_dagster.load.resume.start import given_state
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.launching import private_json
from meltano_dagster.singer.catalog import dump_catalog, own_metadata
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.state import BOOKMARKS, State, bookmarks_in
from meltano_dagster.singer.state_policy import StoredState

# The plugins load this many in about the time that it takes to set a copy up.
FEWEST_ROWS = 5000
_FEW_STREAMS = 8
_TOO_FEW = f"fewer than {FEWEST_ROWS:,} rows wait"


class Paths(Struct, frozen=True):
    """The path of each stream, by ID."""

    direct: Mapping[str, SourceStream]
    reasons: Mapping[str, str]
    """Why each of the others goes through the plugins."""

    @property
    def are_the_others_few(self) -> bool:
        """Whether the others are so few and small that the tap's start is most of their cost."""
        reasons = list(self.reasons.values())
        return len(reasons) <= _FEW_STREAMS and set(reasons) <= {_TOO_FEW}


def choose_paths(
    context: RunContext,
    plan: LoadPlan,
    part: Part,
    state: State,
    source: SourceConnection,
    fewest_rows: int = FEWEST_ROWS,
) -> Paths:
    """Ask the source about each stream that the project lets us copy. `state` is the tap's."""
    if not (plan.selection and plan.takes_catalog and source.is_known):
        return Paths({}, {})  # There is only one path, which needs no reason.
    streams, entries = part.streams or (), plan.selection.entries
    logged = positions_in(state, [stream.id for stream in streams if stream.is_log_based])
    reasons = dict.fromkeys(logged, "its changes come from the log")
    reasons |= reasons_against(context.workspace, plan.pipeline, plan.selection, streams)
    candidates = [stream.id for stream in streams if stream.id not in reasons]
    if not candidates:
        return Paths({}, reasons)

    schemas = (own_metadata(entries[name]).get("schema-name") for name in candidates)
    tables = list(zip(schemas, (entries[n].get("table_name") for n in candidates), strict=True))
    try:
        are_small = source.ask("small_tables", tables, fewest_rows)
    except CannotLookError as error:
        return Paths({}, reasons | dict.fromkeys(candidates, reason_of(error)))

    direct, dialect = {}, dialect_of(plan.pipeline)
    for name, is_small in zip(candidates, are_small, strict=True):
        if is_small:
            reasons[name] = _TOO_FEW
            continue
        catalog = private_json(context, "catalog", dump_catalog({"streams": [entries[name]]}))
        own_state = {BOOKMARKS: {name: bookmarks_in(state).get(name) or {}}}
        inputs = {"catalog": catalog, "state": dump_json(own_state), "dialect": dialect}
        try:
            layout = source.ask("layout_if_large", inputs, fewest_rows, seconds=patience(plan))
        except CannotLookError as error:
            reasons[name] = reason_of(error)
            continue
        if layout:
            direct[name] = SourceStream(name, **inputs, layout=Layout(**layout))
        else:
            reasons[name] = _TOO_FEW
    return Paths(direct, reasons)


def foreseen_paths(context: RunContext, plan: LoadPlan) -> dict[str, str]:
    """For a dry run, each stream's path in words, as the state and the source now stand."""
    part, state = plan.whole, State()
    if plan.source and plan.state_id:
        stored = context.workspace.storage.states.singer_state(plan.state_id)
        policy = Resumption(context, plan, part, StoredState(stored)).policy
        state = given_state(context, plan, policy)
    with plan.source_for(context, plan.parts[0] if plan.parts else part) as source:
        paths = choose_paths(context, plan, part, state, source)
    ordinary = {name: f"through the plugins: {reason}" for name, reason in paths.reasons.items()}
    return ordinary | dict.fromkeys(paths.direct, "direct copy")


def patience(plan: LoadPlan) -> float:
    """For how many seconds either database may be silent."""
    return plan.request.pair.extractor.annotations.stall_seconds or math.inf


def reason_of(error: CannotLookError) -> str:
    return str(error).replace("the look failed", "a query failed").rstrip(".")
