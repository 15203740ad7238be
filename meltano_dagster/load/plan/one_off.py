"""One-off loads: those that overrides at launch, or a branch deployment, make unlike the usual."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.load.request import LoadRequest
from meltano_dagster.masking.secrets import hide_url_secrets, is_named_secret, is_secret, secrets_in
from meltano_dagster.project.keys import values_of, variable_name
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.state_policy import OneOff

# A filter makes a run partial, and the cache changes no row.
_CHANGE_NO_ROWS = ("_select_filter", "_use_cached_catalog", "_log_parser")


@dataclass(frozen=True)
class _Changes:
    """What differs from the usual load, by name. No value here is a secret."""

    source: Mapping[str, Any]
    loader: Mapping[str, Any]
    is_elsewhere: bool = False


def one_off_of(workspace: Workspace, request: LoadRequest, pipeline: Pipeline) -> OneOff | None:
    """How a load differs from the usual one. None if its rows and destination are the usual."""
    changes = _changes(workspace, request, pipeline)
    names = [*changes.source, *(f"{pipeline.pair.loader.name}.{name}" for name in changes.loader)]
    if not (names or request.branch):
        return None
    inputs = [request.branch, sorted(changes.source.items()), sorted(changes.loader.items())]
    if request.branch:
        inputs.append(str(pipeline.destination.location))
    reasons = [f"the branch deployment '{request.branch}'"] if request.branch else []
    reasons += [f"overrides of {', '.join(names)}"] if names else []
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    return OneOff(digest, " and ".join(reasons), changes.is_elsewhere, bool(request.branch))


def _changes(workspace: Workspace, request: LoadRequest, pipeline: Pipeline) -> _Changes:
    if not (request.usual or request.usual_pair):
        return _Changes({}, {})
    before = request.usual or workspace
    # A variable that only the launch sets, such as a secret, must not stop the comparison.
    options = {**before.inputs.options, "ff.strict_env_var_mode": False}
    before = replace(before, inputs=replace(before.inputs, options=options))
    try:
        usual_pair = (request.usual_pair or request.pair).within(before.project)
        usual = Pipeline.resolve(before.resolver, usual_pair)
        for member in usual.members:
            member.settings.values(extras=None)
    except ConfigurationError:  # With nothing to compare, nothing is known to be as usual.
        configs = [member.settings.flat(safe=True) for member in pipeline.members]
        return _Changes({"its settings": _digest(configs)}, {}, is_elsewhere=True)

    # Another environment's secret may be another account's.
    is_moved = before.environment_name != workspace.environment_name
    source = dict(_settings(usual.extractor, pipeline.extractor, with_secrets=is_moved))
    source = {f"{pipeline.pair.extractor.name}.{name}": value for name, value in source.items()}
    mappings = [mapping.name for mapping in pipeline.pair.mappings]
    if mappings != [mapping.name for mapping in usual_pair.mappings]:
        source["mappings"] = mappings
    else:
        for name, old, new in zip(mappings, usual.mappers, pipeline.mappers, strict=True):
            changed = _settings(old, new, with_secrets=is_moved)
            source |= {f"{name}.{setting}": value for setting, value in changed}
            source |= {name: _digest(new.mapping)} if old.mapping != new.mapping else {}
    variables, loader_variables = _variables(before, workspace, pipeline)
    source |= variables
    if is_moved:
        source["environment"] = workspace.environment_name

    loader = dict(_settings(usual.loader, pipeline.loader, with_secrets=is_moved))
    loader |= loader_variables
    if not is_moved and pipeline.destination.stays_put(loader):
        loader = {}
    place, usual_place = pipeline.destination.location, usual.destination.location
    if place != usual_place and not loader:  # A host or an account may be declared a secret.
        loader = {"destination": _digest(place)}
    is_elsewhere = bool(loader) and (place is None or place != usual_place)
    return _Changes(source, loader, is_elsewhere)


def _settings(
    usual: ResolvedPlugin, now: ResolvedPlugin, *, with_secrets: bool
) -> Iterator[tuple[str, Any]]:
    for value in now.settings.values(extras=None):
        name, old = value.setting.name, usual.settings.get(value.setting.name)
        is_new_null = value.is_set and name not in usual.settings.definitions
        if (value.value == old and not is_new_null) or name in _CHANGE_NO_ROWS:
            continue
        shown, before = (_without_secrets(each) for each in (value.value, old))
        if not is_secret(value.setting, value.value):
            if with_secrets or shown != before or is_new_null:
                yield name, shown
        # A secret URL also says where it leads.
        elif with_secrets or ("://" in str(value.value) and "://" in str(old) and shown != before):
            yield name, shown if "://" in str(value.value) else None


def _without_secrets(value: Any) -> str:
    text = str(value)
    for secret in sorted(secrets_in(value, whole=False), key=len, reverse=True):
        text = text.replace(secret, "")
    return hide_url_secrets(text)


def _variables(
    before: Workspace, now: Workspace, pipeline: Pipeline
) -> tuple[dict[str, str], dict[str, str]]:
    """The changed variables that a plugin may read by itself: the source's, and the loader's."""
    inputs = before.resolver.inputs
    usual = {**values_of(inputs.dotenv), **inputs.shell, **inputs.forced_env}
    values = [v for member in pipeline.members for v in member.settings.values(extras=None)]
    settings = {value.source.variable for value in values if value.source}
    secrets = {secret for member in pipeline.members for secret in member.secrets()}
    others, own = _prefixes(now.project.plugins), _prefixes(pipeline.pair.plugins)
    loaders = _prefixes([pipeline.pair.loader])

    source: dict[str, str] = {}
    loader: dict[str, str] = {}
    for name, value in now.inputs.forced_env.items():
        is_secret_value = value in secrets or is_named_secret(name, value)
        prefix = max(filter(name.startswith, {*others, "MELTANO_", "DBT_"}), key=len, default=None)
        is_for_another = prefix is not None and prefix not in own
        if not (value == usual.get(name) or name in settings or is_secret_value or is_for_another):
            (loader if prefix in loaders else source)[name] = _without_secrets(value)
    return source, loader


def _prefixes(plugins: Iterable[Plugin]) -> set[str]:
    return {f"{variable_name(prefix)}_" for each in plugins for prefix in each.variable_prefixes}


def _digest(value: Any) -> str:
    return hashlib.sha256(_without_secrets(value).encode()).hexdigest()
