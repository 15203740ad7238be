"""One-off loads: those that overrides at launch, or a branch deployment, make unlike the usual.

A launch states what it overrides, and the receipt of settings says which of that is a change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, field

from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.plan.settings_receipt import digest_of, receipt_of
from meltano_dagster.load.request import LoadRequest, Overridden
from meltano_dagster.load.stored.memory import SettingsReceipt, recall
from meltano_dagster.masking.secrets import HIDDEN, hide_url_secrets, is_named_secret
from meltano_dagster.project.keys import split_name, variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import references
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.settings.values import Value
from meltano_dagster.singer.state_policy import OneOff

# A filter makes a run partial, and the cache changes no row.
_CHANGE_NO_ROWS = ("_select_filter", "_use_cached_catalog", "_log_parser")


class _Changes(Struct, frozen=True):
    """What differs from the usual load, by name. No value here is a secret."""

    source: Mapping[str, Any] = field(default_factory=dict)
    loader: Mapping[str, Any] = field(default_factory=dict)
    is_elsewhere: bool = False


def one_off_of(workspace: Workspace, request: LoadRequest, pipeline: Pipeline) -> OneOff | None:
    """How a load differs from the usual one. None if its rows and destination are the usual."""
    changes = _Changes()
    if request.kind == "one-off" and request.overridden and request.state_key:
        usual = recall(workspace.storage.ledger, request.state_key.id).settings
        changes = _changes(workspace, request.overridden, pipeline, usual)
    names = [*changes.source, *(f"{pipeline.pair.loader.name}.{name}" for name in changes.loader)]
    if not (names or request.branch):
        return None
    # Progress aside is stored under this digest, so what goes into it must stay as it is.
    inputs = [request.branch, sorted(changes.source.items()), sorted(changes.loader.items())]
    if request.branch:
        inputs.append(str(pipeline.destination.location))
    reasons = [f"the branch deployment '{request.branch}'"] if request.branch else []
    reasons += [f"overrides of {', '.join(names)}"] if names else []
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    return OneOff(digest, " and ".join(reasons), changes.is_elsewhere, bool(request.branch))


def _changes(
    workspace: Workspace, overridden: Overridden, pipeline: Pipeline, usual: SettingsReceipt | None
) -> _Changes:
    now, destination = receipt_of(pipeline), pipeline.destination
    source: dict[str, Any] = {}
    for plugin in (pipeline.extractor, *pipeline.mappers):
        for name, shown in _overridden_settings(plugin, overridden):
            key = split_name(name)[0]
            is_usual = usual and key in now.source and usual.source.get(key) == now.source[key]
            if shown != HIDDEN and not is_usual:
                source[f"{plugin.plugin.name}.{name}"] = shown
    if overridden.has_mappings:
        source["mappings"] = [mapping.name for mapping in pipeline.pair.mappings]
    if overridden.has_environment:
        source["environment"] = workspace.environment_name

    loader: dict[str, Any] = {}
    has_moved = usual is None or usual.place != now.place
    for name, shown in _overridden_settings(pipeline.loader, overridden):
        key = split_name(name)[0]
        is_usual = usual and key in now.loader and usual.loader.get(key) == now.loader[key]
        if shown != HIDDEN and not is_usual and not destination.stays_put([name]):
            loader[name] = shown
        elif has_moved and shown == HIDDEN and _is_in_address(pipeline, name):
            loader["destination"] = digest_of(destination.address)

    variables, loader_variables = _variables(workspace, overridden, pipeline)
    has_schema = any(name.endswith("._load_schema") for name in source)
    may_move = loader or variables or has_schema or overridden.has_environment
    # Nothing shows where an unknown loader goes by a variable that is none of its settings.
    is_hidden = loader_variables and not destination.location
    is_elsewhere = bool((may_move and has_moved) or is_hidden)
    return _Changes(source | variables, loader | loader_variables, is_elsewhere)


def _overridden_settings(
    plugin: ResolvedPlugin, overridden: Overridden
) -> Iterator[tuple[str, str]]:
    """The settings that a launch gives a value, itself or by a variable, without their secrets."""
    owners = [member.name for member in plugin.plugin.lineage()]
    named = {name for owner, name in overridden.settings if owner in owners}
    for value in plugin.settings.values(extras=None):
        is_given = named.intersection(value.setting.names) or overridden.variables & _reads(value)
        if is_given and value.setting.name not in _CHANGE_NO_ROWS:
            shown = str(plugin.settings.redacted(value).value)
            is_url = shown == HIDDEN and "://" in str(value.value)
            yield value.setting.name, hide_url_secrets(str(value.value)) if is_url else shown


def _reads(value: Value) -> set[str | None]:
    """The variables that a setting's value comes from."""
    if value.source is None:
        return set()
    is_expanded = value.source.store.is_expanded
    return {value.source.variable, *(references(value.source.value) if is_expanded else ())}


def _is_in_address(pipeline: Pipeline, name: str) -> bool:
    """Whether a loader's secret says where it loads, as a host or an account may."""
    destination = pipeline.destination
    secret = str(pipeline.loader.settings[name]).lower()
    return not destination.stays_put([name]) and secret in (destination.address or "").lower()


def _variables(
    workspace: Workspace, overridden: Overridden, pipeline: Pipeline
) -> tuple[dict[str, str], dict[str, str]]:
    """The launch's variables that a plugin may read by itself: the source's, and the loader's."""
    values = [v for member in pipeline.members for v in member.settings.values(extras=None)]
    settings = {value.source.variable for value in values if value.source}
    secrets = {secret for member in pipeline.members for secret in member.secrets()}
    others, own = _prefixes(workspace.project.plugins), _prefixes(pipeline.pair.plugins)
    loaders = _prefixes([pipeline.pair.loader])

    source: dict[str, str] = {}
    loader: dict[str, str] = {}
    for name in sorted(overridden.variables - settings):
        value = workspace.inputs.forced_env[name]
        prefix = max(filter(name.startswith, {*others, "MELTANO_", "DBT_"}), key=len, default=None)
        is_for_another = prefix is not None and prefix not in own
        if not (value in secrets or is_named_secret(name, value) or is_for_another):
            (loader if prefix in loaders else source)[name] = hide_url_secrets(value)
    return source, loader


def _prefixes(plugins: Iterable[Plugin]) -> set[str]:
    return {f"{variable_name(prefix)}_" for each in plugins for prefix in each.variable_prefixes}
