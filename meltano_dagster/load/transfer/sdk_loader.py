"""Whether a loader validates records by the Singer SDK's own rules, so that we can do it instead.

The answer comes from the installed source, which costs a few milliseconds where importing the
loader would cost a second. Whatever is in doubt leaves the loader to validate for itself.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin

SETTING = "validate_records"

# The releases of the SDK whose source singer/validation.py is known to agree with.
_SDK_RELEASES = range(35, 55)
# These patterns are compiled when they are used, since most runs need none.
_SDK_RELEASE = r"singer_sdk-0\.(\d+)\."
_NEEDS_SDK = rb"(?im)^Requires-Dist: *singer[-_]sdk\b"
_DRAFT = r"(?:VALIDATOR\b.*|jsonschema_validator) = \w+\.(Draft\d+Validator)"
_IS_TARGET = r"(?m)^class \w+\((?:\w+\.)*(?:SQL)?Target\b"
_METADATA_DEFAULT = (
    r"""["']add_record_metadata["'],\s*[\w.]*BooleanType(?:\(\))?,\s*default=(True|False)\b"""
)
_DECLARES_METADATA = r"""["']add_record_metadata["']\s*[,:]\s*(?:[\w.]*Type|\{|True)"""
# What a loader would have to name, or do, to change a record or schema before validation, or how
# that is done, or what follows a failure.
_OWN_RULES = (
    r"validate_(?:records|schema|field_string_format|and_parse)|_validator\b|JSONSchemaValidator"
    r"|fail_on_record_validation|InvalidRecord|stream_maps|flattening_|setup_mapper"
    r"|_process_(?:record|schema)_message|process_lines|deserialize_json\(self|message_reader"
    r"|def (?:listen|get_sink|add_sink|add_sqlsink|_get_context|include_sdc_metadata_\w+)\b"
    r"|_sdc_metadata_(?:to|from)_|additional_properties ?= ?False|self\.schema(?::.*)? = "
    r"|schema\w*(?:\[[^\n]*\])+ ?[|+]?= |schema\w*(?:\[[^\n]*\])*\.(?:pop|update|setdefault)\("
    r"|\bdel [\w.]*schema"
)


@dataclass(frozen=True)
class SdkRules:
    """How one loader's SDK validates."""

    draft: str
    """The name of its class in `jsonschema`."""
    follows_schema: bool
    """Whether a schema's `$schema` chooses another draft."""
    adds_metadata: bool


def sdk_rules(workspace: Workspace, loader: ResolvedPlugin) -> SdkRules | None:
    """The rules by which the loader validates, or None unless they are known to be the SDK's."""
    settings, config = loader.settings, loader.config()
    is_set = SETTING in settings.definitions and not settings.value_of(SETTING).is_default
    changes_records = config.get("stream_maps") or config.get("flattening_enabled")
    if is_set or changes_records or config.get(SETTING, True) is not True:
        return None
    if (environment := environment_of(workspace, loader.plugin)) is None:
        return None
    for sdk in environment.venv.glob("lib/*/site-packages/singer_sdk-*.dist-info"):
        release = re.match(_SDK_RELEASE, sdk.name)
        if release and int(release[1]) in _SDK_RELEASES:
            try:
                return _installed_rules(sdk.parent, loader)
            except OSError:
                return None
    return None


def _installed_rules(packages: Path, loader: ResolvedPlugin) -> SdkRules | None:
    source = _source(packages, loader.plugin.executable)
    if not re.search(_IS_TARGET, source) or re.search(_OWN_RULES, source):
        return None
    defaults = re.findall(_METADATA_DEFAULT, source)
    if len(defaults) != len(re.findall(_DECLARES_METADATA, source)) or len(set(defaults)) > 1:
        return None
    sink = _text(packages / "singer_sdk/sinks/core.py")
    draft = re.search(_DRAFT, _text(packages / "singer_sdk/typing.py") + sink)
    return draft and SdkRules(
        draft[1],
        follows_schema="validator_for(" in sink,
        adds_metadata=bool(loader.config().get("add_record_metadata", "True" in defaults)),
    )


def _source(packages: Path, executable: str) -> str:
    """The code of all that is built on the SDK, or nothing if the executable is no part of it."""
    files = [
        line.rsplit(",", 2)[0]
        for package in packages.glob("*.dist-info")
        if not package.name.startswith("singer_sdk-")
        and re.search(_NEEDS_SDK, (package / "METADATA").read_bytes())
        for line in _text(package / "RECORD").splitlines()
    ]
    is_editable = any(name.endswith(".pth") for name in files)
    if is_editable or f"../../../bin/{executable}" not in files:
        return ""
    code = (name for name in files if name.endswith(".py") and "tests" not in Path(name).parts)
    return "\n".join(_text(packages / name) for name in code)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
