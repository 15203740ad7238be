"""The check of all the `stream_maps` that a pair's streams go through, in their order."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from meltano_dagster.errors import ConfigurationError, Location, Problem
from meltano_dagster.load.plan.pipeline import Pipeline
from meltano_dagster.masking.secrets import looks_secret
from meltano_dagster.project.blocks import Pair, valid_blocks
from meltano_dagster.project.plugin import Plugin, PluginType
from meltano_dagster.project.yaml.read import where_in
from meltano_dagster.runtime.installing import environment_of
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.expansion import Expander, Subject, references
from meltano_dagster.singer.catalog import Catalog, streams_of
from meltano_dagster.singer.likeness import is_alike
from meltano_dagster.singer.mapping_check import Fault, MappingCheck, Matches, malformed
from meltano_dagster.singer.stream_maps import Shape, StreamMaps

Remembered = Mapping[str, Mapping[str, Any]]
"""By stage, a `digest` of its maps and their `matches` in the last load."""

_FIRST_SDK_WITH_GLOBS = (0, 37)
_SALT = r"(?i)(^|_)(salt|seed|pepper|hash_?key)(_|$)"


@dataclass(frozen=True)
class MapProblem:
    """A fault of a pair's maps, in words."""

    problem: Problem
    is_fatal: bool = True
    is_loss: bool = False
    """Whether accepting the source's changes settles it."""


