"""Refusals in words, each remedy as a command or as config for Dagster's launchpad."""

from __future__ import annotations

import copy
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any

from meltano_dagster.errors import ConfigurationError, Problem
from meltano_dagster.load.request import Launchpad, LoadRequest, StateKeyKind
from meltano_dagster.project.pairs import pair_named
from meltano_dagster.refusals import Refusal, Remedy
from meltano_dagster.runtime.workspace import Workspace


class RefusedError(ConfigurationError):
    """The refusals of a load, as one error. Its code is the first one's."""

    def __init__(
        self, refusals: Sequence[Refusal], request: LoadRequest, workspace: Workspace
    ) -> None:
        self.refusals = tuple(refusals)
        first, *others = (worded(refusal, request, workspace) for refusal in refusals)
        lines = [first.hint, *(f"\n[{other.code}] {other}" for other in others)]
        hint = "\n".join(filter(None, lines))
        super().__init__(first.message, hint or None, first.location, code=first.code)
        self.problems = (first, *others)


def worded(refusal: Refusal, request: LoadRequest, workspace: Workspace) -> Problem:
    """A refusal with its remedies as they are for this run, wherever it was started."""
    sentences = [
        each if isinstance(each, str) else _sentence(each, request, workspace)
        for each in refusal.remedies
    ]
    return Problem(refusal.message, "\n".join(sentences) or None, refusal.location, refusal.code)


def _sentence(remedy: Remedy, request: LoadRequest, workspace: Workspace) -> str:
    if request.launchpad is None:
        return f"{remedy.purpose}, run `{command_of(remedy, request, workspace)}`."
    import yaml  # Slow to import.

    config = _run_config(remedy, request, request.launchpad, workspace)
    block = yaml.safe_dump(config, sort_keys=False, default_flow_style=False, allow_unicode=True)
    indented = textwrap.indent(block.rstrip(), "  ")
    launch = "launch it again"
    if _is_for_another_job(remedy, request.launchpad):
        launch = "launch the verify job" if remedy.command == "verify" else "materialize the assets"
    return f"{remedy.purpose}, {launch} with this in the launchpad:\n{indented}"


def _is_for_another_job(remedy: Remedy, launchpad: Launchpad) -> bool:
    return (remedy.command == "verify") != launchpad.is_verifying


def _run_config(
    remedy: Remedy, request: LoadRequest, launchpad: Launchpad, workspace: Workspace
) -> dict[str, Any]:
    """The run's own config, with the remedy's fields added."""
    config = copy.deepcopy(dict(launchpad.run_config))
    if _is_for_another_job(remedy, launchpad):  # Its steps and its executor are others.
        config = {"resources": config.get("resources", {})}
    resource = config.setdefault("resources", {}).setdefault(launchpad.resource_key, {})
    fields = resource.setdefault("config", {})
    if workspace.environment_name and not fields.get("environment"):
        fields["environment"] = workspace.environment_name
    fields.update(remedy.options)
    if remedy.command in ("resync", "verify"):
        earlier = fields.get(remedy.command) or {}
        fields[remedy.command] = {**earlier, request.pair.extractor.name: list(remedy.streams)}
    elif remedy.command == "accept":
        fields["accept_changes"] = True
    return config


def command_of(remedy: Remedy, request: LoadRequest, workspace: Workspace) -> str:
    """The remedy as a command, with the run's environment, state ID and mappings."""
    words = ["meltano-dagster"]
    environment = workspace.environment_name
    if environment != workspace.resolver.default_environment:
        words.append(f"--environment={environment}" if environment else "--no-environment")
    if remedy.command == "run":
        words += _run_words(request, workspace)
    elif remedy.command == "accept":
        words += _accept_words(request, workspace)
    else:
        words += [remedy.command, *_pair(request), *remedy.streams]
        words += _mapping_words(request, workspace) + _pair_state_words(request, workspace)
    for name, value in remedy.options.items():
        flag = f"--{name.replace('_', '-')}"
        words += [flag] if value is True else [flag, str(value)]
    return shlex.join(words)


def _accept_words(request: LoadRequest, workspace: Workspace) -> list[str]:
    key, project = request.state_key, workspace.project
    schedule = project.schedules.get(key.id) if key else None
    if schedule and not schedule.job and schedule.name not in project.jobs:
        return ["accept", schedule.name]
    blocks = [request.task] if request.task else _blocks(request)
    return ["accept", *blocks, *_state_words(request, workspace)]


def _run_words(request: LoadRequest, workspace: Workspace) -> list[str]:
    key = request.state_key
    if key and key.kind in (StateKeyKind.NAMED, StateKeyKind.SCHEDULE) and not request.task:
        return ["el", *_pair(request), *_mapping_words(request, workspace), "--state-id", key.id]
    if request.task is None:
        words = ["run", *_blocks(request)]
        words += [] if request.pair.mappings else _mapping_words(request, workspace)
    elif request.task in workspace.project.jobs:
        words = ["run", request.task]
    else:
        words = ["schedule", "run", request.task]
    return words + _state_words(request, workspace)


def _pair(request: LoadRequest) -> list[str]:
    return [request.pair.extractor.name, request.pair.loader.name]


def _blocks(request: LoadRequest) -> list[str]:
    extractor, loader = _pair(request)
    return [extractor, *(mapping.name for mapping in request.pair.mappings), loader]


def _mapping_words(request: LoadRequest, workspace: Workspace) -> list[str]:
    if workspace.project.mappings and not request.pair.mappings:
        return ["--skip-mappings"]
    return [word for mapping in request.pair.mappings for word in ("--mapping", mapping.name)]


def _pair_state_words(request: LoadRequest, workspace: Workspace) -> list[str]:
    """The same for `resync` and `verify`, which take a scheduled pair's ID from its schedule."""
    key, planned = request.state_key, pair_named(workspace.project, *_pair(request))
    if key and key.kind is StateKeyKind.PAIR and planned.schedule:
        return ["--state-id", key.id]
    return _state_words(request, workspace)


def _state_words(request: LoadRequest, workspace: Workspace) -> list[str]:
    """The options that lead to the run's state ID, where the command would choose another."""
    key = request.state_key
    if key is None or key.kind is StateKeyKind.GENERATED:
        return []
    if key.kind is StateKeyKind.PAIR:
        is_usual = key.suffix == (workspace.resolver.state_id_suffix() or None)
        return [] if is_usual else ["--state-id-suffix", key.suffix or ""]
    return ["--state-id", key.id]
