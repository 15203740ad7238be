"""Prints whether a loader's classes validate records just as the Singer SDK's own do.

Usage: python validation_probe.py EXECUTABLE ARGUMENTS... --about

It runs in the loader's own environment, on whatever Python that has. The program is started as far
as `--about`, which shows the class that it would run. That class's sinks are then made for a sample
stream, with none of the user's settings and no way to write or connect.
"""

import copy
import inspect
import json
import logging
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

# The steps by which the SDK takes a line to its validator. Each must be the SDK's own.
TARGET_STEPS = (
    *("listen", "process_lines", "_process_lines", "deserialize_json", "message_reader_class"),
    *("_process_schema_message", "_process_record_message", "setup_mapper", "mapper"),
    *("get_sink", "add_sink", "add_sqlsink"),
)
SINK_STEPS = (
    *("validate_schema", "get_validator", "_validate_and_parse", "_get_context"),
    *("validate_field_string_format", "fail_on_record_validation_exception"),
    *("include_sdc_metadata_properties", "_add_sdc_metadata_to_record"),
    *("_remove_sdc_metadata_from_record", "_add_sdc_metadata_to_schema"),
)
SAMPLE = {
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "integer"},
        "age": {"type": ["integer", "null"], "minimum": 0},
        "Price In $": {"type": ["number", "null"], "multipleOf": 2},
        "name": {"type": "string", "maxLength": 3},
        "at": {"type": "string", "format": "date-time"},
        "tags": {"type": "array", "items": {"type": "object", "properties": {}}},
    },
}
DRAFT_6 = {"$schema": "http://json-schema.org/draft-06/schema#"}


class DiffersError(Exception):
    """The loader does not validate as the SDK does. Its text follows "since"."""


class Forbidden(BaseException):
    """An attempt to write or connect. It is no `Exception`, so that nothing tries again."""


def main(executable: str) -> None:
    # As when the loader is started, and so that no module beside this one hides one of its own.
    folder, own = str(Path(executable).resolve().parent), str(Path(__file__).resolve().parent)
    sys.path = [folder, *(path for path in sys.path if path != own)]
    output = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    target = target_class(executable)
    answer: Any = {"files": files_of([target, *sink_classes()] if target else [])}
    logging.disable()
    sys.dont_write_bytecode = True
    sys.addaudithook(forbid_effects)
    try:
        answer["rules"] = target and rules_of(target)
    except DiffersError as error:
        answer["reason"] = str(error)
    print(json.dumps(answer), file=output, flush=True)
    os._exit(0)  # A sink may have started threads.


def target_class(executable: str) -> Any:
    """The class that the program would run, or None if that is no target of the SDK."""
    from singer_sdk import Target

    asked: list[Any] = []
    Target.print_about = classmethod(lambda cls, *_, **__: asked.append(cls))
    sys.argv = sys.argv[1:]
    with suppress(SystemExit):
        runpy.run_path(executable, run_name="__main__")
    return asked[0] if asked else None


def sink_classes() -> list[Any]:
    """Each sink that the loader has, since its settings and streams may choose any."""
    classes = [sys.modules["singer_sdk"].Sink]
    for each in classes:  # The list grows as it is walked.
        classes += each.__subclasses__()
    return [each for each in classes if not (is_of_sdk(each) or inspect.isabstract(each))]


def files_of(classes: list[Any]) -> list[str]:
    """The files of the packages that these classes are in, as far as they were imported."""
    packages = {each.__module__.partition(".")[0] for each in classes}
    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] in packages]
    paths = [getattr(each, "__file__", None) or "" for each in modules]
    return sorted(filter(os.path.isfile, paths))


def rules_of(target: Any) -> Any:
    sinks = sink_classes()
    require_steps_of_sdk(target, TARGET_STEPS)
    for sink in sinks:
        require_steps_of_sdk(sink, SINK_STEPS)
    if not (sinks and hasattr(sinks[0], "get_validator")):
        raise DiffersError("its release of the Singer SDK cannot be told not to")

    settings = target.config_jsonschema.get("properties", {})
    defaults = {name: each["default"] for name, each in settings.items() if "default" in each}
    if defaults.get("validate_records") is False:
        raise DiffersError("its `validate_records` is off by default")
    for sink in sinks:
        require_schema_unchanged(sink, defaults)
    draft = type(validator_of(sinks[0], defaults, SAMPLE))
    other_draft = type(validator_of(sinks[0], defaults, SAMPLE | DRAFT_6))
    return {
        "draft": draft.__name__,
        "follows_schema": other_draft is not draft,
        "adds_metadata": bool(defaults.get("add_record_metadata")),
    }


def require_steps_of_sdk(cls: Any, steps: Any) -> None:
    for step in steps:
        owner = next((each for each in cls.__mro__ if step in vars(each)), None)
        if owner and not is_of_sdk(owner):
            raise DiffersError(f"{owner.__name__} has its own `{step}`")


def require_schema_unchanged(sink: Any, defaults: Any) -> None:
    validator = validator_of(sink, {**defaults, "add_record_metadata": False}, SAMPLE)
    checks_formats = getattr(validator.format_checker, "checkers", None)
    if validator.schema != SAMPLE or checks_formats:
        raise DiffersError(f"{sink.__name__} changes the schema that it is given")
    if sample_sink(sink, {**defaults, "validate_records": False}, SAMPLE)._validator is not None:
        raise DiffersError(f"{sink.__name__} ignores `validate_records`")


def validator_of(sink: Any, config: Any, schema: Any) -> Any:
    """The object of `jsonschema` with which a sink would check a record."""
    wrapper = sample_sink(sink, config, schema)._validator
    validator = getattr(wrapper, "validator", None)
    if not (is_of_sdk(type(wrapper)) and type(validator).__module__.startswith("jsonschema.")):
        raise DiffersError(f"{sink.__name__} has a validator of another kind")
    return validator


def sample_sink(cls: Any, config: Any, schema: Any) -> Any:
    """A sink that is set up as far as it can be with no destination."""
    options = {"stream_name": "sample", "schema": copy.deepcopy(schema), "key_properties": ["id"]}
    if hasattr(cls, "connector_class"):
        cls.connector_class = MagicMock()
    sink = object.__new__(cls)
    with suppress(Exception, SystemExit, Forbidden):
        cls.__init__(sink, target=MagicMock(config=config), **options)
        sink.setup()
    if not hasattr(sink, "_validator"):
        raise DiffersError(f"{cls.__name__} cannot be made without its destination")
    return sink


def is_of_sdk(cls: Any) -> bool:
    return bool(cls.__module__.startswith("singer_sdk."))


def forbid_effects(event: str, arguments: Any) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    reaches_out = event.startswith(("os.", "shutil.", "socket.", "sqlite3.", "subprocess."))
    if writes or (reaches_out and event not in ("os.listdir", "os.scandir")):
        raise Forbidden(event)


if __name__ == "__main__":
    main(sys.argv[1])
