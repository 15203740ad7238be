"""What is stored of a `verify`: a verdict on each stream, for `status` and Dagster's checks."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.operations.recording import finding_of, findings_of
from meltano_dagster.operations.verify.comparison import Comparison, VerifyRequest
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.results import (
    Finding,
    Origin,
    Verdict,
    VerifyResult,
    record,
)


def record_comparisons(
    context: RunContext,
    request: VerifyRequest,
    comparisons: Sequence[Comparison],
    refusals: Sequence[Refusal],
) -> None:
    compared: dict[str, Comparison] = {}
    for comparison in comparisons:  # Of a stream's several tables, one that differs tells more.
        for stream in comparison.streams:
            if stream not in compared or comparison.wrong or comparison.deleted:
                compared[stream] = comparison
    named = [stream for refusal in refusals for stream in refusal.streams]
    verdicts = {
        stream: _verdict(context, request, stream, compared.get(stream), refusals)
        for stream in [*compared, *named]
    }
    errors = tuple(finding_of(context, request.load, refusal) for refusal in refusals)
    _record(context, request, verdicts, errors)


def record_failure(context: RunContext, request: VerifyRequest, error: MeltanoDagsterError) -> None:
    _record(context, request, {}, findings_of(context, request.load, error))


def _verdict(
    context: RunContext,
    request: VerifyRequest,
    stream: str,
    comparison: Comparison | None,
    refusals: Sequence[Refusal],
) -> Verdict:
    facts = context.masker.mask_values(comparison.as_json()) if comparison else {}
    own = [_about(each, stream) for each in refusals if stream in each.streams or not each.streams]
    return Verdict(tuple(finding_of(context, request.load, each) for each in own), facts)


def _about(refusal: Refusal, stream: str) -> Refusal:
    """The refusal as it bears on one stream, so that a thousand verdicts do not each list all."""
    if not refusal.streams:
        return refusal
    remedies = [
        replace(each, streams=(stream,)) if isinstance(each, Remedy) and each.streams else each
        for each in refusal.remedies
    ]
    return replace(refusal, streams={stream: refusal.streams[stream]}, remedies=remedies)


def _record(
    context: RunContext,
    request: VerifyRequest,
    verdicts: dict[str, Verdict],
    errors: tuple[Finding, ...],
) -> None:
    load = request.load
    is_one_off = load.kind == "one-off"
    result = VerifyResult(
        Origin.of(context),
        load.pair.extractor.name,
        load.pair.loader.name,
        state_id=None if is_one_off else load.state_id,
        subset=tuple(sorted(request.streams)) or None,
        verdicts=verdicts,
        errors=errors,
        is_one_off=is_one_off,
    )
    record(context, result)
