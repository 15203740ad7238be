"""The parts of a load side by side, and the one error that stands for all of theirs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.plan.plan import LoadPlan, Part
from meltano_dagster.load.remedies import RefusedError
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.events import Notice


def run_parts(parts: Sequence[Part], run: Callable[[Part], None]) -> dict[str, MeltanoDagsterError]:
    """Run the parts, and return the error of each that failed, by its label.

    A shard that fails leaves the others to finish and to save their work.
    """

    def error_of(part: Part) -> MeltanoDagsterError | None:
        try:
            run(part)
        except MeltanoDagsterError as error:
            return error
        return None

    if len(parts) > 1:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

        with ThreadPoolExecutor(len(parts)) as pool:
            errors = list(pool.map(error_of, parts))
    else:
        errors = list(map(error_of, parts))
    return {part.label: error for part, error in zip(parts, errors, strict=True) if error}


def raise_for(context: RunContext, plan: LoadPlan, errors: dict[str, MeltanoDagsterError]) -> None:
    """Raise the first failure or, if nothing failed, all the refusals. Report the rest."""
    held, failures = list(plan.held), {}
    for label, error in errors.items():
        if isinstance(error, RefusedError):
            held += error.refusals
        else:
            failures[label] = error
    refused = RefusedError(held, plan.request, context.workspace) if held else None
    first = next(iter(failures.values()), refused)
    for label, error in failures.items():
        if str(error) != str(first):
            context.emit(Notice("error", f"{label}: {error}", error.problem.code))
    if refused and failures:
        context.report(refused)
    if first:
        raise first
