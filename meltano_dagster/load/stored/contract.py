"""A source's contract: what has been accepted of one extractor, in one environment.

It is not kept by state ID, or a new state ID would lift a block. Each state ID has a baseline in
it, since tenants differ, and what one of them lacks has not vanished.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypedDict

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.load.guards.drift import Accepted, Expected, Outline, Outlines
from meltano_dagster.load.request import StateKey
from meltano_dagster.project.annotations import Annotations
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.storage.ledger import Topic

# A loader whose folder has the date in its name has a new destination every day.
_MOST_DESTINATIONS = 8


class StageMatches(TypedDict):
    """A digest of one plugin's maps, and by key and rule the columns that they have matched."""

    digest: str
    matches: dict[str, dict[str, list[str]]]


class Baseline(Struct, frozen=True):
    """A source as a state ID last accepted it."""

    streams: dict[str, Outline] = {}
    matches: dict[str, StageMatches] = {}


class SentStreams(Struct, frozen=True):
    """Where an extractor's messages differ from its catalog, which only a load can show."""

    names: dict[str, str] = {}
    """By its ID in the catalog, the other name that a stream's messages carry."""
    uncatalogued: tuple[str, ...] = ()

    def joined(self, other: SentStreams) -> SentStreams:
        uncatalogued = sorted({*self.uncatalogued, *other.uncatalogued})
        return SentStreams(self.names | other.names, tuple(uncatalogued))


class Party(NamedTuple):
    """Who a baseline is for. Accepting in a scratch schema accepts no loss for the real one."""

    state_id: str
    destination: str
    """The `digest_of` its location."""


class SourceContract(Struct, frozen=True):
    """The stored record."""

    accepted: Accepted | None = None
    """None before the first load."""
    baselines: dict[str, Baseline] = {}
    """By their digests, so that a hundred tenants of one schema store it once."""
    parties: dict[str, dict[str, str]] = {}
    """By state ID and destination, the digest of a baseline. The latest destination is first."""
    sent: SentStreams = SentStreams()

    def baseline(self, party: Party) -> Baseline | None:
        """A new destination has the last one's baseline, so that moving accepts nothing."""
        digests = self.parties.get(party.state_id)
        if not digests:
            return None
        latest = next(iter(digests.values()))
        return self.baselines[digests.get(party.destination, latest)]

    def expected(self, party: Party, policy: Annotations) -> Expected:
        own = self.baseline(party)
        return Expected(own.streams if own else None, self.accepted, policy)

    def matches(self, party: Party) -> dict[str, StageMatches]:
        """A new state ID has those of the others, or it would not notice a rule that now misses."""
        own = self.baseline(party)
        baselines = [own] if own else self.baselines.values()
        return {stage: each for baseline in baselines for stage, each in baseline.matches.items()}

    def with_baseline(self, party: Party, baseline: Baseline) -> SourceContract:
        """The same, with one party's baseline replaced. It accepts nothing for the others."""
        earlier = self.parties.get(party.state_id, {})
        if next(iter(earlier), None) == party.destination and self.baseline(party) == baseline:
            return self
        digest = digest_of(msgspec.to_builtins(baseline))
        others = [each for each in earlier.items() if each[0] != party.destination]
        own = dict([(party.destination, digest), *others][:_MOST_DESTINATIONS])
        parties = self.parties | {party.state_id: own}
        used = {each for digests in parties.values() for each in digests.values()}
        stored = self.baselines | {digest: baseline}
        baselines = {key: each for key, each in stored.items() if key in used}
        return replace(self, baselines=baselines, parties=parties)

    def amended(self, party: Party, baseline: Baseline) -> SourceContract:
        """The same after a load or an `accept`: what one party has gained, all may load."""
        before = self.baseline(party) or Baseline()
        accepted = _amended(self.accepted or Accepted(), before.streams, baseline.streams)
        return replace(self.with_baseline(party, baseline), accepted=accepted)


CONTRACTS = Topic("contracts", 1, SourceContract)
_Change = Callable[[SourceContract], SourceContract]


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _amended(accepted: Accepted, before: Outlines, after: Outlines) -> Accepted:
    """Only the difference counts: a party may have more from a release that kept them apart."""
    columns = dict(accepted.columns)
    for stream, outline in after.items():
        old = before.get(stream, Outline())
        if outline != old and outline.has_columns:
            gained, given_up = outline.known - old.known, old.known - outline.known
            shared = set(columns.get(stream, outline.known))
            columns[stream] = tuple(sorted((shared - given_up) | gained))
    streams = {*accepted.streams, *(after.keys() - before.keys())}
    return Accepted(tuple(sorted(streams)), columns)


