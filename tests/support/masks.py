"""The rules of masking, applied to maps and streams that a test gives directly."""

import re
from types import SimpleNamespace

import yaml

from meltano_dagster.load.guards.mappings import judge_streams
from meltano_dagster.load.guards.mask_stages import MaskStage
from meltano_dagster.singer.map_conflicts import malformed
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.unmatched import Evidence


def stages(*maps, **evidence):
    return [
        MaskStage("", None, MapMasks(each, "the maps"), "", Evidence(**evidence)) for each in maps
    ]


def judged(chain, shapes):
    """The refusals, without the warnings."""
    broken = [refusal for stage in chain for refusal in malformed(stage.masks)]
    streams = [SimpleNamespace(id=s.origin, shape=s, is_selected=s.is_selected) for s in shapes]
    return broken or [each for _, each in judge_streams(chain, None, streams) if each.streams]


def list_as_asked(plugin, output):
    """Put the `unmatched` line that a refusal printed into a plugin's annotations."""
    [line] = set(re.findall(r"^ *(unmatched: .*)$", output, re.MULTILINE))
    plugin.setdefault("annotations", {}).setdefault("dagster", {}).update(yaml.safe_load(line))
