"""The `add` command: everything is fetched and checked first, then written, then installed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.dbt.commands import is_dbt, transformer_of
from meltano_dagster.dbt.invocation import Dbt
from meltano_dagster.dbt.transforms import write_transforms
from meltano_dagster.errors import ConfigurationError, InstallError, Location, Problem, suggest
from meltano_dagster.files import read_json
from meltano_dagster.operations.editing import edit_file
from meltano_dagster.operations.manage.scaffolding import (
    create_dbt_project,
    create_file,
    is_replaced_bundle,
    with_working_dbt,
)
from meltano_dagster.plugins.hub import Hub, fetch_reference, without_credentials
from meltano_dagster.plugins.lock_files import (
    DEFINITION_KEYS,
    is_safe_name,
    lock_content,
    save_lock,
    unlocked_namesakes,
)
from meltano_dagster.project.fields import Fields
from meltano_dagster.project.plugin import DefinitionName, Plugin, PluginType
from meltano_dagster.project.plugin_reader import PluginReader, extra_keys, find_lock
from meltano_dagster.project.yaml.read import parse_yaml, read_yaml
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.installing import (
    environment_of,
    hub_of,
    install,
    install_plugins,
    lock_missing,
)
from meltano_dagster.runtime.workspace import Workspace

_TYPE_OF_PREFIX = {"tap": PluginType.EXTRACTORS, "target": PluginType.LOADERS}


class Request(Struct, frozen=True):
    """One plugin to add. With `definition` it is a custom one, and the Hub is not asked."""

    name: str
    type: PluginType | None = None
    variant: str | None = None
    inherit_from: str | None = None
    python: str | None = None
    definition: Mapping[str, Any] | None = None


class Addition(Struct, frozen=True):
    """One plugin as it will be added: `entry` for meltano.yml, and `plugin` as that reads."""

    plugin: Plugin
    entry: Mapping[str, Any]
    lock: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_declared(self) -> bool:
        """Whether it goes into meltano.yml. As in Meltano, a bundle does only if it has updates."""
        has_updates = "update" in (self.lock or self.entry)
        return self.plugin.type is not PluginType.FILES or has_updates


def type_by_prefix(name: str) -> PluginType | None:
    return _TYPE_OF_PREFIX.get(name.partition("-")[0])


def read_reference(reference: str, cwd: Path) -> Mapping[str, Any]:
    """The definition in a YAML or JSON file, given by its path or its address."""
    if re.match("https?://", reference, re.IGNORECASE):
        path = Path(without_credentials(reference))
        definition = parse_yaml(fetch_reference(reference), path)
    else:
        definition = read_yaml(path := cwd / reference)
    if not isinstance(definition, Mapping) or not isinstance(definition.get("name"), str):
        raise ConfigurationError(
            "This is not a plugin's definition.",
            "It needs at least a `name` and a `namespace`.",
            Location(path),
        )
    return definition


class Planner(Struct, dict=True):
    """The maker of `additions`, each followed by those that it requires. It writes nothing."""

    workspace: Workspace
    additions: dict[tuple[PluginType, str], Addition] = field(default_factory=dict)

    @cached_property
    def hub(self) -> Hub:
        return hub_of(self.workspace)

    def plan(self, request: Request, *, update: bool = True) -> None:
        if not is_safe_name(request.name) or request.name.split() != [request.name]:
            raise ConfigurationError(
                f"{request.name!r} cannot be the name of a plugin.",
                "Use letters, digits, hyphens and underscores.",
            )
        project = self.workspace.project
        plugin_type = request.type or self._type_of(request)
        if (plugin_type, request.name) in self.additions:
            return
        if request.name in project.jobs:
            raise ConfigurationError(
                f"'{request.name}' is the name of a job.", "Choose another name with --as."
            )
        present = project.find_plugin(request.name, plugin_type)
        if present:
            _refuse_change(present, request, update=update)
        addition = self._addition(request, plugin_type, present)
        self.additions[plugin_type, request.name] = addition
        for required in addition.plugin.requires:
            if not (
                is_replaced_bundle(required) or project.find_plugin(required.name, required.type)
            ):
                self.plan(Request(required.name, required.type, required.variant))

    def _type_of(self, request: Request) -> PluginType:
        source = request.inherit_from or request.name
        if stated := PluginType.named(str((request.definition or {}).get("plugin_type"))):
            return stated
        if by_prefix := type_by_prefix(source):
            return by_prefix
        if plugin := self.workspace.project.find_plugin(source):
            return plugin.type
        if request.definition:
            return PluginType.UTILITIES
        names: list[str] = []
        for plugin_type in dict.fromkeys([PluginType.UTILITIES, *PluginType]):
            names += [entry.name for entry in self.hub.index(plugin_type.value)]
            if source in names:
                return plugin_type
        raise ConfigurationError(
            f"The Hub has no plugin '{source}'.",
            suggest(source, names) or "`meltano-dagster discover` lists those that it has.",
        )

    def _addition(
        self, request: Request, plugin_type: PluginType, present: Plugin | None
    ) -> Addition:
        entry: dict[str, Any] = {"name": request.name}
        python = {"python": request.python} if request.python else {}
        if request.definition is not None:
            content = lock_content(
                plugin_type.value, {"variant": request.variant, **request.definition, **entry}
            )
            # The rest describes the plugin for the Hub's pages.
            kept = [*DEFINITION_KEYS, *extra_keys(plugin_type)]
            entry = {key: content[key] for key in kept if key in content and key != "plugin_type"}
            if entry["label"] == request.name:
                del entry["label"]
            entry |= _supported_python(content) | python
            return Addition(self._read(plugin_type, entry), entry)
        if present and (present.is_custom or present.parent):
            return Addition(present, entry | python)

        source = request.inherit_from or (present.definition.name if present else request.name)
        if source != request.name:
            entry["inherit_from"] = source
            planned = self.additions.get((plugin_type, source))
            parent = self.workspace.project.find_plugin(source, plugin_type)
            parent = parent or (planned.plugin if planned else None)
            # A `variant` in the entry would make it pass over its parent.
            if parent and not present and request.variant in (None, parent.definition.variant):
                child = replace(parent, name=request.name, parent=parent, requires=())
                return Addition(child, entry | python)
        variant = request.variant or (present.definition.variant if present else None)
        lock = self.hub.definition(plugin_type.value, source, variant)
        plugin = self._read(plugin_type, {**lock, **python, "name": request.name})
        definition = DefinitionName(plugin_type, source, lock["variant"])
        return self._from_hub(replace(plugin, definition=definition), entry | python, lock, present)

    def _from_hub(
        self, plugin: Plugin, entry: dict[str, Any], lock: dict[str, Any], present: Plugin | None
    ) -> Addition:
        notes = []
        entry["variant"] = lock["variant"]
        if plugin.pip_url and (not present or self._follows_its_lock(present)):
            entry["pip_url"] = plugin.pip_url
            if is_dbt(plugin) and not plugin.python:
                entry["pip_url"] = with_working_dbt(plugin.pip_url)
            if entry["pip_url"] != plugin.pip_url:
                notes.append(
                    f"For a dbt that installs and runs, its pip_url is {entry['pip_url']}."
                )
        chosen = plugin.python or (present and present.python)
        if not (chosen or self.workspace.resolver.settings["python"]):
            entry |= (python := _supported_python(lock))
            notes += [f"It does not support this Python, so it gets {v}." for v in python.values()]
        return Addition(plugin, entry, lock, tuple(notes))

    def _follows_its_lock(self, plugin: Plugin) -> bool:
        """Whether its `pip_url` is that of its lock file, and not one that the user has chosen."""
        path = find_lock(self.workspace.project.root, plugin.definition)
        if plugin.problem or not path:
            return False
        return bool(read_json(path).get("pip_url") == plugin.pip_url)

    def _read(self, plugin_type: PluginType, definition: Mapping[str, Any]) -> Plugin:
        """Read a definition as the project will, so that a faulty one is never written."""
        project, name = self.workspace.project, definition["name"]
        entries = {name: Fields(definition, f"the definition of '{name}'", None)}
        reader = PluginReader(
            project.root, plugin_type, entries, project.annotations, lambda _: None
        )
        [plugin] = reader.plugins()
        plugin.raise_if_broken()
        return plugin


def _refuse_change(present: Plugin, request: Request, *, update: bool) -> None:
    if not present.lacks_lock:  # Its variant is not known, and must not be replaced by another.
        present.raise_if_broken()
    source = present.parent.name if present.parent else present.definition.name
    if request.inherit_from not in (None, source):
        difference = f", which does not inherit from '{request.inherit_from}'"
    elif present.definition.variant and request.variant not in (None, present.definition.variant):
        difference = f" in the variant '{present.definition.variant}'"
    elif not update or (request.definition and present.inherits):
        difference = ""
    else:
        return
    raise ConfigurationError(
        f"The project already has the {present}{difference}.",
        "Remove it first, or add this one under another name with --as.",
        present.location,
    )


def _supported_python(definition: Mapping[str, Any]) -> dict[str, str]:
    """The newest Python that a plugin supports, if it does not support the one that is running."""
    versions = [
        (int(match[1]), int(match[2]))
        for version in definition.get("supported_python_versions") or ()
        if (match := re.fullmatch(r"(\d+)\.(\d+)", str(version)))
    ]
    if definition.get("python") or not versions or sys.version_info[:2] in versions:
        return {}
    return {"python": "python{}.{}".format(*max(versions))}


_KEY_ORDER = ("name", "inherit_from", "namespace", "variant", "pip_url", "python")


def add(
    context: RunContext,
    requests: Sequence[Request],
    *,
    installs: bool = True,
    update: bool = True,
    force: bool = False,
    include_related: bool = False,
) -> None:
    """Add plugins. One that fails to install stays, so that its `pip_url` can be mended."""
    context.workspace.raise_if_readonly()
    planner = Planner(context.workspace)
    for request in requests:
        planner.plan(request, update=update)
    if include_related:
        plan_related(context, planner, [each.plugin for each in planner.additions.values()])
    context, plugins = write_additions(context, planner)
    failed = [
        p.name for p in plugins if p.type is PluginType.FILES and not _copy(context, p, installs)
    ]
    for plugin in filter(is_dbt, plugins):
        create_dbt_project(context, plugin)
    if any(plugin.type is PluginType.TRANSFORMS for plugin in plugins):
        install_transforms(context)
    if installs:
        packages = [plugin for plugin in plugins if plugin.type is not PluginType.FILES]
        failures = install_plugins(context, packages, upgrade=True, force=force)
        if names := ", ".join(plugin.name for plugin in packages if plugin in failures):
            raise InstallError(
                f"Added, but not installed: {names}.",
                "Correct the cause, such as the pip_url in meltano.yml, and run "
                "`meltano-dagster install`; or undo with `meltano-dagster remove`.",
            )
    if failed:
        raise InstallError(
            f"The files of {', '.join(failed)} were not copied.",
            f"Try again with `meltano-dagster add files {' '.join(failed)}`.",
        )


def plan_related(context: RunContext, planner: Planner, plugins: Iterable[Plugin]) -> None:
    """Plan the Hub's transform for each extractor that has one there and none in the project."""
    project = context.workspace.project
    covered = {transform.namespace for transform in project.plugins_of(PluginType.TRANSFORMS)}
    for plugin in plugins:
        name = plugin.definition.name
        if (
            plugin.type is not PluginType.EXTRACTORS
            or plugin.namespace in covered
            or project.find_plugin(name, PluginType.TRANSFORMS)
            or all(entry.name != name for entry in planner.hub.index("transforms"))
        ):
            continue
        if _has_dbt(planner):
            planner.plan(Request(name, PluginType.TRANSFORMS))
        else:
            message = f"The transform '{name}' was left out, since the project has no dbt."
            context.warn(
                Problem(
                    message, "Add one with `meltano-dagster add transformer dbt`.", code="left-out"
                )
            )


