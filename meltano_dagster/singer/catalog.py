"""The Singer catalog: its shape, and the streams and columns that it describes."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypedDict, cast

import msgspec
from msgspec import Struct

Json = dict[str, Any]


class MetadataEntry(TypedDict):
    """The metadata of one property or, under an empty breadcrumb, of the stream itself."""

    breadcrumb: list[str]
    metadata: Json


class _Identified(TypedDict):
    tap_stream_id: str


class CatalogEntry(_Identified, total=False):
    """One stream of a catalog. The keys after `metadata` are where older taps keep the same."""

    stream: str
    schema: Json
    metadata: list[MetadataEntry]
    selected: bool
    key_properties: list[str]
    replication_method: str
    replication_key: str


class Catalog(TypedDict):
    """A catalog as it was parsed, so that keys which we do not know reach the tap unchanged."""

    streams: list[CatalogEntry]


class Column(Struct, frozen=True):
    """A top-level property of a stream, with its JSON types in words."""

    name: str
    type: str
    description: str | None = None


class Stream(Struct, frozen=True):
    """A stream of a catalog. Selection and bookmarks use `id`; messages may carry `name`."""

    id: str
    name: str
    selected: bool = True
    columns: tuple[Column, ...] = ()
    key_properties: tuple[str, ...] = ()
    replication_method: str | None = None
    replication_key: str | None = None

    @property
    def is_log_based(self) -> bool:
        return self.replication_method == "LOG_BASED"

    @property
    def resumes(self) -> bool:
        return self.replication_key is not None or self.replication_method == "INCREMENTAL"


class _NotFinite(float):
    """NaN or Infinity. msgspec refuses this class, where it would write a float as null."""


def parse_catalog(data: bytes) -> Catalog:
    """Read what a tap has discovered. The ValueError names the fault."""
    with suppress(ValueError):  # It is quick, but stricter than the Python that taps are in.
        return validated(msgspec.json.decode(data))
    return validated(json.loads(data, parse_constant=_NotFinite))


def dump_catalog(catalog: Catalog) -> str:
    """The text to give a tap. It is ASCII, since a tap may read it in any locale."""
    with suppress(TypeError, ValueError):
        return msgspec.json.encode(catalog).decode("ascii")
    return json.dumps(catalog, check_circular=False, separators=(",", ":"))


def validated(catalog: Any) -> Catalog:
    """Check the shape that the rest of this package relies on. The ValueError names the fault."""
    if not isinstance(catalog, dict) or not isinstance(catalog.get("streams"), list):
        raise ValueError("it has no list of `streams`")
    for number, stream in enumerate(catalog["streams"], 1):
        if not isinstance(stream, dict) or not isinstance(_id(stream), str):
            raise ValueError(f"stream {number} has no `tap_stream_id`")
        stream.setdefault("tap_stream_id", _id(stream))
        if not isinstance(stream.get("schema", {}), dict):
            raise ValueError(f"the schema of '{_id(stream)}' is not an object")
        entries = stream.get("metadata") or []
        if not isinstance(entries, list) or not all(map(_is_metadata_entry, entries)):
            raise ValueError(f"the metadata of '{_id(stream)}' is not a list of breadcrumbs")
    return cast(Catalog, catalog)


def streams_of(
    catalog: Catalog, default_method: str | None = None, *, with_columns: bool = True
) -> list[Stream]:
    """The streams of a catalog.

    `default_method` is for taps that take the replication method from a setting.
    """
    return [_stream(entry, default_method, with_columns) for entry in catalog["streams"]]


def columns_of(schema: Any) -> tuple[Column, ...]:
    return tuple(
        Column(name, _type_name(child), _text(child.get("description")))
        for name, child in properties_of(schema)
    )


def column_types(schema: Any) -> dict[str, str]:
    """The type of each column. For a wide catalog, this is far quicker than `columns_of`."""
    types, last, last_type = {}, None, ""
    for name, child in properties_of(schema):
        if child != last:  # Columns of one type tend to stand together.
            last, last_type = child, _type_name(child)
        types[name] = last_type
    return types


def columns_left_out(stream: CatalogEntry) -> dict[str, str]:
    """The columns that a selected stream does not send, each `excluded` or `unsupported`."""
    left_out = {}
    for entry in stream.get("metadata") or ():
        metadata = entry["metadata"]
        if metadata.get("selected") and metadata.get("inclusion") != "unsupported":
            continue
        is_marked = metadata.keys() & {"selected", "selected-by-default", "inclusion"}
        selection = selection_of(metadata)
        if is_marked and len(entry["breadcrumb"]) == 2 and selection in ("excluded", "unsupported"):
            left_out[entry["breadcrumb"][1]] = selection
    return left_out


def properties_of(schema: Any) -> Collection[tuple[str, Json]]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return ()
    if {dict}.issuperset(map(type, properties.values())):  # As nearly always, and far quicker.
        return properties.items()
    return [(name, child if isinstance(child, dict) else {}) for name, child in properties.items()]


def takes_more(schema: Any) -> bool:
    """Whether a value may have properties that its schema does not list.

    A tap that lists some means no more, unless it says so.
    """
    if not isinstance(schema, dict):
        return True
    if not properties_of(schema):
        return any(kind in str(schema.get("type", "object")) for kind in ("object", "array"))
    is_stated = schema.get("additionalProperties", False) not in (False, None)
    return is_stated or bool(schema.get("patternProperties"))


def selection_of(metadata: Mapping[str, Any]) -> str:
    """What metadata says of a column: `automatic`, `unsupported`, `selected` or `excluded`."""
    if metadata.get("inclusion") in ("automatic", "unsupported"):
        return str(metadata["inclusion"])
    selected = metadata.get("selected")
    chosen = metadata.get("selected-by-default") if selected is None else selected
    return "selected" if chosen else "excluded"


def metadata_by_path(stream: CatalogEntry) -> dict[tuple[str, ...], Json]:
    """A stream's metadata by property path. The stream's own is under the empty path."""
    return {
        tuple(entry["breadcrumb"][1::2]): entry["metadata"]
        for entry in stream.get("metadata") or []
    }


def own_metadata(stream: CatalogEntry) -> Json:
    """The metadata of the stream itself, rather than of a property."""
    entries = stream.get("metadata") or []
    return next((entry["metadata"] for entry in entries if not entry["breadcrumb"]), {})


def row_count(stream: CatalogEntry) -> int | None:
    """The source's own estimate, which some taps of databases give."""
    count = own_metadata(stream).get("row-count", stream.get("row_count"))
    return count if type(count) is int and count > 0 else None