@dataclass(frozen=True)
class _Stage:
    """One plugin's maps. Its `id` names those before it too, since they shape what it gets."""

    id: str
    title: str
    plugin: Plugin
    check: MappingCheck

    @property
    def maps(self) -> StreamMaps:
        return self.check.maps

    @property
    def is_opaque(self) -> bool:
        """Whether it is a mapper of another kind, whose work we cannot foresee."""
        is_mapper = self.plugin.type is PluginType.MAPPERS
        return is_mapper and "stream_maps" not in self.maps.config

    @cached_property
    def digest(self) -> str:
        text = json.dumps(self.maps.config.get("stream_maps"), default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    def where(self, fault: Fault) -> Location | None:
        setting = self.maps.config.get("stream_maps") or {}
        definition = setting.get(fault.key)
        rule = where_in(definition, fault.rule) if fault.rule and definition else None
        return rule or where_in(setting, fault.key) or self.plugin.location


class PipelineCheck:
    """The check of a pair's maps: `add` each stream, and then ask for the `verdict`.

    Streams that come from messages have been through the extractor's own maps, and are `sent`.
    """

    def __init__(
        self, pipeline: Pipeline, before: Remembered | None = None, *, sent: bool = False
    ) -> None:
        self._extractor = pipeline.pair.extractor
        self._before = before or {}
        self._stages = list(_stages(pipeline, self._before))[1 if sent else 0 :]
        while self._stages and not self._stages[-1].maps.is_given:
            self._stages.pop()
        for number, stage in enumerate(self._stages):
            stage.check.is_sure = not any(each.is_opaque for each in self._stages[:number])

    @property
    def is_needed(self) -> bool:
        return bool(self._stages)

    @property
    def is_as_before(self) -> bool:
        """Whether the last load had the very same maps."""
        return all(self._before.get(s.id, {}).get("digest") == s.digest for s in self._mapping)

    @property
    def remembered(self) -> Remembered:
        return {s.id: {"digest": s.digest, "matches": s.check.matches} for s in self._mapping}

    def add(self, shape: Shape, *, is_last: bool = False) -> list[MapProblem]:
        """Follow a stream through the maps, and return the problems that no later one can settle.

        With `is_last`, the rules under its own key are judged too.
        """
        findings, shapes = [], [shape]
        for number, stage in enumerate(self._stages, 1):
            shapes = list(map(stage.check.named, shapes))
            if stage.maps.is_given:
                findings += self._found(stage, (f for s in shapes for f in stage.check.add(s)))
            for each in shapes if is_last else ():
                findings += self._found(stage, stage.check.missed_columns(each.name))
            if later := self._stages[number:]:
                expected = sum(len(stage.maps.applied(each.name)) for each in shapes)
                shapes = [output for each in shapes for output in stage.maps.shapes(each)]
                for after in later if len(shapes) < expected else ():  # An alias we cannot read.
                    after.check.is_sure = False
        return findings

    def near_misses(self) -> list[MapProblem]:
        return [f for stage in self._mapping for f in self._found(stage, stage.check.near_misses())]

    def lost_columns(self) -> list[MapProblem]:
        return [f for s in self._mapping for f in self._found(s, s.check.lost_columns())]

    def ignored(self, workspace: Workspace, *, has_catalog: bool) -> Iterator[MapProblem]:
        """The maps that a plugin would ignore. That stops a run only if they hide something."""
        for stage in self._mapping:
            if problem := _why_ignored(workspace, stage):
                is_known = has_catalog and stage.check.is_sure
                hides = stage.check.hides_something if is_known else stage.maps.changes_rows
                yield MapProblem(problem, is_fatal=hides)

    def verdict(self) -> list[MapProblem]:
        """The problems that hold if no other stream follows."""
        return [f for stage in self._mapping for f in self._found(stage, stage.check.verdict())]

    @property
    def _mapping(self) -> list[_Stage]:
        return [stage for stage in self._stages if stage.maps.is_given]

    def _found(self, stage: _Stage, faults: Iterable[Fault]) -> list[MapProblem]:
        return [_finding(self._extractor, stage, fault) for fault in faults]


def merged(before: Remembered, now: Remembered) -> Remembered:
    """What has matched since the last acceptance, so that a run cannot forget what it left out."""
    result = {}
    for stage, record in now.items():
        matches = {key: dict(rules) for key, rules in record["matches"].items()}
        for key, rules in before.get(stage, {}).get("matches", {}).items():
            own = matches.setdefault(key, {})
            own |= {rule: sorted({*own.get(rule, ()), *old}) for rule, old in rules.items()}
        result[stage] = {**record, "matches": matches}
    return result


def catalog_problems(pipeline: Pipeline, catalog: Catalog) -> list[tuple[Problem, bool]]:
    """Each problem that a catalog shows with nothing remembered, and whether it is fatal."""
    findings = config_findings(pipeline)
    if not findings and (check := PipelineCheck(pipeline)).is_needed:
        findings = [f for shape in shapes_of(catalog) for f in check.add(shape)] + check.verdict()
    return [(finding.problem, finding.is_fatal) for finding in findings]


def shapes_of(catalog: Catalog) -> Iterator[Shape]:
    """A catalog's streams with all their columns, since a rule for an unselected one is no slip."""
    streams = streams_of(catalog, with_columns=False)
    ids = {stream.id for stream in streams}
    for stream, entry in zip(streams, catalog["streams"], strict=True):
        other = None if stream.name in ids else stream.name
        yield Shape.of(
            stream.id, entry.get("schema"), other_name=other, is_selected=stream.selected
        )


def config_findings(pipeline: Pipeline) -> list[MapProblem]:
    """The problems of the maps that show in the settings alone."""
    extractor, findings = pipeline.pair.extractor, []
    for stage, member in zip(_stages(pipeline, {}), pipeline.members, strict=True):
        findings += [_finding(extractor, stage, fault) for fault in malformed(stage.maps)]
        plugin = stage.plugin
        if not isinstance(stage.maps.config.get("stream_maps"), Mapping | None):
            message = f"The `stream_maps` of the {plugin} is not a mapping."
            hint = "Write it as stream_maps: {STREAM: {COLUMN: RULE}}."
            findings.append(MapProblem(Problem(message, hint, plugin.location)))
        # Under any other name than `stream_maps`, a null does not even reach the config.
        given = {name.partition(".")[0] for name in (*member.settings.definitions, *member.mapping)}
        declared = {setting.name.partition(".")[0] for setting in plugin.settings}
        for name in sorted(given - declared - {"stream_maps"}):
            if is_alike(name, "stream_maps") and not name.startswith("_"):
                message = f"The {plugin} is given `{name}`, which maps nothing."
                hint = (
                    "Did you mean `stream_maps`? If not, declare it under the plugin's `settings`."
                )
                findings.append(MapProblem(Problem(message, hint, plugin.location)))
        if any(name.startswith("_stream_maps") for name in member.settings.definitions):
            message = (
                f"The `stream_maps` of the {plugin} stand outside its `config`, and map nothing."
            )
            findings.append(
                MapProblem(Problem(message, "Move them under `config`.", plugin.location))
            )
    return findings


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
            )


def ignored_maps(workspace: Workspace, pipeline: Pipeline) -> Iterator[Problem]:
    return (each.problem for each in PipelineCheck(pipeline).ignored(workspace, has_catalog=False))


