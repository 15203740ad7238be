"""The report of one part of a load, whether it has succeeded or failed."""

from __future__ import annotations

from msgspec.structs import replace

from meltano_dagster.load.delivery import Delivery
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import LoadEnded


def report_of(context: RunContext, delivery: Delivery, *, succeeded: bool) -> LoadEnded:
    """The event, with the bookmarks that the next such load would start from."""
    account, request, state = delivery.account, delivery.start.plan.request, delivery.state
    landed, read_again = _landed(delivery), set(delivery.lookback.read_again)
    verifications = {each.route.id: each.verification for each in delivery.landings}
    streams = {
        id_: replace(
            account.described(id_, state, with_columns=context.reports_assets),
            verification=verifications.get(id_),
            has_landed=id_ in landed,
            is_read_again=id_ in read_again,
        )
        for id_ in account.results
    }
    drift = dict(delivery.watch.changes)
    for each in delivery.landings:
        if each.altered:
            drift[each.route.id] = [*drift.get(each.route.id, ()), *each.altered]
    return LoadEnded(
        label=delivery.start.part.label,
        extractor=request.pair.extractor.name,
        loader=request.pair.loader.name,
        state_id=request.state_key.id if request.state_key else None,
        succeeded=succeeded,
        seconds=account.seconds,
        streams=streams,
        drift=drift,
        timing=account.timing,
    )


def _landed(delivery: Delivery) -> set[str]:
    """The streams that are whole although the load has failed."""
    account, plan = delivery.account, delivery.start.plan
    finished: set[str] = set()
    if account.error is None and delivery.losses:
        finished = set(account.results)
    elif account.error and not plan.pipeline.destination.overwrites:
        finished = account.finished(plan.selection.catalog if plan.selection else None)
    return finished.difference(delivery.losses)
