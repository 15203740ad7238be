"""The rules of masking, applied to maps and streams that a test gives directly."""

import re

import yaml

from meltano_dagster.load.guards.mappings import MapStage, judge_maps
from meltano_dagster.singer.map_conflicts import malformed
from meltano_dagster.singer.unmatched import Evidence


def stages(*maps, **evidence):
    return [MapStage("", "the maps", None, each, "", Evidence(**evidence)) for each in maps]


def judged(chain, shapes):
    """The refusals, without the warnings."""
    broken = [refusal for stage in chain for refusal in malformed(stage.maps, stage.title)]
    return broken or [refusal for _, refusal in judge_maps(chain, shapes)[0] if refusal.streams]


def list_as_asked(plugin, output):
    """Put the `unmatched` line that a refusal printed into a plugin's annotations."""
    [line] = set(re.findall(r"^ *(unmatched: .*)$", output, re.MULTILINE))
    plugin.setdefault("annotations", {}).setdefault("dagster", {}).update(yaml.safe_load(line))
