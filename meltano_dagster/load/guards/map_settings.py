"""Maps that cannot work whatever the source holds: misplaced, unsalted, or ignored by a plugin."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.masking.secrets import looks_secret
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.yaml.read import where_in
from meltano_dagster.refusals import Refusal
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import Expander, Subject, references
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.likeness import letters
from meltano_dagster.singer.stream_maps import StreamMaps

_FIRST_SDK_WITH_GLOBS = (0, 37)
_SALT = r"(?i)(^|_)(salt|seed|pepper|hash_?key)(_|$)"


def misplaced_maps(member: ResolvedPlugin) -> Iterator[Refusal]:
    """The maps of a plugin that stand where it does not look for them."""
    plugin, definitions = member.plugin, member.settings.definitions

    def refusal(reason: str, remedy: str) -> Refusal:
        return Refusal("misplaced-maps", reason, {}, [remedy], plugin.location)

    if not isinstance(member.config().get("stream_maps"), Mapping | None):
        remedy = "Write it as stream_maps: {STREAM: {COLUMN: RULE}}."
        yield refusal(f"The `stream_maps` of the {plugin} is not a mapping.", remedy)
    # Under any other name than `stream_maps`, a null does not even reach the config.
    given = {name.partition(".")[0] for name in (*definitions, *member.mapping)}
    declared = {setting.name.partition(".")[0] for setting in plugin.settings}
    for name in sorted(given - declared - {"stream_maps"}):
        if letters(name).replace("smap", "map").startswith("streammap") and "config" not in name:
            remedy = "Did you mean `stream_maps`? If not, declare it under the plugin's `settings`."
            yield refusal(f"The {plugin} is given `{name}`, which maps nothing.", remedy)
    if any(name.startswith("_stream_maps") for name in definitions):
        reason = f"The `stream_maps` of the {plugin} stand outside its `config`, and map nothing."
        yield refusal(reason, "Move them under `config`.")


def ignored_maps(workspace: Workspace, plugin: Plugin, maps: StreamMaps) -> Iterator[Refusal]:
    """Why a plugin would ignore its maps: it is not on the SDK, or on one without globs."""
    environment = environment_of(workspace, plugin)
    if not (maps.config.get("stream_maps") and environment and environment.venv.is_dir()):
        return
    sdks = environment.venv.glob("lib/*/site-packages/*singer_sdk-*.dist-info")
    sdk = next((path.name for path in sdks), "")
    version = re.match(r"singer_sdk-(\d+)\.(\d+)", sdk)
    glob = next((entry.key for entry in maps.entries if entry.is_glob), None)
    if version and glob and (int(version[1]), int(version[2])) < _FIRST_SDK_WITH_GLOBS:
        reason = (
            f"The key '{glob}' would match nothing: the {plugin} has version "
            f"{version[1]}.{version[2]} of the Singer SDK, and globs came with 0.37."
        )
        remedy = "Upgrade the plugin, or give each stream a key of its own."
        yield Refusal("ignored-maps", reason, {}, [remedy], plugin.location)
    elif not (sdk or plugin.type is PluginType.MAPPERS or "stream-maps" in plugin.capabilities):
        reason = (
            f"The {plugin} is not built on the Singer SDK, so it would ignore its `stream_maps` "
            "and load the data unchanged."
        )
        remedy = (
            "Move them to a mapping of a mapper. If it does apply them, add `stream-maps` to its "
            "capabilities."
        )
        yield Refusal("ignored-maps", reason, {}, [remedy], plugin.location)


def refuse_unset_variables(pipeline: Pipeline) -> None:
    """Refuse maps that refer to a variable which is not set, and so might hash with no salt."""
    for member in pipeline.members:
        plugin, settings = member.plugin, member.settings
        for key, value in (written := plugin.mappings.get(plugin.active_mapping or "", {})).items():
            label = f"'{key}' of the mapping '{plugin.active_mapping}'"
            _require_variables(value, member.variables, Subject(label, where_in(written, key), key))
        for name in settings.definitions:
            source = settings.value_of(name).source if name.startswith("stream_map") else None
            if source and source.store.is_expanded and references(source.value):
                subject = Subject(f"setting '{name}' of the {plugin}", settings.where(name), name)
                _require_variables(source.value, member.variables, subject)


def _require_variables(value: Any, variables: Mapping[str, str], subject: Subject) -> None:
    Expander({}, is_strict=True).expand(value, variables, subject)
    # A variable is empty if it is made from one that is not set, in `env`, .env or a CI job.
    for name in references(value):
        if not variables[name] and (looks_secret(name) or re.search(_SALT, name)):
            raise ConfigurationError(
                f"The {subject.label} refers to ${name}, which is empty.",
                "Give it its value. To hash with no salt, write '' in place of the reference.",
                subject.location,
                code="unset-salt",
            )
