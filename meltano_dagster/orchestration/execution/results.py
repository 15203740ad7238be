"""A stored result as Dagster's events, which are the same wherever its run took place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

import dagster as dg
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.orchestration.execution.facts import (
    FULL_TABLE,
    TABLE,
    is_from_scratch,
    of_a_one_off,
    of_a_range,
    stream_facts,
    verify_facts,
)
from meltano_dagster.orchestration.execution.history import (
    AssetHistory,
    fact_of,
    materialization,
    version_of,
)
from meltano_dagster.orchestration.execution.step import TRIGGER
from meltano_dagster.orchestration.execution.versions import with_kept_versions
from meltano_dagster.orchestration.internals import CheckSpec
from meltano_dagster.orchestration.project import ProjectAssets
from meltano_dagster.orchestration.translator import COLUMN_SCHEMA
from meltano_dagster.project.pairs import pair_key
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.events import LoadEnded, StreamResult
from meltano_dagster.runtime.results import (
    AcceptResult,
    LoadResult,
    Origin,
    Verdict,
    VerifyResult,
    failed_verdicts,
    latest_results,
)
from meltano_dagster.singer.catalog import Stream
from meltano_dagster.storage.storage import Storage

COLUMNS_CHECK = "columns_unchanged"
VERIFY_CHECK = "matches_source"
ONE_OFF = "A one-off run, which leaves the asset as it was."
BY_MELTANO = "meltano"
"""The trigger of a result that is made up from a run of Meltano's, which counts no rows."""

_LONGEST_DESCRIPTION = 2000

AssetEvent = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


def column_check_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    return CheckSpec(
        COLUMNS_CHECK,
        asset=key,
        description="Warns of a change at the source, such as a lost column, until it is accepted.",
    )


def verify_check_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    return CheckSpec(
        VERIFY_CHECK,
        asset=key,
        description="Compares the whole table with its source. It runs only in the pair's verify "
        "job, or when it is executed without any asset.",
    )


def whence(origin: Origin) -> str | None:
    """For a run outside Dagster, a sentence that says so."""
    if origin.trigger == TRIGGER:
        return None
    return f"Outside Dagster, by the run {origin.run_id} at {origin.ended_at:%F %T} UTC."


class Partitions(Struct, frozen=True):
    """The assets whose partitions a load fills, and the first and last of those partitions."""

    assets: Set[dg.AssetKey]
    first: str
    last: str

    @property
    def only(self) -> str | None:
        return self.first if self.first == self.last else None


