"""The values that a table still has from before their column was dropped or excluded."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from meltano_dagster.databases.inspector import CannotLookError, Inspector
from meltano_dagster.errors import Problem
from meltano_dagster.load.plan.applied_maps import ways_through
from meltano_dagster.load.plan.plan import LoadPlan
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.catalog import properties_of


def warn_of_leftovers(
    context: RunContext, plan: LoadPlan, account: Account, inspector: Inspector
) -> None:
    """Warn of the tables of a load that have values in a column which it no longer fills."""
    excluded = _excluded_from_refresh(plan)
    if not (excluded or any(maps.changes_rows for maps in plan.pipeline.all_maps)):
        return
    kept: dict[str, set[str]] = defaultdict(set)
    dropped: dict[str, set[str]] = defaultdict(set)
    # All routes count, since another stream of the same table may keep the column.
    for route in {**plan.routes.by_id, **account.routes.by_id}.values():
        for name, met in ways_through(plan.pipeline.all_maps, route.sent_as):
            columns = _columns_of(route, plan, account)
            seen = columns | excluded.get(route.id, set())
            for entry in met:
                columns = set(entry.origins(columns))
                seen.update(entry.rules)
            kept[name] |= columns
            if route.id in account.routes.by_id:
                dropped[name] |= {each for each in seen - columns if not each.startswith("_sdc_")}
    statements: list[str] = []
    for name, columns in dropped.items():
        if columns - kept[name]:
            with suppress(CannotLookError):  # The stream's verification says so.
                statements += inspector.leftovers(name, columns - kept[name], kept[name])
    if statements:
        problem = Problem(
            f"The tables of the {plan.request.pair.loader} still have values in columns that a "
            "mapping or `select` now drops.",
            "To remove them, run this at the destination:\n  " + "\n  ".join(statements),
            code="unmasked-leftovers",
        )
        context.warn(problem)


def _excluded_from_refresh(plan: LoadPlan) -> dict[str, set[str]]:
    """By stream, the columns that a load from scratch leaves out.

    Other loads say nothing of them, since a column may be excluded only to save its cost.
    """
    request = plan.request
    return {
        id_: set(outline.unsent)
        for id_, outline in plan.review.source.items()
        if outline.unsent and (request.options.full_refresh or id_ in request.resync)
    }


def _columns_of(route: StreamRoute, plan: LoadPlan, account: Account) -> set[str]:
    outline = plan.review.source.get(route.id)
    if outline:
        return set(outline.outermost(outline.columns))
    return {name for name, _ in properties_of(account.extracted.schemas.get(route.sent_as))}
