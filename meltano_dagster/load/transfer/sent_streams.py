"""Where what a tap sends differs from its catalog: streams under other names, and further ones.

Only a load can find that out, so it is kept in the source's contract for `prepare` to read.
"""

from __future__ import annotations

from msgspec.structs import replace

from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.stored.contract import SentStreams, SourceContract, update_contract
from meltano_dagster.load.transfer.account import Account
from meltano_dagster.runtime.workspace import Workspace


def remember_sent_streams(
    workspace: Workspace, plan: LoadPlan, part: Part, account: Account
) -> None:
    """Add the streams that a successful load sent, and their other names.

    A tap may leave out a stream with nothing new, so only a full refresh of all forgets one.
    """
    request = plan.request
    if not (plan.selection and request.state_key and request.options.save_state) or plan.one_off:
        return
    catalogued = {stream.id for stream in plan.selection.streams}
    further = set(account.results) - catalogued
    is_whole = plan.shards is None and plan.selection.is_all(part.streams)
    is_afresh = request.options.full_refresh and is_whole

    sent = SentStreams(account.routes.sent_names, tuple(sorted(further)))

    def change(contract: SourceContract) -> SourceContract:
        return replace(contract, sent=sent if is_afresh else contract.sent.joined(sent))

    update_contract(workspace, request.pair.extractor.name, plan.review.contract, change)
