"""Reading a source in full, through its mappings, into a spool."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.errors import ConfigurationError, suggest
from meltano_dagster.load.plan.pipeline import resolve_pipeline
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.stored.memory import recall
from meltano_dagster.load.stored.table_notes import Window, read_notes
from meltano_dagster.load.transfer.ends import Sink, extractor_source
from meltano_dagster.load.transfer.spool import Spool
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.operations.verify.sifting import Sifter
from meltano_dagster.runtime.context import RunContext


class Reading(Struct, frozen=True):
    """What a source has sent."""

    spool: Spool
    routes: Sequence[StreamRoute]
    """Those of the streams to compare."""
    windows: Mapping[str, Sequence[Window]]
    """By ID, the windows of time to which a stream was held."""


def part_to_read(plan: LoadPlan, inspector: Inspector, asked: Sequence[str]) -> Part:
    """These streams, and those that share their tables, whose rows would else look deleted."""
    part, extractor = plan.whole, plan.request.pair.extractor
    for id_ in asked if part.has_catalog else ():
        if id_ not in plan.routes.by_id:
            message = f"The {extractor} has no selected stream '{id_}'."
            hint = suggest(id_, plan.routes.by_id)
            raise ConfigurationError(message, hint, code="stream-unknown")

    def tables(route: StreamRoute) -> set[str]:
        return {table for name in route.loaded_as for table in inspector.tables(name).values()}

    if not (asked and plan.takes_catalog):
        return part
    wanted = {table for route in part.routes.only(asked) for table in tables(route)}
    return part.only(route.stream for route in part.routes if tables(route) & wanted)


def read_source(
    context: RunContext, plan: LoadPlan, part: Part, asked: Sequence[str], sifter: Sifter
) -> Reading:
    """Run the extractor with no state: once, and once more for each window that was loaded."""
    windows = _loaded_windows(context, plan)
    spool = Spool(context.guard.private_directory())
    sifted = set() if windows else sifter.sift(part, spool)
    routes = list(part.routes.only(sifted))
    part = part.only(route.stream for route in part.routes if route.id not in sifted)
    for window, its_part in _runs(part, windows).items():
        its_context, its_plan = _within(context, plan, window)
        extent = f"from {window[0]} to {window[1]}" if window else "in full"
        context.inform(f"Reading the {plan.request.pair.extractor} {extent}.")
        source = extractor_source(its_context, its_plan, its_part, {})
        account = transfer(its_context, its_plan, its_part, source, Sink([spool]))
        account.raise_if_failed()
        if asked and not plan.takes_catalog:
            known = account.routes
            routes += [known.by_id.get(id_) or known.uncatalogued(id_) for id_ in asked]
        else:
            routes += account.loaded_routes
    return Reading(spool, list({route.id: route for route in routes}.values()), windows)


def _loaded_windows(context: RunContext, plan: LoadPlan) -> dict[str, Sequence[Window]]:
    """The windows of each stream that has been loaded in no other way."""
    workspace = context.workspace
    if plan.request.pair.extractor.annotations.backfill is None:
        return {}
    resumed = recall(workspace.storage.ledger, plan.state_id).streams or ()
    notes = read_notes(workspace, plan.pipeline)
    return {id_: each.windows for id_, each in notes.items() if each.windows and id_ not in resumed}


def _runs(part: Part, windows: Mapping[str, Sequence[Window]]) -> dict[Window | None, Part]:
    """The streams to ask for in each window, and with none."""
    by_window: dict[Window | None, list[str]] = defaultdict(list)
    for id_ in part.routes.by_id if part.has_catalog else windows:
        for window in windows.get(id_, ()):
            by_window[window].append(id_)
        if id_ not in windows:
            by_window[None].append(id_)
    runs = {w: replace(part, routes=part.routes.only(ids)) for w, ids in by_window.items()}
    return runs if part.has_catalog or runs else {None: part}


def _within(
    context: RunContext, plan: LoadPlan, window: Window | None
) -> tuple[RunContext, LoadPlan]:
    pair = plan.request.pair
    backfill = pair.extractor.annotations.backfill
    if window is None or backfill is None:
        return context, plan
    settings = dict(zip((backfill.start_setting, backfill.end_setting), window, strict=True))
    context = context.within(context.workspace.with_settings(pair.extractor.name, settings))
    return context, replace(plan, pipeline=resolve_pipeline(context, pair))