def read_contract(workspace: Workspace, extractor: str, state_id: str = "") -> SourceContract:
    """The contract in the workspace's environment. `state_id` is the one that asks, if any."""
    return _read(workspace, workspace.environment_name, extractor, state_id)


def update_contract(
    workspace: Workspace, extractor: str, known: SourceContract, change: _Change
) -> None:
    """Store what `change` makes of the contract, which was `known` when the run began."""
    _update(workspace, _key(workspace.environment_name, extractor), known, change)


def _update(workspace: Workspace, key: str, known: SourceContract, change: _Change) -> None:
    if change(known) != known:  # Most runs change nothing, and so need take no lock.
        workspace.storage.ledger.update(CONTRACTS, key, lambda stored: change(stored or known))


def copy_baselines(workspace: Workspace, old: str, new: str) -> None:
    """Give a state ID the baselines of another, as its state is copied or moved."""
    origin = _environment_of(workspace, old) or workspace.environment_name
    target = _environment_of(workspace, new) or origin
    for extractor in workspace.project.plugins_of(PluginType.EXTRACTORS):
        source = _read(workspace, origin, extractor.name)
        if old in source.parties:
            known = _read(workspace, target, extractor.name)
            change = partial(_with_copy, source=source, old=old, new=new)
            _update(workspace, _key(target, extractor.name), known, change)


def _with_copy(
    contract: SourceContract, *, source: SourceContract, old: str, new: str
) -> SourceContract:
    for destination, digest in reversed(source.parties[old].items()):
        contract = contract.with_baseline(Party(new, destination), source.baselines[digest])
    return replace(contract, accepted=contract.accepted or source.accepted)


def _key(environment: str | None, extractor: str) -> str:
    return f"{environment or ''} {extractor}"


def _environment_of(workspace: Workspace, state_id: str) -> str | None:
    """The environment that a state ID names. That of a schedule or of `--state-id` names none."""
    name = StateKey(state_id).environment
    return name if name in workspace.project.environments else None


def _read(
    workspace: Workspace, environment: str | None, extractor: str, state_id: str = ""
) -> SourceContract:
    stored = workspace.storage.ledger.read(CONTRACTS, _key(environment, extractor))
    return stored or _from_release_0_2(workspace, environment, extractor, state_id)


class _OldDestination(Struct):
    id: str
    streams: dict[str, Outline]


class _OldSource(Struct):
    destinations: list[_OldDestination] = []
    stages: dict[str, StageMatches] = {}


_OLD_SOURCES = Topic("sources", 1, _OldSource)
_OLD_SENT_STREAMS = Topic("sent-streams", 1, SentStreams)


def _from_release_0_2(
    workspace: Workspace, environment: str | None, extractor: str, asking: str
) -> SourceContract:
    """The contract that the records of 0.2.0 amount to. They stay, for hosts that still run it."""
    ledger, contract = workspace.storage.ledger, SourceContract()
    for key, record in sorted(ledger.records(_OLD_SOURCES).items()):
        state_id = key.removesuffix(f" {extractor}")
        is_here = state_id == asking or _environment_of(workspace, state_id) in (None, environment)
        if state_id != key and is_here:
            for each in reversed(record.destinations):
                baseline = Baseline(each.streams, record.stages)
                contract = contract.with_baseline(Party(state_id, each.id), baseline)
    sent = SentStreams()
    for key, each_pair in sorted(ledger.records(_OLD_SENT_STREAMS).items()):
        if key.startswith(f"{_key(environment, extractor)} "):
            sent = sent.joined(each_pair)
    return replace(contract, accepted=_common_to(contract.baselines.values()), sent=sent)


def _common_to(baselines: Iterable[Baseline]) -> Accepted | None:
    """What all have accepted, so that none gains what it was blocking."""
    sources = [baseline.streams for baseline in baselines]
    if not sources:
        return None
    columns: dict[str, frozenset[str]] = {}
    for source in sources:
        for stream, outline in source.items():
            if outline.has_columns:
                columns[stream] = columns.get(stream, outline.known) & outline.known
    streams = tuple(sorted(set(sources[0]).intersection(*sources)))
    return Accepted(streams, {stream: tuple(sorted(names)) for stream, names in columns.items()})
