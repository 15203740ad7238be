"""Finding out which of an extractor's streams resume from another's bookmark."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from meltano_dagster.errors import PluginFailedError
from meltano_dagster.plugins.scripts import interpreter_of
from meltano_dagster.runtime.discovery import Selection
from meltano_dagster.runtime.launching import launch_command
from meltano_dagster.runtime.runner import Runner
from meltano_dagster.settings.resolved import ResolvedPlugin
from meltano_dagster.singer.parents import declared_parents, resumed_from

Families = dict[str, list[str]]

_PROBE = Path(__file__).with_name("sdk_probe.py")


def find_families(runner: Runner, extractor: ResolvedPlugin, selection: Selection) -> Families:
    """For each child stream, the selected ancestors that it resumes from, nearest first."""
    if not any(stream.selected and stream.resumes for stream in selection.streams):
        return {}
    parents = {**_parents_in_sdk(runner, extractor), **declared_parents(selection.catalog)}
    return resumed_from(selection.streams, parents)


def heads_of(families: Families) -> dict[str, str]:
    """For each child, the furthest of those ancestors, which it must share a shard with."""
    return {child: ancestors[-1] for child, ancestors in families.items()}


def _parents_in_sdk(runner: Runner, extractor: ResolvedPlugin) -> dict[str, str]:
    tap = launch_command(runner, extractor)
    script = shutil.which(tap.argv[0], path=tap.env.get("PATH"))
    blocks: list[bytes] = []
    # A tap that cannot be imported says why when it is run.
    with suppress(PluginFailedError, OSError, ValueError), runner.quietly():
        python = interpreter_of(Path(script)) if script else []
        if script and any(Path(word).name.startswith("python") for word in python):
            probe = replace(tap, argv=[*python, str(_PROBE), script])
            runner.chain([probe], output=blocks.append).run()
            return dict(json.loads(b"".join(blocks)))
    return {}
