"""The delivery of one part: its transfer, and then the check of what the destination has."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import Inspector
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import RunCancelledError
from meltano_dagster.load.capture.capture import Capture
from meltano_dagster.load.guards.earlier_rows import rows_found_before, rows_gone
from meltano_dagster.load.guards.landing import Landing, check_landing
from meltano_dagster.load.guards.leftovers import warn_of_leftovers
from meltano_dagster.load.guards.stored_values import check_values, watch_new_tables
from meltano_dagster.load.guards.watch import SourceWatch
from meltano_dagster.load.resume.issuing import Issuer
from meltano_dagster.load.resume.lookback import Lookback, lookback_of
from meltano_dagster.load.resume.saving import Saving
from meltano_dagster.load.resume.start import Start
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.load.transfer.ends import (
    PluginRun,
    Sink,
    Source,
    extractor_source,
    loader_sink,
)
from meltano_dagster.load.transfer.sent_rows import SentRows
from meltano_dagster.load.transfer.transfer import transfer
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import State


class Delivery(Struct, frozen=True):
    """What one part sent, and what the destination was then found to have."""

    start: Start
    account: Account
    watch: SourceWatch
    lookback: Lookback
    held: Sequence[Refusal]
    landings: Sequence[Landing] = ()

    @property
    def losses(self) -> dict[str, str]:
        return {each.route.id: each.loss for each in self.landings if each.loss}

    @property
    def state(self) -> State:
        """What the next such load would start from."""
        session = self.start.session
        return session.state if session else self.account.confirmed or {}


def deliver(
    context: RunContext,
    start: Start,
    capture: Capture,
    inspector: Inspector,
    source: SourceConnection,
) -> Delivery:
    """Transfer a part and check it. What stopped the plugins is the account's `error`."""
    with closing(SentRows(context, start.plan, start.part, inspector)) as sent:
        if not sent.unseen:
            watch_new_tables(context.workspace, start.plan, start.part)
        delivery = _transferred(context, start, capture, inspector, source, sent)
        if isinstance(delivery.account.error, RunCancelledError):
            return delivery
        with inspector.visit():
            return _checked(context, delivery, inspector, sent)


def _transferred(
    context: RunContext,
    start: Start,
    capture: Capture,
    inspector: Inspector,
    connection: SourceConnection,
    sent: SentRows,
) -> Delivery:
    part, session = start.part, start.session
    watch = SourceWatch(context, start.plan.review, part.routes)
    lookback = lookback_of(start, capture.state)
    receipts = Issuer(start, sent, lookback.newest)
    stages = [sent, lookback.newest, Saving(context, start, session)] if session else [sent]

    def confirmed(state: State) -> None:
        sent.confirm(state)
        receipts.at_checkpoint()
        if session:
            session.checkpoint(lookback.rewind.undone(state))

    def plugins(run: PluginRun) -> Account:
        its_watch = None if run.is_repeat else watch  # A watch counts for one run.
        tap = extractor_source(context, run.plan, run.part, run.state, its_watch)
        source = Source(run.replay or tap.command, [*capture.stages, *tap.stages], tap.tally)
        sink = loader_sink(context, run.plan, [*run.stages, *stages], confirmed)
        return transfer(context, run.plan, run.part, source, sink)

    context.inform(f"Running {part.label}.")
    plan, state = capture.plan, lookback.rewind.given()
    if connection.is_known:
        from meltano_dagster.load.direct.direct_copy import DirectCopy  # Slow to import.

        listeners = Sink(stages, confirmed=confirmed)
        direct = DirectCopy(context, plan, part, connection, inspector, sent, listeners)
        account = direct.transfer(state, plugins)
    else:
        account = plugins(PluginRun(plan, part, state))
    return Delivery(start, account, watch, lookback, start.held)


def _checked(
    context: RunContext, delivery: Delivery, inspector: Inspector, sent: SentRows
) -> Delivery:
    """The delivery with what its tables hold. That goes into their receipts too."""
    start, account, plan = delivery.start, delivery.account, delivery.start.plan
    routes, is_complete = account.loaded_routes, account.error is None
    inspector.prepare_for(rows_found_before(routes, start.findings))
    check = partial(check_landing, inspector, sent=sent, before=start.findings)
    landings = [check(r, is_complete=is_complete, counts=context.reports_assets) for r in routes]
    if is_complete:
        landings = check_values(context, plan, start.part, inspector, sent, landings)
        warn_of_leftovers(context, plan, account, inspector)
    if not (plan.saves_state and (is_complete or account.sent.streams)):
        return replace(delivery, landings=landings)

    reached = delivery.lookback.rewind.undone(account.confirmed or {})
    receipts = Issuer(start, sent, delivery.lookback.newest)
    gone = receipts.at_end(inspector, landings, reached, is_whole=is_complete)
    landings = [replace(each, doubt=gone.get(each.route.id, each.doubt)) for each in landings]
    held = [*start.held, rows_gone(plan, gone)] if gone else start.held
    return replace(delivery, landings=landings, held=held)