def write_additions(context: RunContext, planner: Planner) -> tuple[RunContext, list[Plugin]]:
    """Write what was planned, and return a context on the edited project with the plugins in it."""
    workspace, additions = context.workspace, list(planner.additions.values())
    for addition in additions:
        if addition.plugin.type is PluginType.TRANSFORMS and not _has_dbt(planner):
            raise ConfigurationError(
                f"The {addition.plugin} is a dbt package, and the project has no dbt.",
                "Add one first, such as with `meltano-dagster add transformer dbt`.",
            )
    context.cancellation.raise_if_requested()
    declared = [
        each
        for each in additions
        if each.is_declared or workspace.project.find_plugin(each.plugin.name, each.plugin.type)
    ]
    keys = [(addition.plugin.name, addition.plugin.type) for addition in declared]
    namesakes = unlocked_namesakes(workspace.project, [each.plugin for each in declared])
    context = lock_missing(
        context, [plugin for plugin in namesakes if (plugin.name, plugin.type) not in keys]
    )
    for addition in declared:
        _write(context, addition)
    context = context.reloaded()
    context = lock_missing(context, [context.workspace.project.plugin(*key) for key in keys])
    project = context.workspace.project
    return context, [
        project.find_plugin(each.plugin.name, each.plugin.type) or each.plugin for each in additions
    ]


