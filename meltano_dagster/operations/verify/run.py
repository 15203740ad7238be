"""`verify` from end to end: plan, lock if it may write, read, compare, mend, and compare again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector, why_never_looked_into
from meltano_dagster.destinations.destination import Destination
from meltano_dagster.destinations.files import files_written
from meltano_dagster.errors import ConfigurationError, PluginFailedError
from meltano_dagster.load.plan.full_tables import as_full_tables
from meltano_dagster.load.plan.plan import LoadPlan, Part, plan_load
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.load.request import route_of
from meltano_dagster.operations.verify.comparing import (
    FilledTable,
    compare,
    filled_tables,
    silent_streams,
)
from meltano_dagster.operations.verify.comparison import (
    Comparison,
    VerifyRequest,
    VerifyResult,
    differences,
)
from meltano_dagster.operations.verify.deleted_rows import erase, refusal_to_erase, rows_deleted
from meltano_dagster.operations.verify.reading import Reading, part_to_read, read_source
from meltano_dagster.operations.verify.recording import record_comparisons, record_failure
from meltano_dagster.operations.verify.repairing import note_mended, refusal_to_repair, repair
from meltano_dagster.operations.verify.sifting import Sifter
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import holding
from meltano_dagster.runtime.installing import with_locks
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.state import State
from meltano_dagster.singer.state_policy import StatePolicy
from meltano_dagster.storage.runs import Run


def can_verify(context: RunContext, loader: ResolvedPlugin) -> bool:
    """Whether a loader can be looked into. Only one of no known database is started to ask it."""
    if why_never_looked_into(loader):
        return False
    if Destination.of(loader).family.engine:
        return True
    with Inspector(context) as inspector, suppress(CannotLookError, ConfigurationError):
        inspector.start(loader)
        inspector.traits()
        return True
    return False


def verify(context: RunContext, request: VerifyRequest) -> VerifyResult:
    """Compare some streams with their tables, and mend what was asked. No state is saved."""
    try:
        result = _verify(context, request)
    except (PluginFailedError, RefusedError) as error:  # Any other says nothing of the pipeline.
        record_failure(context, request, error)
        raise
    record_comparisons(context, request, result.comparisons, result.refusals)
    return result


def _verify(context: RunContext, request: VerifyRequest) -> VerifyResult:
    context, [load] = with_locks(context, [request.load])
    request, pair = replace(request, load=load), load.pair
    name = f"verify-{route_of(pair.extractor, pair.loader)}"
    with context.logged(name), Inspector(context) as inspector:
        plan = as_full_tables(plan_load(context, load, inspector))
        try:
            return _Verification(context, request, plan, inspector).run()
        except CannotLookError as error:
            raise ConfigurationError(
                f"The destination of the {pair.loader} cannot be compared, because "
                f"{str(error).rstrip('.')}.",
                "`verify` reads the databases of target-duckdb, of PipelineWise's loaders, and of "
                "the SQL loaders on the Singer SDK, with the loader's own settings.",
                code="cannot-compare",
            ) from None


class _Verification(Struct, frozen=True):
    context: RunContext
    request: VerifyRequest
    plan: LoadPlan
    inspector: Inspector

    def run(self) -> VerifyResult:
        request, plan, inspector = self.request, self.plan, self.inspector
        part = part_to_read(plan, inspector, request.streams)
        with self._at_destination():
            inspector.connect()  # If that fails, it should before the whole source is read.
        if plan.source is None:
            inspector.stop()  # Its memory would add to the extractor's.

        loads = self._latest_loads()
        with self._state() as state:
            sifter = Sifter(self.context, plan, inspector, self._at_destination)
            reading = read_source(self.context, plan, part, request.streams, sifter)
            tables = filled_tables(self.context, inspector, reading)
            with self._at_destination():
                found = {
                    t.name: compare(inspector, t, state, repairs=request.repair) for t in tables
                }
                if not request.writes and self._latest_loads() != loads:
                    found = {name: each.beside_a_load() for name, each in found.items()}
                obstacles = self._obstacles_to_erasing(reading, tables, found)
                refused, mended = self._mend(part, tables, found, obstacles, state)
        comparisons = [*(found | mended).values(), *silent_streams(reading)]
        refusals = [
            *(each for each in plan.held if _is_about(each, request.streams)),
            *refused,
            *differences(request, comparisons),
            *rows_deleted(request, comparisons, obstacles),
        ]
        return VerifyResult(comparisons, refusals)

    def _latest_loads(self) -> list[Run]:
        """They change as a load of the pair begins, shows that it is alive, or ends."""
        state_id = self.plan.state_id
        return self.context.workspace.storage.runs.latest(state_id) if state_id else []

    def _obstacles_to_erasing(
        self, reading: Reading, tables: Sequence[FilledTable], found: Mapping[str, Comparison]
    ) -> dict[str, Refusal]:
        refusal = partial(refusal_to_erase, self.context, self.request, self.plan, reading)
        with_deleted = (table for table in tables if found[table.name].deleted)
        refusals = {table.name: refusal(table, found[table.name]) for table in with_deleted}
        return {name: each for name, each in refusals.items() if each}

    def _mend(
        self,
        part: Part,
        tables: Sequence[FilledTable],
        found: dict[str, Comparison],
        obstacles: Mapping[str, Refusal],
        state: State,
    ) -> tuple[list[Refusal], dict[str, Comparison]]:
        """Repair and erase where that is asked and safe, and compare those tables again."""
        context, request, plan, inspector = self.context, self.request, self.plan, self.inspector
        refused = list(obstacles.values()) if request.erases else []
        to_repair, to_erase = [], []
        for table in tables:
            comparison = found[table.name]
            if request.erases and comparison.deleted and table.name not in obstacles:
                to_erase.append(table)
            if request.repair and comparison.wrong:
                if refusal := refusal_to_repair(plan, table, comparison):
                    refused.append(refusal)
                else:
                    to_repair.append(table)
        if to_erase:  # First, so that a row which only seemed to have another key comes back.
            erase(request, inspector, to_erase)
        if to_repair:
            inspector.stop()  # It must let go of a database that is a file.
            rows = sum(found[table.name].wrong for table in to_repair)
            context.inform(f"Sending the {plan.request.pair.loader} {rows:,} of the rows again.")
            repair(context, plan, part, to_repair)

        written = {table.name: table for table in (*to_repair, *to_erase)}
        mended = {
            name: compare(inspector, table, state).since(found[name], request.deleted)
            for name, table in written.items()
        }
        if request.writes:
            note_mended(context, plan, tables, found | mended)
        return refused, mended

    @contextmanager
    def _state(self) -> Iterator[State]:
        """The pair's state. A run that may write holds its ID, or it could undo a newer load."""
        context, load = self.context, self.request.load
        storage, key = context.workspace.storage, load.state_key
        if key is None:
            yield {}
        elif not self.request.writes:
            yield storage.states.singer_state(key.id)
        else:
            wait = context.waiter(f"the run that holds '{key.id}'") if load.options.waits else None
            with storage.session(
                key.id, run_id=context.run_id, trigger=context.trigger, wait=wait, save=False
            ) as session:
                session.follow(StatePolicy(session.stored))
                yield session.stored.state
                # With no details, the run would pass for a load of Meltano's.
                details = {"extractor": load.pair.extractor.name, "loader": load.pair.loader.name}
                environment = context.workspace.environment_name
                session.commit({**details, "environment": environment, "rows": {}})

    @contextmanager
    def _at_destination(self) -> Iterator[None]:
        workspace = self.context.workspace
        files = files_written(workspace, self.plan.pipeline.loader, workspace.cwd)
        with holding(self.context, files), self.inspector.visit():
            yield


def _is_about(refusal: Refusal, asked: Sequence[str]) -> bool:
    return not asked or not refusal.streams.keys().isdisjoint(asked)
