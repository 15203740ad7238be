"""Whether a loader validates records by the Singer SDK's own rules, so that we can do it instead.

The loader's classes are asked once, since importing them takes a second, and the answer is kept
until its packages or files change. Whatever is in doubt leaves the loader to validate for itself.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError, PluginFailedError
from meltano_dagster.files import write_atomically
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.launching import launch_command, python_script
from meltano_dagster.settings.resolver import ResolvedPlugin

SETTING = "validate_records"

_PROBE = Path(__file__).with_name("validation_probe.py")
_PROBE_SECONDS = 120
_ANSWERS = ".validation"
_ONE_SHARD_AT_A_TIME = threading.Lock()


class SdkRules(Struct, frozen=True):
    """How one loader's SDK validates."""

    draft: str
    """The name of its class in `jsonschema`."""
    follows_schema: bool
    """Whether a schema's `$schema` chooses another draft."""
    adds_metadata: bool


class _Answer(msgspec.Struct, frozen=True):
    """What the probe said. A loader that is not on the SDK has neither rules nor a reason."""

    rules: SdkRules | None = None
    reason: str | None = None
    """Why the loader is left to validate."""
    files: list[str] = []
    inputs: list[str] = []
    """All that the answer depends on. This includes the probe, and so the format of this record."""
    told: str | None = None
    """The reason that the user was last given."""


def sdk_rules(context: RunContext, loader: ResolvedPlugin) -> SdkRules | None:
    """The rules by which the loader validates, or None unless they are known to be the SDK's."""
    settings, config = loader.settings, loader.config()
    is_set = SETTING in settings.definitions and not settings.value_of(SETTING).is_default
    if is_set or config.get(SETTING, True) is not True:
        return None
    environment = environment_of(context.workspace, loader.plugin)
    if not (environment and any(environment.venv.glob("lib/*/site-packages/singer_sdk"))):
        return None

    path = environment.venv / _ANSWERS / f"{Path(loader.plugin.executable).name}.json"
    with _ONE_SHARD_AT_A_TIME:
        kept = _kept_answer(path, environment.venv)
        answer = kept or _ask(context, loader, environment.venv)
        reason = answer.reason
        if answer.rules and (config.get("stream_maps") or config.get("flattening_enabled")):
            reason = "it has `stream_maps` or flattening"
        is_news = reason is not None and reason != answer.told
        if is_news:
            context.inform(f"The {loader.plugin} is left to validate its records, since {reason}.")
            answer = msgspec.structs.replace(answer, told=reason)
        if is_news or not kept:
            with suppress(MeltanoDagsterError):  # A run needs no cache.
                write_atomically(path, msgspec.json.encode(answer))

    if reason or not answer.rules:
        return None
    adds_metadata = config.get("add_record_metadata", answer.rules.adds_metadata)
    return replace(answer.rules, adds_metadata=bool(adds_metadata))


def _kept_answer(path: Path, venv: Path) -> _Answer | None:
    try:
        answer = msgspec.json.decode(path.read_bytes(), type=_Answer)
        return answer if answer.inputs == _inputs(venv, answer.files) else None
    except (OSError, msgspec.DecodeError):
        return None


def _ask(context: RunContext, loader: ResolvedPlugin, venv: Path) -> _Answer:
    command = launch_command(context, loader, ["--about"])
    found = python_script(command)
    if not found:  # A wrapper may give it other settings, or other messages.
        return _Answer(reason="its program is no Python script", inputs=_inputs(venv, ()))
    python, script = found
    argv = [*python, str(_PROBE), str(script), *command.argv[1:]]
    probe = replace(command, argv=argv, cwd=context.guard.private_directory())
    blocks: list[bytes] = []
    try:
        context.quiet().chain([probe], output=blocks.append, stall_seconds=_PROBE_SECONDS).run()
        answer = msgspec.json.decode(b"".join(blocks), type=_Answer)
    except (PluginFailedError, msgspec.DecodeError):  # The loader says why when it is run.
        answer = _Answer(reason="its classes could not be imported")
    files = [str(script), *answer.files]
    return msgspec.structs.replace(answer, files=files, inputs=_inputs(venv, files))


def _inputs(venv: Path, files: Iterable[str]) -> list[str]:
    """The installed packages, and the age of the loader's own files, which may be editable."""
    packages = sorted(each.name for each in venv.glob("lib/*/site-packages/*.dist-info"))
    ages = [str(path.stat().st_mtime_ns) for path in (_PROBE, *map(Path, files))]
    return [*packages, *ages]