def install_transforms(context: RunContext) -> None:
    """Name the transforms in the dbt project, from where `dbt deps` gets them."""
    transformer = transformer_of(context.workspace.project)
    write_transforms(Dbt(context, context.resolve(transformer)))


def _has_dbt(planner: Planner) -> bool:
    planned = [addition.plugin for addition in planner.additions.values()]
    return any(map(is_dbt, [*planner.workspace.project.plugins, *planned]))


def _write(context: RunContext, addition: Addition) -> None:
    plugin, project = addition.plugin, context.workspace.project
    present = project.find_plugin(plugin.name, plugin.type)
    keys = dict.fromkeys([*filter(addition.entry.__contains__, _KEY_ORDER), *addition.entry])
    entry = {key: addition.entry[key] for key in keys}
    with edit_file(context.workspace, present.location if present else None) as file:
        if existing := file.find(["plugins", plugin.type.value], plugin.name):
            for key, value in entry.items():
                existing.set([key], value)
        else:
            file.append(["plugins", plugin.type.value], entry)
        # After the edit, which may be refused, and before the file that needs it is saved.
        if addition.lock:
            save_lock(project, plugin.definition, addition.lock)
    variant = f", variant '{addition.lock['variant']}'" if addition.lock else ""
    verb = "Updated" if existing else "Added"
    context.inform(" ".join([f"{verb} the {plugin}{variant}.", *addition.notes]))


