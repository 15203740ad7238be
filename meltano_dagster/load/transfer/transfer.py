"""The transfer: one pass of messages from a source, through stages and any mappers, to a sink."""

from __future__ import annotations

import time
from collections.abc import Sequence

from msgspec import Struct

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.account import Account, timing_of
from meltano_dagster.load.transfer.ends import Sink, Source
from meltano_dagster.load.transfer.private_output import PrivateOutput
from meltano_dagster.load.transfer.progress import Reporting
from meltano_dagster.load.transfer.stages import Observing, Stage, rest_of, through
from meltano_dagster.processes.chain import Chain, Relay
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Output
from meltano_dagster.runtime.launching import launch_command, taking_turns
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.messages import RequestCount, Tally
from meltano_dagster.singer.state import State


def transfer(
    context: RunContext, plan: LoadPlan, part: Part, source: Source, sink: Sink
) -> Account:
    """Run the processes until all have ended. What stopped them is the account's `error`."""
    started = time.monotonic()
    # Where nothing changes the messages, one count serves for both ends.
    is_changed = bool(plan.pipeline.mappers or source.stages)
    sent = Tally() if is_changed else source.tally
    reporting = Reporting(context, plan, part, sent, is_loading=sink.loader is not None)
    first = [Observing(source.tally.observe), *source.stages] if is_changed else []
    last = [*sink.stages, Observing(sent.observe), reporting]
    private_output = PrivateOutput(context, plan.pipeline)
    run = _Run(context, plan, sink, sent, RequestCount(), private_output)
    reporting.awaited = lambda: run.chain.awaited if run.chain else None

    error = None
    plugins = [plan.pipeline.extractor, *filter(None, [sink.loader])]
    try:
        with taking_turns(context, plugins, is_shard=part.shard is not None):
            run.run(source, first, last)
    except MeltanoDagsterError as failure:
        error = failure
    if run.chain:
        error = private_output.release(run.chain, has_rows=bool(source.tally.rows)) or error
    if error is None and any(stream.is_log_based for stream in part.streams or ()):
        run.confirm_if_quiet()
    links = run.chain.links if run.chain else []
    return Account(
        part.routes.bound(source.tally.streams),
        extracted=source.tally,
        sent=sent,
        requests=run.requests,
        confirmed=run.confirmed,
        has_flushed=run.has_flushed,
        timing=timing_of(links, plan.discovery_seconds) if links else None,
        seconds=time.monotonic() - started,
        error=error,
    )


class _Run(Struct):
    """The processes of a transfer, and what they say beside their messages."""

    context: RunContext
    plan: LoadPlan
    sink: Sink
    sent: Tally
    requests: RequestCount
    private_output: PrivateOutput
    chain: Chain | None = None
    confirmed: State | None = None
    promised: State | None = None
    """The last state of a loader that confirms too soon. It counts if the loader ends well."""

    @property
    def has_flushed(self) -> bool:
        links = self.chain.links if self.chain else []
        return bool(links) and links[-1].exit_code == 0 and not links[-1].was_signalled

    def run(self, source: Source, first: Sequence[Stage], last: Sequence[Stage]) -> None:
        context, pipeline, loader = self.context, self.plan.pipeline, self.sink.loader
        commands = [source.command(), *(launch_command(context, each) for each in pipeline.mappers)]
        if loader:
            commands.append(launch_command(context, loader))
        relays = {0: _relay([*first, *last])}
        if pipeline.mappers:
            relays = {0: _relay(first), len(pipeline.mappers): _relay(last)}

        def tick() -> None:
            for stage in (*first, *last):
                stage.tick()

        self.chain = chain = context.chain(
            self.private_output.watched(commands),
            log=self._log,
            output=self._read_loader,
            relays=relays,
            tick=tick,
            flush_seconds=pipeline.pair.loader.annotations.flush_seconds,
            all_or_nothing=loader is not None and pipeline.destination.overwrites,
            stall_seconds=pipeline.pair.extractor.annotations.stall_seconds,
        )
        try:
            chain.run()
        finally:
            if self.promised and self.has_flushed:
                self._confirm(self.promised)
            if chain.was_aborted:
                context.inform(
                    f"The {pipeline.pair.loader} replaces its tables, so it was ended before it "
                    "could commit a part of the rows."
                )

    def confirm_if_quiet(self) -> None:
        """Take the last state of a run with no records, which some loaders do not confirm.

        A position in a log must move all the same, since the source keeps or removes what is old.
        """
        state = self.sent.last_state
        is_quiet = not (self.sent.rows or self.sent.batched)
        if state and is_quiet and not self.sent.ends_with(self.confirmed):
            self._confirm(state)

    def _read_loader(self, data: bytes) -> None:
        other = []
        for line in data.splitlines():
            state = self.sent.confirmed_state(line)
            if state and self.plan.pipeline.destination.family.confirms_too_soon:
                self.promised = state
            elif state:
                self._confirm(state)
            elif line.strip():
                other.append(line)
        if other and self.chain:
            self.chain.links[-1].log_data(b"\n".join([*other, b""]).decode(errors="replace"))

    def _confirm(self, state: State) -> None:
        self.confirmed = state
        self.sink.confirmed(state)

    def _log(self, plugin: str, text: str) -> None:
        if plugin == self.plan.request.pair.extractor.name:
            self.requests.observe(text)
        if not self.private_output.keeps(plugin, text):
            self.context.emit(Output(plugin, text))


def _relay(stages: Sequence[Stage]) -> Relay:
    return Relay(
        lambda data: (block.data for block in through(stages, [Block(data)])),
        lambda: (block.data for block in rest_of(stages)),
    )
