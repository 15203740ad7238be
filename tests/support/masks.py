"""The rules of masking, applied to maps and streams that a test gives directly."""

import re

import yaml

from meltano_dagster.load.guards.masks import follow
from meltano_dagster.singer.map_conflicts import malformed
from meltano_dagster.singer.mapping_check import MapMasks
from meltano_dagster.singer.unmatched import Evidence


def stages(*maps, **evidence):
    return [MapMasks(each, "the maps", Evidence(**evidence)) for each in maps]


def judged(chain, shapes):
    """The refusals, without the warnings."""
    broken = [refusal for masks in chain for refusal in malformed(masks)]
    found = follow([(None, masks) for masks in chain], shapes)
    return broken or [each for _, each in found if each.streams]


def list_as_asked(plugin, output):
    """Put the `unmatched` line that a refusal printed into a plugin's annotations."""
    [line] = set(re.findall(r"^ *(unmatched: .*)$", output, re.MULTILINE))
    plugin.setdefault("annotations", {}).setdefault("dagster", {}).update(yaml.safe_load(line))
