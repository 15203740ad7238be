"""The check for streams with no key, whose rows a database takes twice if they are read twice."""

from __future__ import annotations

from collections.abc import Iterator

from meltano_dagster.errors import Problem
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.routes import Routes
from meltano_dagster.operations.check.findings import Finding
from meltano_dagster.refusals import listed


def check_keyless(pipeline: Pipeline, selection: Selection) -> Iterator[Finding]:
    family, pair = pipeline.destination.family, pipeline.pair
    doubled = {}
    for route in Routes.planned(pipeline, selection.streams, selection.chosen, {}):
        is_added = any(not family.overwrites(name) for name in route.loaded_as)
        if route.has_key or not is_added:
            continue
        if route.stream.resumes or route.stream.is_log_based:
            doubled[route.id] = "the rows that a run reads again, such as those at its bookmark"
        else:
            doubled[route.id] = "all of its rows, on each run that reads it in full"
    if doubled:
        message = (
            f"These streams of the {pair.extractor} have no key, so the {pair.loader} doubles:"
        )
        hint = (
            "Give each a key with `table-key-properties` in the extractor's `metadata`, or with "
            "`__key_properties__` in a mapping."
        )
        problem = Problem(message + listed(doubled), hint, pair.extractor.location)
        yield Finding("warning", "appends", problem)
