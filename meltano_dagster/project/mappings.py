"""Finding a mapping by its name."""

from __future__ import annotations

from meltano_dagster.errors import ConfigurationError, Location, Problem, suggest
from meltano_dagster.project.plugin import Plugin, PluginMapping, PluginType
from meltano_dagster.project.project import MeltanoProject


def find_plugin_or_mapping(
    project: MeltanoProject, name: str, plugin_type: PluginType | None = None
) -> Plugin:
    """`invoke` and `config` take a mapping's name for its mapper, configured by that mapping."""
    is_mapping = plugin_type in (None, PluginType.MAPPERS) and any(
        mapping.name == name for mapping in project.mappings
    )
    if is_mapping and not project.find_plugin(name, plugin_type):
        return find_mapping(project, name).as_plugin()
    return project.plugin(name, plugin_type)


def find_mapping(
    project: MeltanoProject, name: str, location: Location | None = None
) -> PluginMapping:
    matches = [mapping for mapping in project.mappings if mapping.name == name]
    if len(matches) > 1:
        mappers = " and ".join(f"'{mapping.mapper.name}'" for mapping in matches)
        raise ConfigurationError(
            f"The mappers {mappers} each have a mapping '{name}'.", "Rename one.", location
        )
    if not matches:
        if problem := unreadable_mapper(project):
            raise ConfigurationError.of(problem)
        known = [mapping.name for mapping in project.mappings]
        raise ConfigurationError(
            f"The project has no mapping '{name}'.", suggest(name, known), location
        )
    return matches[0]


def unreadable_mapper(project: MeltanoProject) -> Problem | None:
    """The fault of a mapper that may have mappings which we do not see."""
    mappers = project.plugins_of(PluginType.MAPPERS)
    return next((each.problem for each in mappers if each.problem and not each.lacks_lock), None)
