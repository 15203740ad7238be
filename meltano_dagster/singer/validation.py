"""The validation of records by the Singer SDK's rules, many times faster than a loader does it.

jsonschema-rs is given only the part of a schema on which it cannot be laxer than the SDK. The rest,
and each record that it rejects, goes to `jsonschema` with exact decimals, just as in the SDK. So
the same records pass.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from io import BytesIO
from itertools import islice
from typing import Any

import jsonschema
import jsonschema_rs
import msgspec
from referencing import Registry

from meltano_dagster.singer.catalog import Json
from meltano_dagster.singer.exact_json import dump_json

_TEXT = {"type": ["null", "string"]}
_WHOLE = {"type": ["null", "integer"]}
# The columns that the SDK adds, or else removes, before it validates.
_METADATA_SCHEMAS = {
    **{f"_sdc_{name}_at": _TEXT for name in ("extracted", "received", "batched", "deleted")},
    **{f"_sdc_{name}": _WHOLE for name in ("sequence", "table_version", "sync_started_at")},
}
_METADATA_VALUES = {
    "_sdc_received_at": "",
    "_sdc_batched_at": "",
    "_sdc_sequence": 0,
    "_sdc_sync_started_at": 0,
}

_AS_THEY_ARE = frozenset({"type", "required", "minLength", "maxLength", "minItems", "maxItems"})
# Draft 4 reads the first two beside a bound, and the last changes the draft.
_CHANGE_OTHERS = frozenset({"exclusiveMinimum", "exclusiveMaximum", "$schema"})
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_LARGEST_BOUND = 2**62
_LONGEST_RULE = 200

_EXACT = msgspec.json.Decoder(float_hook=Decimal)
# To the SDK, 1.0 is a Decimal and no integer. The native rules ask only what kind a number is.
_ROUGH = msgspec.json.Decoder(float_hook=lambda _: 0.5)


class InvalidMessageError(ValueError):
    """A record or schema that the loader would have refused. Its text quotes no record."""


class _InexactError(Exception):
    """A schema that the native validator might judge more laxly."""


class RecordValidator:
    """The check of each record in a sequence of Singer messages against its stream's schema.

    `draft` names a class of `jsonschema`. With `follows_schema`, a `$schema` may choose another.
    """

    def __init__(self, draft: str, *, follows_schema: bool, adds_metadata: bool) -> None:
        self._draft = getattr(jsonschema, draft)
        self._follows_schema = follows_schema
        self._adds_metadata = adds_metadata
        self._streams: dict[str, _StreamValidator] = {}
        self._checked: set[tuple[Any, str]] = set()
        """The schemas of columns that are known to be valid, each with its draft."""

    def valid_part(self, block: bytes) -> Iterator[bytes]:
        """Yield a block of lines, or else those before the first invalid one, and then raise."""
        lines = BytesIO(block)
        for line in lines:
            try:
                self._check(line)
            except InvalidMessageError:
                yield block[: lines.tell() - len(line)]
                raise
        yield block

    def _check(self, line: bytes) -> None:
        """Check a record, or note a schema. The loader itself refuses a line that is neither."""
        try:
            message, is_rough = _ROUGH.decode(line), True
        except (ValueError, RecursionError):
            message, is_rough = _decoded(line), False
        name = message.get("stream") if type(message) is dict else None
        if type(name) is not str:
            return
        kind, known = message.get("type"), self._streams.get(name)
        if kind == "RECORD":
            if known and type(message.get("record")) is dict:
                known.check(line, message if is_rough else None)
        elif kind == "SCHEMA":
            schema = _decoded(line).get("schema")
            is_usable = isinstance(schema, dict) and isinstance(schema.get("properties"), dict)
            if is_usable and not (known and known.schema == schema):
                draft = self._draft
                if self._follows_schema and isinstance(schema.get("$schema"), str):
                    draft = jsonschema.validators.validator_for(schema, draft)
                self._streams[name] = _StreamValidator(
                    name, schema, draft, self._checked, self._adds_metadata
                )


class _StreamValidator:
    """The check of records against one schema."""

    def __init__(
        self,
        name: str,
        schema: Json,
        draft: Any,
        checked: set[tuple[Any, str]],
        adds_metadata: bool,
    ) -> None:
        self.schema = schema
        self._name = name
        self._adds_metadata = adds_metadata
        columns = {k: v for k, v in schema["properties"].items() if k not in _METADATA_SCHEMAS}
        columns |= _METADATA_SCHEMAS if adds_metadata else {}
        schema = {**schema, "properties": columns}
        try:
            # This is slow, and a wide source repeats a few types of column many times.
            new = {repr(v): (k, v) for k, v in columns.items() if (draft, repr(v)) not in checked}
            draft.check_schema({**schema, "properties": dict(new.values())})
            checked.update((draft, text) for text in new)
        except RecursionError:
            raise InvalidMessageError(f"The schema of '{name}' is nested too deeply.") from None
        except jsonschema.SchemaError as error:
            place = ".".join(map(str, error.absolute_path)) or "its top"
            raise InvalidMessageError(
                f"The schema of the stream '{name}' is not a valid JSON schema, at {place}: "
                f"{error.message:.{_LONGEST_RULE}}."
            ) from None
        # With a registry of its own, it fetches no address that a schema names.
        self._exact = draft(schema, registry=Registry())
        self._is_valid: Callable[[Json], bool] = lambda _: False
        self._other_columns = None
        try:
            native, others = _split(schema, draft)
            self._is_valid = jsonschema_rs.Draft7Validator(native).is_valid
        except (_InexactError, ValueError):
            return
        if others:
            self._other_columns = draft({"properties": others})

    def check(self, line: bytes, rough: Json | None) -> None:
        try:
            is_valid = rough is not None and self._is_valid(self._record(rough))
        except ValueError:
            is_valid = False
        validator = self._other_columns if is_valid else self._exact
        if validator is None:
            return
        record = self._record(_decoded(line))
        try:
            error = next(validator.iter_errors(record), None)
        except BaseException as failure:
            # The loader would die of it too. `jsonschema` has parts in Rust, which panic if the
            # stack ends inside them, and a panic has no class that could be imported.
            if not (isinstance(failure, Exception) or type(failure).__name__ == "PanicException"):
                raise
            raise InvalidMessageError(
                f"A record of the stream '{self._name}' cannot be checked against its schema "
                f"({type(failure).__name__})."
            ) from None
        if error:
            raise InvalidMessageError(f"A record of the stream '{self._name}' {_fault(error)}.")

    def _record(self, message: Json) -> Json:
        """The record as the SDK has it when it validates."""
        record: Json = message["record"]
        if self._adds_metadata:
            record.update(_METADATA_VALUES)
            record.setdefault("_sdc_deleted_at", None)
            record["_sdc_extracted_at"] = message.get("time_extracted")
            record["_sdc_table_version"] = message.get("version")
        elif not record.keys().isdisjoint(_METADATA_SCHEMAS):
            return {name: value for name, value in record.items() if name not in _METADATA_SCHEMAS}
        return record


def _decoded(line: bytes) -> Any:
    """A line as the SDK reads it, or nothing. It also takes NaN and half a surrogate pair."""
    try:
        try:
            return _EXACT.decode(line)
        except ValueError:
            return json.loads(line.decode(errors="surrogateescape"), parse_float=Decimal)
    except (ValueError, RecursionError, ArithmeticError):
        return {"record": {}}


def _split(schema: Json, draft: Any) -> tuple[Any, Json]:
    """A schema for the native validator, and the schemas of the columns that it leaves out."""
    text = str(schema)
    if draft is jsonschema.Draft3Validator or any(word in text for word in _REFERENCES):
        raise _InexactError
    columns, others = {}, {}
    for name, column in schema["properties"].items():
        try:
            columns[name] = _native(column, draft.VALIDATORS)
        except _InexactError:
            columns[name], others[name] = True, column
    top = {key: value for key, value in schema.items() if key not in ("properties", "$schema")}
    return {**_native(top, draft.VALIDATORS), "properties": columns}, others


def _native(schema: Any, keywords: Collection[str]) -> Any:
    """A schema that accepts nothing which this one refuses, made of keywords known to agree."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise _InexactError
    native = {}
    for key, value in schema.items():
        if key == "format" or not (key in keywords or key in _CHANGE_OTHERS):
            continue
        if key in _AS_THEY_ARE or (key == "enum" and all(isinstance(v, str | None) for v in value)):
            native[key] = value
        elif key == "properties":
            native[key] = {name: _native(each, keywords) for name, each in value.items()}
        elif key in ("items", "additionalProperties"):
            native[key] = _native(value, keywords)
        elif key in ("anyOf", "allOf"):
            native[key] = [_native(each, keywords) for each in value]
        elif key in ("minimum", "maximum"):
            native[key] = _integer_bound(schema, key)
        else:
            raise _InexactError
    return native


