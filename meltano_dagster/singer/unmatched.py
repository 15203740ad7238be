"""What the checks of maps and of exclusions share: their matches, and `unmatched`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from meltano_dagster.refusals import Refusal
from meltano_dagster.singer.likeness import nearest

Matches = dict[str, dict[str, set[str]]]
"""By key and then by rule, the source's streams in which it matched. The key's are under `KEY`."""
KEY = ""

_MOST_NAMED = 5


@dataclass(frozen=True)
class Unmatched(Refusal):
    """A refusal that ends once its `entries` are listed in `unmatched`.

    With no streams, nothing could leak, and it is only a warning.
    """

    entries: Sequence[str] = ()


@dataclass(frozen=True)
class Evidence:
    """What is known of one plugin's maps, or of its exclusions, beside the streams at hand."""

    listed: Collection[str] = ()
    """The annotation `unmatched`."""
    before: Matches = field(default_factory=dict)
    """What has matched in earlier loads."""
    now: Matches = field(default_factory=dict)
    """What has matched in this one so far."""
    is_whole: bool = True
    """Whether all of the source's streams are at hand, as they are with a catalog."""

    def has_matched(self, key: str, rule: str = KEY) -> bool:
        return rule in self.now.get(key, ())

    def is_stray(self, key: str, rule: str = KEY) -> bool:
        """Whether it has never matched, and is not listed as meant."""
        is_known = self.has_matched(key, rule) or rule in self.before.get(key, ())
        return not is_known and entry_for(key, rule) not in self.listed

    def streams_before(self, key: str, rule: str = KEY) -> Collection[str]:
        return self.before.get(key, {}).get(rule, ())


def entry_for(stream: str, column: str = KEY) -> str:
    """How `unmatched` lists a key or a stream, and a rule or a column."""
    return f"{stream}.{column}" if column else stream


def note(matches: Matches, key: str, rule: str, streams: Iterable[str]) -> None:
    matches.setdefault(key, {}).setdefault(rule, set()).update(streams)


def subject(noun: str, names: Sequence[str]) -> tuple[str, str]:
    """Such as "the keys 'a', 'b'", and the form of "match" that goes with it."""
    quoted = ", ".join(f"'{name}'" for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    if len(names) == 1:
        return f"the {noun} {quoted}", "matches"
    return f"the {noun}s {quoted}{more}", "match"


def hints(written: Sequence[str], known: Collection[str]) -> list[str]:
    """A guess at what each of the first few names was meant to be."""
    guesses = (nearest(name, known) for name in written[:_MOST_NAMED])
    return [f"Did you mean '{guess}'?" for guess in dict.fromkeys(guesses) if guess]


def holding(streams: Iterable[str]) -> Mapping[str, str]:
    return dict.fromkeys(streams, "")
