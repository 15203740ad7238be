"""The account of a transfer: what passed of each stream, and where the time went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError
from meltano_dagster.load.guards.masked_bookmarks import shown_bookmark
from meltano_dagster.load.plan.routes import Routes, StreamRoute
from meltano_dagster.processes.chain import Link
from meltano_dagster.runtime.events import StreamResult, Timing, Usage
from meltano_dagster.singer.catalog import Catalog, columns_of, own_metadata
from meltano_dagster.singer.messages import Flow, RequestCount, Tally
from meltano_dagster.singer.state import State, bookmark_of


class _Count(Struct, frozen=True):
    """What passed of one of the extractor's streams, whatever a mapping calls it."""

    route: StreamRoute
    flow: Flow
    is_batched: bool = False
    is_silent: bool = False
    is_joined: bool = False
    """Whether the loader gets it under the same name as another."""


class Account(Struct, frozen=True, dict=True):
    """How a transfer went, from the tallies of what was `extracted` and what was `sent`."""

    routes: Routes
    """Bound to the names that were seen, with one for each stream that the catalog lacks."""
    extracted: Tally
    sent: Tally
    requests: RequestCount
    confirmed: State | None
    """The last state that the loader confirmed."""
    has_flushed: bool
    """Whether the last process read all of its input, and ended well."""
    timing: Timing | None
    seconds: float
    error: MeltanoDagsterError | None

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    @cached_property
    def results(self) -> dict[str, StreamResult]:
        """The figures of each stream that was to reach the sink."""
        return {id_: self._result(count) for id_, count in self._counts.items()}

    @property
    def rows(self) -> dict[str, int | None]:
        return {id_: result.rows for id_, result in self.results.items()}

    @property
    def is_confirmed(self) -> bool:
        """Whether the loader confirmed the last state. A mapper may lose states, or rework them."""
        if self.extracted.ends_with(self.confirmed):
            return True
        return self.confirmed is not None and self.sent.ends_with(self.confirmed)

    def described(self, id_: str, state: State, *, with_columns: bool) -> StreamResult:
        """A stream's figures, with its bookmark in this state and, if asked, its shape."""
        route = self._counts[id_].route
        stream = route.stream
        bookmark = bookmark_of(state, id_, stream.name, route.sent_as)
        maps = (entry for entry in route.maps if not entry.drops_stream)
        shown = shown_bookmark(bookmark, stream.replication_key, maps)
        result = replace(self.results[id_], bookmark=shown)
        if not with_columns:
            return result
        schema = self.extracted.schemas.get(id_) or self.sent.schemas.get(id_)
        stream = stream if stream.columns else replace(stream, columns=columns_of(schema))
        columns = route.pipeline.loaded_columns(stream)
        return replace(result, columns=columns, table=route.table_name)

    def finished(self, catalog: Catalog | None) -> set[str]:
        """The streams that a load which failed had finished, and that the loader confirmed."""
        names = set(self.sent.landed(self.confirmed, has_flushed=self.has_flushed))
        finished = {
            id_
            for id_, count in self._counts.items()
            if count.flow.name in names and not (count.is_joined or count.is_batched)
        }
        # A child is read for each record of its parent, so neither ends before the other.
        entries = catalog["streams"] if catalog else []
        for entry in entries:
            parent = own_metadata(entry).get("parent-tap-stream-id")
            if isinstance(parent, str):
                finished -= {entry["tap_stream_id"], parent}
        return finished

    @cached_property
    def loaded_routes(self) -> list[StreamRoute]:
        """The routes that end at the sink, with one for each stream that a mapper made up."""
        routes = [route for route in self.routes if route.loaded_as]
        expected = {name for route in routes for name in (route.id, *route.loaded_as)}
        others = [name for name in self.sent.streams if name not in expected]
        return routes + list(map(self.routes.uncatalogued, others))

    @cached_property
    def _counts(self) -> dict[str, _Count]:
        uses = Counter(name for route in self.loaded_routes for name in route.loaded_as)
        seen = self.extracted.streams.keys() | self.sent.streams.keys()
        counts = {}
        for route in self.loaded_routes:
            tally, name = self.sent, next(iter(route.loaded_as), route.id)
            is_joined = uses[name] > 1
            if is_joined:  # Then it can be told from the other only before the mapping.
                tally, name = self.extracted, route.extracted_as[0]
            counts[route.id] = _Count(
                route,
                tally.flows.get(name) or Flow(name),
                is_batched=name in tally.batched,
                is_silent=self.error is None and seen.isdisjoint(route.extracted_as),
                is_joined=is_joined,
            )
        return counts

    def _result(self, count: _Count) -> StreamResult:
        stream, flow = count.route.stream, count.flow
        # A tap may name only an endpoint, which says whose it is if there is one stream.
        names = {stream.id, stream.name} if len(self._counts) > 1 else None
        return StreamResult(
            stream.id,
            None if count.is_batched else flow.rows,
            is_silent=count.is_silent,
            seconds=flow.seconds,
            bytes=None if count.is_batched else flow.bytes,
            requests=self.requests.of(names),
        )


def timing_of(links: Sequence[Link], discovery_seconds: float) -> Timing:
    usage: dict[str, Usage] = {}
    for link in links:  # A mapper has a process for each of its mappings.
        other = usage.get(link.name, Usage(0.0, 0))
        cpu_seconds = other.cpu_seconds + link.cpu_seconds
        usage[link.name] = Usage(cpu_seconds, other.peak_bytes + link.peak_bytes)
    *earlier, loader = links
    return Timing(
        discovery_seconds=discovery_seconds,
        extractor_seconds=sum(link.awaited_seconds for link in earlier),
        loader_seconds=loader.awaited_seconds,
        usage=usage,
    )