def _stream(entry: CatalogEntry, default_method: str | None, with_columns: bool) -> Stream:
    own = own_metadata(entry)
    schema = entry.get("schema", {})
    # Older taps read `selected` from the stream or from its schema.
    marks = (own.get("selected"), entry.get("selected"), schema.get("selected"))
    selected = next((mark for mark in marks if mark is not None), own.get("selected-by-default"))
    method = (
        own.get("replication-method")
        or entry.get("replication_method")
        or own.get("forced-replication-method")
        or default_method
    )
    keys = (
        own.get("table-key-properties")
        or own.get("view-key-properties")
        or entry.get("key_properties")
        or ()
    )
    return Stream(
        id=entry["tap_stream_id"],
        name=_text(entry.get("stream")) or entry["tap_stream_id"],
        selected=bool(selected) and own.get("inclusion") != "unsupported",
        columns=_sent_columns(entry, bool(selected)) if with_columns else (),
        key_properties=tuple(map(str, keys)) if isinstance(keys, list | tuple) else (str(keys),),
        replication_method=method.upper() if isinstance(method, str) else None,
        replication_key=_text(own.get("replication-key") or entry.get("replication_key")),
    )


def _sent_columns(entry: CatalogEntry, is_selected: bool) -> tuple[Column, ...]:
    """The columns that a stream is sent with: all of them, if it is not selected."""
    left_out = columns_left_out(entry) if is_selected else {}
    return tuple(c for c in columns_of(entry.get("schema")) if c.name not in left_out)


def _type_name(schema: Json) -> str:
    """A column's JSON types and format. Whether it may be null is no part of its type."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        names = [_type_name(option) for option in options if isinstance(option, dict)]
        return _union(tuple(names))
    declared = schema.get("type") or []
    types = tuple(declared) if type(declared) is list else (declared,)
    try:
        return _union(types, schema.get("format"))
    except TypeError:  # No valid schema has a list or an object there.
        return _union(tuple(map(str, types)), str(schema.get("format") or ""))


@lru_cache(maxsize=1024)  # A wide catalog repeats a few types many thousands of times.
def _union(types: tuple[object, ...], text_format: object = None) -> str:
    names = {str(text_format or name) if name == "string" else str(name) for name in types}
    return " | ".join(sorted(names - {"null", "any"})) or "any"


def _id(stream: Json) -> Any:
    return stream.get("tap_stream_id", stream.get("stream"))


def _is_metadata_entry(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("breadcrumb"), list)
        and isinstance(entry.get("metadata"), dict)
    )


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
