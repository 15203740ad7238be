"""The stage that takes the columns which `select` excludes out of an extractor's records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.guards.arrivals import Arrivals
from meltano_dagster.load.guards.mask_stages import exclusions_of
from meltano_dagster.load.plan.discovery import Selection
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import takes_more
from meltano_dagster.singer.filters import ColumnFilter, Columns
from meltano_dagster.singer.messages import key_of
from meltano_dagster.singer.rules import ColumnKind


class ExclusionFilter(Stage):
    """The stage that keeps excluded columns out.

    A tap sends them if their inclusion is `automatic`, if it ignores its catalog's choice of
    columns, if it takes no catalog, or if its schema lacks them.
    """

    def __init__(self, selection: Selection | None, arrivals: Arrivals) -> None:
        self._arrivals, self._pipeline = arrivals, arrivals.routes.pipeline
        self._exclusions = exclusions = exclusions_of(self._pipeline.extractor)
        self._takes_catalog = selection is not None and selection.flag is not None
        self.is_needed = bool(exclusions.name_columns if self._takes_catalog else exclusions.texts)
        self._filter = ColumnFilter(keeps_schema=True)
        self._unfit_for_batches: set[str] = set()

    def passed(self, block: Block) -> Iterable[Block]:
        for name, message in self._arrivals.latest:
            self._note(name, message)
        if batched := self._arrivals.tally.batched & self._unfit_for_batches:
            raise self._error(
                "batch-unmasked",
                f"sends '{min(batched)}' as batch files, with a column that `select` excludes",
                "Remove the extractor's `batch_config`.",
            )
        return [self._filter.passed(block)]

    def _note(self, name: str, message: Mapping[str, Any]) -> None:
        schema, exclusions = message.get("schema"), self._exclusions
        id_ = next((route.id for route in self._arrivals.routes_of(name)), name)
        entry = self._arrivals.entry(id_)
        kept = exclusions.kept(id_, entry) if self._takes_catalog else set()
        keys = {*key_of(message.get("key_properties")), *key_of(message.get("bookmark_properties"))}
        listed = exclusions.columns(id_, entry.get("schema", schema), kept)
        announced = exclusions.columns(id_, schema, kept).keys()
        if self._pipeline.mapped_as([name]):
            for error in self._errors(name, id_, keys - kept, listed, announced):
                raise error

        # Many taps send more than their schemas list, so the exclusions hold as they are written.
        names, globs = exclusions.as_written(id_)
        if announced or listed or names or globs:
            columns = Columns({*announced, *listed, *(names - kept)} - keys, globs, kept | keys)
            self._filter.withhold(name, columns)
        # The SDK writes every column into a batch file, unless its query of a table leaves it out.
        destination = self._pipeline.destination
        loads_by_schema = destination.family.is_known and not destination.writes_files
        is_contained = not takes_more(schema) and (entry.get("table_name") or loads_by_schema)
        if announced or (listed and not is_contained):
            self._unfit_for_batches.add(name)

    def _errors(
        self,
        name: str,
        id_: str,
        keys: set[str],
        listed: Mapping[str, ColumnKind],
        announced: Iterable[str],
    ) -> Iterator[ConfigurationError]:
        """Why a stream's exclusions cannot be carried out."""
        exclusions, pipeline = self._exclusions, self._pipeline
        if not self._takes_catalog and exclusions.excludes_all_of(id_):
            yield self._error(
                "excluded-stream",
                f"takes no catalog, and so sends the stream '{name}', which `select` excludes",
                f"Drop it with `{name}: __NULL__` in a mapping. If it is to be loaded, remove "
                "the exclusion.",
            )
        for refusal in exclusions.excluded_keys(id_, keys):
            reason = f"sends '{name}', and {refusal.reason} {refusal.streams[id_]}"
            yield self._error(refusal.code, reason, str(refusal.remedies[0]))
        inner = [c for c, kind in listed.items() if "." in c and kind is not ColumnKind.PROPERTY]
        if inner and pipeline.extractor_maps.flattens:
            yield self._error(
                "flattened-exclusion",
                f"flattens its records, so '{name}.{inner[0]}' cannot be taken out of them",
                "Exclude the whole column, or have a mapper or the loader flatten them.",
            )
        next_maps = next(iter(pipeline.stream_maps), pipeline.loader_maps)
        for rule in (r for each in next_maps.applied(name) for r in each.expressions.values()):
            if needed := rule.needs.intersection(announced):
                yield self._error(
                    "excluded-input",
                    f"has '{name}.{min(needed)}' excluded by its `select`, but the rule for "
                    f"'{rule.column}' in `stream_maps` reads it",
                    "Remove the exclusion, and have the mapping hide or drop that column.",
                )

    def _error(self, code: str, reason: str, hint: str) -> ConfigurationError:
        extractor = self._pipeline.extractor
        where = extractor.settings.where("_select")
        return ConfigurationError(f"The {extractor.plugin} {reason}.", hint, where, code=code)
