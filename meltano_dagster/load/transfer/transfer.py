"""The transfer: one pass of records from an extractor, through any mappers, to a loader."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from meltano_dagster.errors import PluginFailedError, Problem
from meltano_dagster.load.guards.exclusions import ExclusionFilter
from meltano_dagster.load.guards.watch import SourceWatch
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.transfer.account import PROGRESS_SECONDS, Account, timing_of
from meltano_dagster.load.transfer.sdk_loader import SETTING, sdk_rules
from meltano_dagster.processes.chain import OnBlock, Relay
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import (
    LoadEnded,
    Notice,
    Output,
)
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.singer.filters import without_activations
from meltano_dagster.singer.messages import Tally
from meltano_dagster.singer.state import State

if TYPE_CHECKING:
    from meltano_dagster.singer.validation import RecordValidator


class Transfer:
    """One part's processes from start to end, with the checks that stand between them."""

    def __init__(self, context: RunContext, plan: LoadPlan, part: Part) -> None:
        self.on_sent: list[OnBlock] = []
        """These see each block before the loader does, and may refuse it by raising."""
        self.on_confirmed: Callable[[State], None] = lambda _: None
        self.on_tick: Callable[[], None] = lambda: None
        self.confirmed: State | None = None
        """The last state that the loader confirmed."""
        self._context = context
        self._plan = plan
        self._pipeline = pipeline = plan.pipeline
        self._label = part.label
        self._is_window = plan.request.window is not None
        self._watch = SourceWatch(context, plan.review, part.streams)
        self._is_watched = self._watch.is_needed
        self._exclusions = ExclusionFilter(pipeline, plan.selection)
        self._sent = Tally()
        is_changed = pipeline.mappers or self._is_watched or self._exclusions.is_needed
        self._extracted = Tally() if is_changed else self._sent
        self.account = Account(context, plan, part, self._extracted, self._sent)
        self._rules = sdk_rules(context.workspace, pipeline.loader)
        self._validator: RecordValidator | None = None
        self._chain = context.chain([])
        self._is_stopping = False
        self._reported = time.monotonic()

    def run(self, extractor_arguments: Sequence[str]) -> None:
        """Run the plugins until all have ended. This raises unless all ended well."""
        context, pipeline, pair = self._context, self._pipeline, self._pipeline.pair
        self.account.has_state = "--state" in extractor_arguments
        loader = pipeline.loader
        if self._rules:
            loader = replace(loader, mapping={SETTING: False})
            context.emit(Notice("debug", f"Records are validated here, for the {pair.loader}."))
        commands = [
            launch_command(context, pipeline.extractor, extractor_arguments),
            *(launch_command(context, member) for member in (*pipeline.mappers, loader)),
        ]
        relays = {len(pipeline.mappers): Relay(self._to_loader)}
        if self._extracted is not self._sent:
            relays[0] = Relay(self._from_extractor, self._held_back)
        self._chain = context.chain(
            commands,
            log=self._log,
            output=self._read_loader,
            relays=relays,
            tick=self._tick,
            flush_seconds=pair.loader.annotations.flush_seconds,
            all_or_nothing=pipeline.destination.overwrites,
            stall_seconds=pair.extractor.annotations.stall_seconds,
        )
        try:
            self._chain.run()
        finally:
            if self._chain.was_aborted:
                context.inform(
                    f"The {pair.loader} replaces its tables, so it was ended before it could "
                    "commit a part of the rows."
                )
        self.account.is_complete = True
        self._warn_of_what_was_missed()
        timing = timing_of(self._chain.stages, self._plan.discovery_seconds)
        if line := self.account.bottleneck(timing):
            context.inform(line)

    def commit(self) -> None:
        """Remember the source and the pace for the next load, now that this one has succeeded."""
        self._watch.commit()
        self.account.remember_pace()

    def ended(self, *, succeeded: bool, state: State) -> LoadEnded:
        """The report of this part. `state` is the one that the next such load would start from."""
        pair, key = self._pipeline.pair, self._plan.request.state_key
        stages = self._chain.stages
        return LoadEnded(
            label=self._label,
            extractor=pair.extractor.name,
            loader=pair.loader.name,
            state_id=key.id if key else None,
            succeeded=succeeded,
            seconds=self.account.seconds,
            streams=self.account.results(state, self._landed()),
            drift=self._watch.changes,
            timing=timing_of(stages, self._plan.discovery_seconds) if stages else None,
        )

    # While the plugins run

    def _from_extractor(self, block: bytes) -> Iterable[bytes]:
        self._extracted.observe(block)
        return self._onward(
            self._watch.passed(block, self._extracted) if self._is_watched else block
        )

    def _held_back(self) -> Iterable[bytes]:
        return self._onward(self._watch.rest(self._extracted) if self._is_watched else b"")

    def _onward(self, block: bytes) -> Iterable[bytes]:
        if self._exclusions.is_needed:
            block = self._exclusions.passed(block, self._extracted)
        return [block] if self._pipeline.mappers else self._to_loader(block)

    def _to_loader(self, block: bytes) -> Iterator[bytes]:
        if self._is_window:
            block = without_activations(block)
        for part in filter(None, self._validated(block) if self._rules else [block]):
            self._sent.observe(part)
            for observer in self.on_sent:
                observer(part)
            yield part

    def _validated(self, block: bytes) -> Iterator[bytes]:
        from meltano_dagster.singer.validation import InvalidMessageError

        self._prepare_validator()
        assert self._validator is not None
        try:
            yield from self._validator.valid_part(block)
        except InvalidMessageError as error:
            loader = self._pipeline.pair.loader
            raise PluginFailedError(
                f"{error} The {loader} would refuse it, so it was not sent.",
                "Correct the source, or the column's type with the extractor's `schema`. To load "
                f"such records unchecked, set `{SETTING}: false` for the loader.",
            ) from None

    def _prepare_validator(self) -> None:
        """Make the validator while the plugins start, since its libraries are slow to import."""
        if self._rules and not self._validator:
            from meltano_dagster.singer.validation import RecordValidator

            self._validator = RecordValidator(**asdict(self._rules))

    def _read_loader(self, block: bytes) -> None:
        other = []
        for line in block.splitlines():
            if state := self._sent.confirmed_state(line):
                self.confirmed = state
                self.on_confirmed(state)
            elif line.strip():
                other.append(line)
        if other:
            text = b"\n".join([*other, b""]).decode(errors="replace")
            self._chain.stages[-1].log_data(text)

    def _log(self, plugin: str, text: str) -> None:
        if plugin == self._pipeline.pair.extractor.name:
            self.account.requests.observe(text)
        self._context.emit(Output(plugin, text))

    def _tick(self) -> None:
        if self._context.cancellation.reason and not self._is_stopping:
            self._is_stopping = True
            loader = self._pipeline.pair.loader
            seconds = loader.annotations.flush_seconds
            flush = f" The {loader} has up to {seconds} s to load what it was sent."
            self._context.inform(f"Stopping.{'' if self._chain.was_aborted else flush}")
        self._prepare_validator()
        self.on_tick()
        if (now := time.monotonic()) - self._reported >= PROGRESS_SECONDS:
            self._reported = now
            self._context.emit(self.account.progress())

    # Once they have ended

    def _landed(self) -> set[str]:
        """The streams that were finished and confirmed before the plugins failed."""
        stages = self._chain.stages
        if self.account.is_complete or not stages or self._pipeline.destination.overwrites:
            return set()
        has_flushed = stages[-1].exit_code == 0 and not stages[-1].was_signalled
        return self.account.landed(self.confirmed, has_flushed=has_flushed)

    def _warn_of_what_was_missed(self) -> None:
        pair = self._pipeline.pair
        # A mapper may lose states too, or rework them.
        is_confirmed = self._extracted.ends_with(self.confirmed) or (
            self.confirmed is not None and self._sent.ends_with(self.confirmed)
        )
        if self._plan.request.state_key and not is_confirmed:
            self._context.warn(
                Problem(
                    f"The {pair.loader} never confirmed the last state of the {pair.extractor}.",
                    "The next run starts from the last one that it did confirm.",
                )
            )
