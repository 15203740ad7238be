"""What `verify` is asked, what it finds, and what a user is then told."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from meltano_dagster.load.request import LoadRequest
from meltano_dagster.refusals import Refusal, Remedy

Deleted = Literal["report", "ignore", "mark", "remove"]
Keys = Sequence[Sequence[str]]


class VerifyRequest(Struct, frozen=True):
    """What to compare, and what to mend."""

    load: LoadRequest
    """The pair as it is usually loaded, with its state ID."""
    streams: Sequence[str] = ()
    """With none, all that are selected."""
    repair: bool = False
    deleted: Deleted = "report"
    """What to do with the rows that are gone from the source."""
    force: bool = False
    """Whether more than half of a table may be marked or removed."""

    @property
    def erases(self) -> bool:
        return self.deleted in ("mark", "remove")

    @property
    def writes(self) -> bool:
        return self.repair or self.erases


class Comparison(Struct, frozen=True):
    """One table against the streams that fill it, as `verify` leaves it.

    The numbers count keys, or rows if there is no key.
    """

    streams: tuple[str, ...]
    table: str | None = None
    at_source: int | None = None
    at_destination: int | None = None
    missing: int = 0
    different: int = 0
    different_columns: Mapping[str, int] = field(default_factory=dict)
    pending: int = 0
    """Those that have changed at the source since the last load, and that the next will bring."""
    deleted: int = 0
    """Those that the destination has, and the source no longer does."""
    duplicates: int = 0
    """With no key, the copies of a row beyond those that the source has."""
    repaired: int = 0
    marked: int = 0
    removed: int = 0
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why each of these columns was not compared."""
    reason: str | None = None
    """Why nothing was."""
    has_key: bool = True
    can_mark: bool = False
    """Whether the table has the column `_sdc_deleted_at`."""
    missing_keys: Keys = ()
    different_keys: Keys = ()
    deleted_keys: Keys = ()
    """The first few of each."""

    @property
    def stream(self) -> str:
        return ", ".join(self.streams)

    @property
    def wrong(self) -> int:
        """How many rows a repair would send."""
        return self.missing + self.different

    def beside_a_load(self) -> Comparison:
        """The same if nothing differs. Else a load may have brought rows newer than those read."""
        if not (self.wrong or self.deleted or self.duplicates):
            return self
        reason = "a load ran meanwhile, so verify again (`--repair` keeps loads out)"
        return Comparison(self.streams, self.table, reason=reason)

    def since(self, before: Comparison, deleted: Deleted) -> Comparison:
        """The same, with the counts of what has been mended since an earlier comparison."""
        if self.reason:
            return self
        erased = max(before.deleted - self.deleted, 0)
        return replace(
            self,
            repaired=max(before.wrong - self.wrong, 0),
            marked=erased if deleted == "mark" else 0,
            removed=erased if deleted == "remove" else 0,
        )

    def as_json(self) -> dict[str, Any]:
        """Its numbers, without the keys themselves, which may be personal."""
        fields = {name: value for name, value in asdict(self).items() if not name.endswith("_keys")}
        del fields["streams"], fields["has_key"], fields["can_mark"]
        return {"stream": self.stream, **fields}


class VerifyResult(Struct, frozen=True):
    """How `verify` has ended. It has failed if there is any refusal."""

    comparisons: Sequence[Comparison]
    refusals: Sequence[Refusal]
    """Each names its streams: what is still wrong with them, or why they were not mended."""


def facts_of(
    comparisons: Sequence[Comparison], fact: Callable[[Comparison], str | None]
) -> dict[str, str]:
    """By stream, what there is to say of its tables."""
    facts = ((each, fact(each)) for each in comparisons)
    return {stream: text for each, text in facts if text for stream in each.streams}


def differences(request: VerifyRequest, comparisons: Sequence[Comparison]) -> Iterator[Refusal]:
    """A refusal for each kind of fault that is left, but for the deleted rows of a key."""
    keyed = [each for each in comparisons if each.has_key]
    keyless = [each for each in comparisons if not each.has_key]
    counts_deleted = request.deleted != "ignore"

    if facts := facts_of(keyed, _wrong_rows):
        remedy: Remedy | str = Remedy("To mend them", "verify", tuple(facts), {"repair": True})
        if request.repair:
            remedy = "Look in the loader's output, and for rules or triggers on these tables."
        yield Refusal("rows-differ", "These tables differ from their source:", facts, [remedy])

    def keyless_faults(each: Comparison) -> str:
        counts = {"missing": each.missing, "duplicated": each.duplicates}
        return _counted(counts | {"deleted at the source": each.deleted * counts_deleted})

    if facts := facts_of(keyless, keyless_faults):
        reload = Remedy("Empty them, and then", "resync", tuple(facts))
        reason = "These tables have no key, and differ from their source:"
        yield Refusal("keyless-rows-differ", reason, facts, [reload])

    if facts := facts_of(comparisons, lambda each: each.reason):
        yield Refusal("not-compared", "These streams were not compared:", facts)


def _wrong_rows(comparison: Comparison) -> str:
    columns = ", ".join(f"`{name}`" for name in comparison.different_columns)
    return _counted(
        {"missing": comparison.missing, f"different, in {columns}": comparison.different}
    )


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