class PairEvents(Struct, frozen=True, dict=True):
    """The assets of one pair, and the events that its results give them.

    A stream's name is None where the whole pair is one asset.
    """

    project_assets: ProjectAssets
    extractor: Plugin
    loader: Plugin
    history: AssetHistory
    storage: Storage

    @cached_property
    def known(self) -> Mapping[str, Stream]:
        """The streams that are assets, by their IDs."""
        prepared = self.project_assets.prepared_pair(self.extractor, self.loader)
        return {stream.id: stream for stream in prepared.streams} if prepared else {}

    @property
    def environment(self) -> str | None:
        """The environment that the assets run in, unless a run chooses another."""
        planned = self.project_assets.pairs.get(pair_key(self.extractor.name, self.loader.name))
        env = planned.env if planned else {}
        return env.get("MELTANO_ENVIRONMENT") or self.project_assets.environment_name

    def key(self, name: str | None) -> dg.AssetKey:
        return self.spec(name).key

    def spec(self, name: str | None) -> dg.AssetSpec:
        stream = None if name is None else self.known.get(name) or Stream(name, name)
        return self.project_assets.spec(self.extractor, self.loader, stream)

    def of(
        self,
        result: LoadResult | VerifyResult | AcceptResult,
        partitions: Partitions | None = None,
        is_own: Callable[[dg.AssetKey], bool] = lambda _: True,
    ) -> Iterator[AssetEvent]:
        """A result's events. `is_own` leaves out the streams that another shard will report."""
        if isinstance(result, LoadResult):
            yield from self._of_load(result, partitions, is_own)
            yield from self._standing_failures(result)
        elif isinstance(result, VerifyResult):
            yield from self._of_verification(result)
        else:
            yield from self.column_checks(self.known, {})

    def _of_load(
        self,
        result: LoadResult,
        partitions: Partitions | None,
        is_own: Callable[[dg.AssetKey], bool],
    ) -> Iterator[AssetEvent]:
        """Each stream's materialization, or else an observation, and then its checks."""
        failed, told = self.failed(result), set[str | None]()
        for part in result.parts:
            streams = self._streams_of(result, part)
            told.update(streams)
            events = {
                name: self._event(result, part, name, stream, name in failed, partitions)
                for name, stream in streams.items()
            }
            idle = {
                name: event
                for name, event in events.items()
                if isinstance(event, dg.AssetMaterialization)
                and (streams[name].rows == 0 or streams[name].is_read_again)
                and not is_from_scratch(result, name)
            }
            if partitions is None or partitions.only:
                keys = [event.asset_key for event in idle.values()]
                latest = self.history.latest(keys, partitions.only if partitions else None)
                runs, run_id = self.storage.runs, result.origin.run_id
                events |= with_kept_versions(idle, latest, runs, part.state_id, run_id)
            yield from events.values()
        for name in failed:
            if name not in told and is_own(self.key(name)):
                yield dg.AssetObservation(self.key(name), _why_failed(result, name))

        changes = {name: found for part in result.parts for name, found in part.drift.items()}
        checked = [name for name in self.known if name in told and name not in failed]
        checked += [name for name in changes if name in told or is_own(self.key(name))]
        yield from self.column_checks(dict.fromkeys(checked), changes)

    def _of_verification(self, result: VerifyResult) -> Iterator[AssetEvent]:
        """Each stream's counts as an observation, and its check."""
        for name, verdict in result.verdicts.items():
            if name not in self.known:
                continue
            description = ONE_OFF if result.is_one_off else "Compared with its source."
            yield dg.AssetObservation(self.key(name), description, verify_facts(verdict))
            if not result.is_one_off:
                yield self._verify_check(name, verdict)

    def _standing_failures(self, result: LoadResult) -> Iterator[AssetEvent]:
        """The failed checks of `verify` again, which Dagster forgets with each materialization."""
        if result.state_id is None or result.kind != "usual":
            return
        loaded = {name for part in result.parts for name in part.streams}
        for name, verdict in failed_verdicts(latest_results(self.storage, result.state_id)).items():
            if name in self.known and name in loaded:
                yield self._verify_check(name, verdict)

    def _verify_check(self, name: str, verdict: Verdict) -> dg.AssetCheckEvaluation:
        summary = "\n".join(map(str, verdict.findings)) or "The table matches its source."
        return dg.AssetCheckEvaluation(
            asset_key=self.key(name),
            check_name=VERIFY_CHECK,
            passed=verdict.has_passed,
            description=summary.replace("\n", "  \n"),  # Markdown would join the lines.
            metadata=verify_facts(verdict),
        )

    def is_elsewhere(self, result: LoadResult) -> bool:
        """Whether a load filled tables that neither the definitions nor the last loads name."""
        prepared: dict[str, set[str]] = defaultdict(set)
        for (loader, extractor, name, _), tables in self.project_assets.prepared.tables.items():
            if (loader, extractor) == (self.loader.name, self.extractor.name):
                prepared[name].update(str(replace(table, database=None)) for table in tables)
        filled = {
            name: s.table for part in result.parts for name, s in part.streams.items() if s.table
        }
        if any(table in prepared[name] for name, table in filled.items()):
            return False
        latest = self.history.latest([self.key(name) for name in filled]).values()
        before = {fact_of(made.event, TABLE) or fact_of(made.event, FULL_TABLE) for made in latest}
        return bool(before - {None}) and before.isdisjoint(filled.values())

    def failed(self, result: LoadResult) -> dict[str | None, None]:
        """The streams that a load was to make and did not, in order."""
        if not result.errors:
            return {}
        names: list[str | None] = [name for error in result.errors for name in error.streams]
        for part in result.parts:
            if not part.succeeded:
                streams = self._streams_of(result, part)
                names += [name for name, stream in streams.items() if not stream.has_landed]
        if not (names or result.parts):
            names += result.subset or self.known
        if not self.known:
            return dict.fromkeys([*names, None])
        # A refusal may name a stream that is not there, as after a slip of the pen.
        sent = {name for part in result.parts for name in part.streams}
        return dict.fromkeys(name for name in names if name in self.known or name in sent)

    def column_checks(
        self, names: Iterable[str], changes: Mapping[str, Sequence[str]]
    ) -> Iterator[dg.AssetCheckEvaluation]:
        """The check of each of these streams that is an asset, given the unaccepted `changes`."""
        for name in filter(self.known.__contains__, names):
            found = changes.get(name, ())
            advice = "To accept that, run with `accept_changes: true` in the launchpad."
            yield dg.AssetCheckEvaluation(
                asset_key=self.key(name),
                check_name=COLUMNS_CHECK,
                passed=not found,
                severity=dg.AssetCheckSeverity.WARN,
                description=(
                    " ".join([*found, advice])
                    if found
                    else "No column has vanished or changed its type."
                ),
            )

    def _streams_of(self, result: LoadResult, part: LoadEnded) -> dict[str | None, StreamResult]:
        """A part's streams, and the assets that stand for what it does not name."""
        streams: dict[str | None, StreamResult] = {}
        for name, stream in part.streams.items():
            known = self.known.get(name)
            # Meltano records no columns, and nor does a host where the project is not prepared.
            is_bare = known and not stream.columns
            streams[name] = replace(stream, columns=known.columns) if known and is_bare else stream
        prepared = self.project_assets.prepared_pair(self.extractor, self.loader)
        if prepared is None:
            rows = [stream.rows for stream in part.streams.values()]
            is_counted = None not in rows and result.origin.trigger != BY_MELTANO
            streams[None] = StreamResult("", sum(filter(None, rows)) if is_counted else None)
        elif part is result.parts[-1] and result.subset is None:
            # If a quiet stream went unreported, Dagster would skip all that reads it.
            sent = {name for each in result.parts for name in each.streams}
            quiet = (name for name in prepared.uncatalogued if name not in sent)
            streams |= {name: StreamResult(name, 0) for name in quiet}
        return streams

    def _event(
        self,
        result: LoadResult,
        part: LoadEnded,
        name: str | None,
        stream: StreamResult,
        has_failed: bool,
        partitions: Partitions | None,
    ) -> dg.AssetMaterialization | dg.AssetObservation:
        spec, facts = self.spec(name), stream_facts(result, part, stream)
        if has_failed:
            facts.pop(COLUMN_SCHEMA, None)
        if result.kind == "one-off":
            facts = of_a_one_off(facts)
        if has_failed:
            return dg.AssetObservation(spec.key, _why_failed(result, name), facts)
        if result.kind == "one-off":
            return dg.AssetObservation(spec.key, ONE_OFF, facts)
        if spec.partitions_def and not (partitions and spec.key in partitions.assets):
            return dg.AssetObservation(spec.key, "Loaded outside its partitions.", facts)
        if partitions and not partitions.only:
            facts = of_a_range(facts, partitions.first, partitions.last)
        return materialization(spec.key, facts, whence(result.origin))


def _why_failed(result: LoadResult, stream: str | None) -> str:
    own = [error for error in result.errors if stream in error.streams]
    causes = "\n".join(map(str, own or result.errors))[:_LONGEST_DESCRIPTION]
    return "\n".join(filter(None, [f"The load failed. {causes}", whence(result.origin)]))


def as_result(context: dg.OpExecutionContext, event: AssetEvent) -> Any:
    """The event as a step's result, if it is of a selected asset or check, and else unchanged."""
    key = event.asset_key
    if isinstance(event, dg.AssetMaterialization) and key in context.selected_asset_keys:
        version = version_of(event)
        return dg.MaterializeResult(
            asset_key=key,
            metadata=event.metadata,
            data_version=dg.DataVersion(version) if version else None,
        )
    if (
        isinstance(event, dg.AssetCheckEvaluation)
        and dg.AssetCheckKey(key, event.check_name) in context.selected_asset_check_keys
    ):
        return dg.AssetCheckResult(
            asset_key=key,
            check_name=event.check_name,
            passed=event.passed,
            severity=event.severity,
            description=event.description,
            metadata=event.metadata,
        )
    return event