def _integer_bound(schema: Json, key: str) -> int:
    """A bound that is no wider than the schema's, and that a machine's integer can hold."""
    bound, sign = schema[key], 1 if key == "maximum" else -1
    may_be_fraction = "number" in schema.get("type", "number")
    if may_be_fraction or type(bound) is not int or sign * bound < -_LARGEST_BOUND:
        raise _InexactError
    return sign * min(sign * bound, _LARGEST_BOUND)


def _fault(error: jsonschema.ValidationError) -> str:
    """The column and the rule. Keys inside a value may be data, so only declared ones are named."""
    steps = iter(error.absolute_schema_path)
    names: list[str] = []
    for step in steps:
        if step == "properties":
            names += map(str, islice(steps, 1))
    rule, asked = error.validator, error.validator_value
    record: Any = error.instance
    if rule == "required" and isinstance(asked, list):
        names.append(next(name for name in asked if name not in record))
    elif not names and error.absolute_path:
        names.append(str(error.absolute_path[0]))
    elif not names and rule == "additionalProperties" and isinstance(error.schema, dict):
        names += [name for name in record if name not in error.schema.get("properties", ())][:1]
    said = f"{rule}: {dump_json(asked):.{_LONGEST_RULE}}" if rule else "false"
    column = f" in the column '{'.'.join(names)}'" if names else ""
    return f"breaks the rule `{said}`{column}"