def _why_ignored(workspace: Workspace, stage: _Stage) -> Problem | None:
    """Why a plugin would ignore its maps: it is not on the SDK, or on one without globs."""
    plugin = stage.plugin
    environment = environment_of(workspace, plugin)
    if not (environment and environment.venv.is_dir()):
        return None
    sdks = environment.venv.glob("lib/*/site-packages/*singer_sdk-*.dist-info")
    found = re.search(r"^singer_sdk-(\d+)\.(\d+)", sdk := next((p.name for p in sdks), ""))
    glob = next((entry.key for entry in stage.maps.entries if entry.is_glob), None)
    if found and glob and (int(found[1]), int(found[2])) < _FIRST_SDK_WITH_GLOBS:
        return Problem(
            f"The key '{glob}' of {stage.title} would match nothing: the {plugin} has version "
            f"{found[1]}.{found[2]} of the Singer SDK, and globs came with 0.37.",
            "Upgrade the plugin, or give each stream a key of its own.",
            plugin.location,
        )
    if sdk or plugin.type is PluginType.MAPPERS or "stream-maps" in plugin.capabilities:
        return None
    return Problem(
        f"The {plugin} is not built on the Singer SDK, so it would ignore its `stream_maps` and "
        "load the data unchanged.",
        "Move them to a mapping of a mapper. If it does apply them, add `stream-maps` to its "
        "capabilities.",
        plugin.location,
    )


def unmapped_batch(pipeline: Pipeline, sent: str, sources: Iterable[str]) -> Problem | None:
    """The problem, if maps would change a stream that is sent as `BATCH` files.

    The SDK hands on such a file as it is. `sources` are the streams that the extractor's own maps
    send under this name.
    """
    names = list(sources)
    for stage in _stages(pipeline, {}):
        entries = [e for n in names for e in (stage.maps.primary(n), *stage.maps.applied(n))]
        if any(entry.changes_rows for entry in entries):
            return Problem(
                f"The {pipeline.pair.extractor} sends '{sent}' as batch files, to which "
                f"{stage.title} cannot be applied.",
                "Remove the extractor's `batch_config`, or the data would be loaded unchanged.",
                pipeline.pair.extractor.location,
            )
        is_first = stage.plugin.type is PluginType.EXTRACTORS
        names = [sent] if is_first else [out for name in names for out in stage.maps.outputs(name)]
    return None


def _stages(pipeline: Pipeline, before: Remembered) -> Iterator[_Stage]:
    pair = pipeline.pair

    def stage(key: str, title: str, plugin: Plugin, maps: StreamMaps, **options: bool) -> _Stage:
        matches: Matches | None = before.get(key, {}).get("matches")
        return _Stage(key, title, plugin, MappingCheck(maps, matches, **options))

    # What an extractor inherits was written for its siblings too.
    is_child = pair.extractor.parent is not None
    yield stage(
        *("extractor", "its own `stream_maps`", pair.extractor, pipeline.extractor_maps),
        is_shared=is_child,
        may_idle=is_child,
    )
    path = "extractor"
    for mapping, maps in zip(pair.mappings, pipeline.stream_maps, strict=True):
        path += f" {mapping.name}"
        is_shared = _serves_others(pipeline, mapping.name)
        yield stage(
            path, f"the mapping '{mapping.name}'", mapping.mapper, maps, is_shared=is_shared
        )
    yield stage(
        *(f"{path} > {pair.loader.name}", f"the `stream_maps` of the {pair.loader}"),
        *(pair.loader, pipeline.loader_maps),
        is_shared=(is_shared := len(pipeline.project.plugins_of(PluginType.EXTRACTORS)) > 1),
        may_idle=is_shared,
    )


def _serves_others(pipeline: Pipeline, mapping: str) -> bool:
    project = pipeline.project
    blocks = (block for name in project.jobs for block in valid_blocks(project, name))
    pairs = (block for block in blocks if isinstance(block, Pair))
    users = {pair.extractor for pair in pairs if any(m.name == mapping for m in pair.mappings)}
    users |= {p for p in project.plugins if mapping in (p.annotations.mappings or ())}
    return bool(users - {pipeline.pair.extractor})


def _finding(extractor: Plugin, stage: _Stage, fault: Fault) -> MapProblem:
    subject = f"the key '{fault.key}'"
    if fault.rule is not None:
        subject = f"the rule '{fault.rule}' under '{fault.key}'"
    message = f"For the {extractor}, {subject} of {stage.title} {fault.what}."
    problem = Problem(message, fault.advice, stage.where(fault))
    return MapProblem(
        problem if fault.is_fatal else replace(problem, hint=None), fault.is_fatal, fault.is_loss
    )