def _copy(context: RunContext, bundle: Plugin, installs: bool) -> bool:
    """Tell whether it went without a failure."""
    if not installs:
        message = f"The files of '{bundle.name}' are in its package, so they were not copied."
        context.warn(
            Problem(
                message,
                f"Get them with `meltano-dagster add files {bundle.name}`.",
                code="left-out",
            )
        )
        return True
    try:
        copy_bundle(context, bundle)
    except InstallError as error:
        context.report(error)
        return False
    return True


def copy_bundle(context: RunContext, plugin: Plugin) -> None:
    """Install the bundle and copy those of its files that the project does not have."""
    project = context.workspace.project
    install(context, plugin, upgrade=True)
    environment = environment_of(context.workspace, plugin)
    try:
        folders = environment.venv.glob("lib/*/site-packages/bundle") if environment else ()
        if not (folder := min(folders, default=None)):
            raise InstallError(
                f"The package of '{plugin.name}' installs no `bundle` folder.",
                "Check its pip_url, which cannot be editable.",
                plugin.location,
            )
        for source in sorted(folder.rglob("*")):
            name = source.relative_to(folder)
            is_packaging = "__pycache__" in name.parts or name.parts == ("__init__.py",)
            if is_packaging or source.is_symlink() or not source.is_file():
                continue
            path, content = project.root / name, source.read_bytes()
            mode = 0o755 if os.access(source, os.X_OK) else None
            if create_file(project.root, path, content, mode=mode):
                context.inform(f"Created {name}.")
            elif not os.path.lexists(path):
                context.warn(
                    Problem(
                        f"Left out {name}, which a link leads out of the project.", code="left-out"
                    )
                )
            elif not path.is_file() or path.read_bytes() != content:
                context.warn(
                    Problem(f"Kept your {name}, which differs from the bundle's.", code="file-kept")
                )
    finally:
        if environment and not project.find_plugin(plugin.name, plugin.type):
            environment.remove()
