"""Stages: what sees, changes or refuses each block of messages on its way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import asdict

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.transfer.sdk_loader import SETTING, SdkRules
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.singer.block import Block

if TYPE_CHECKING:
    from meltano_dagster.singer.validation import RecordValidator


class Bulk(Struct, frozen=True):
    """The rows of a stream that a direct copy has put into its table. A few have passed."""

    stream: str
    unseen_rows: int
    null_keys: int
    """How many of all the stream's rows have null for their replication key."""


class Stage:
    """One step of a transfer. If it raises, nothing more passes and the plugins are stopped."""

    __slots__ = ()  # So that a Struct can be one.

    def passed(self, block: Block) -> Iterable[Block]:
        """What goes on in place of this block."""
        return [block]

    def rest(self) -> Iterable[Block]:
        """What it still has to give, once the messages have ended well."""
        return ()

    def tick(self) -> None:
        """Called several times a second, even if nothing passes."""

    def bypassed(self, bulk: Bulk) -> None:
        """Called for a sink's stages once a direct copy is committed."""


def through(stages: Sequence[Stage], blocks: Iterable[Block]) -> Iterator[Block]:
    """What comes out of the last stage. No stage is given an empty block."""
    for block in blocks:
        if block.data and stages:
            yield from through(stages[1:], stages[0].passed(block))
        elif block.data:
            yield block


def rest_of(stages: Sequence[Stage]) -> Iterator[Block]:
    for number, stage in enumerate(stages, 1):
        yield from through(stages[number:], stage.rest())


class Observing(Stage, Struct):
    """A stage that shows each block's bytes to a function."""

    observe: Callable[[bytes], None]

    def passed(self, block: Block) -> Iterable[Block]:
        self.observe(block.data)
        return [block]


class WithoutActivations(Stage):
    """A stage that leaves out each ACTIVATE_VERSION, on which a loader deletes its other rows."""

    def passed(self, block: Block) -> Iterable[Block]:
        return [block.without("ACTIVATE_VERSION")]


class Validation(Stage, Struct, dict=True):
    """A stage that validates records as the loader would, so that the loader need not."""

    rules: SdkRules
    loader: Plugin

    def passed(self, block: Block) -> Iterable[Block]:
        from meltano_dagster.singer.validation import InvalidMessageError

        try:
            for part in self._validator.valid_part(block.data):
                yield block if part is block.data else Block(part)
        except InvalidMessageError as error:
            raise PluginFailedError(
                f"{error} The {self.loader} would refuse it, so it was not sent.",
                "Correct the source, or the column's type with the extractor's `schema`. To load "
                f"such records unchecked, set `{SETTING}: false` for the loader.",
                code="invalid-record",
            ) from None

    def tick(self) -> None:
        _ = self._validator  # Its libraries are slow to import, so do that while the plugins start.

    @cached_property
    def _validator(self) -> RecordValidator:
        from meltano_dagster.singer.validation import RecordValidator

        return RecordValidator(**asdict(self.rules))
