"""The watch on an extractor's messages: the part of the review that no catalog allows.

A tap may have no catalog, or send other names, columns or kinds of message than its catalog says.
Each block passes these stages before a mapper or the loader gets it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from meltano_dagster.load.guards.arrivals import Arrivals
from meltano_dagster.load.guards.exclusions import ExclusionFilter
from meltano_dagster.load.guards.review import SourceReview
from meltano_dagster.load.guards.sent_drift import DriftWatch
from meltano_dagster.load.guards.sent_masks import MaskWatch
from meltano_dagster.load.plan.routes import Routes
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.messages import Tally


class SourceWatch:
    """The guards of what an extractor sends for some `routes`. They read the `tally` of it."""

    def __init__(self, context: RunContext, review: SourceReview, routes: Routes) -> None:
        self.tally = Tally()
        arrivals = Arrivals(routes, review.discovered, self.tally)
        self._drift = DriftWatch(context, review, arrivals)
        self._masks = MaskWatch(context, review, arrivals)
        exclusions = ExclusionFilter(review.selection, arrivals)
        self.stages: list[Stage] = []
        if self._drift.is_needed or self._masks.is_needed:
            self.stages += [self._drift, self._masks]
        if exclusions.is_needed:
            self.stages.append(exclusions)
        if self.stages:
            self.stages.insert(0, arrivals)

    @property
    def changes(self) -> Mapping[str, Sequence[str]]:
        """By stream, a sentence for each change that has not been accepted."""
        return self._drift.changes

    def commit(self) -> None:
        """Remember the source and what the masks matched, now that the load has succeeded."""
        self._drift.commit(self._masks.matches)
