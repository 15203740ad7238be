"""The check of the exclusions in `select`: one that misses would load what it should keep out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.load.drift import Change, Outline, Outlines
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.singer.likeness import SimilarNames, is_alike
from meltano_dagster.singer.rules import Pattern


def refuse_missed_exclusions(
    extractor: ResolvedPlugin,
    unmatched: Iterable[str],
    sent: Outlines,
    accepted: Outlines,
    unblocked: Mapping[str, Change],
) -> None:
    """Raise if an exclusion matches nothing, and something that is `sent` seems to be meant.

    Any other is harmless, as in a `select` that several extractors share. `unblocked` has the
    changes at the source whose new columns would be loaded.
    """
    exclusions = {text: Pattern.parse(text) for text in unmatched if text.startswith("!")}
    similar = SimilarNames((name, name) for name in sent if exclusions)
    for text, pattern in exclusions.items():
        named = [name for name in sent if fnmatchcase(name.lower(), pattern.stream.lower())]
        for stream in named or similar.like(pattern.stream):
            added = unblocked.get(stream, Change()).added
            if meant := _meant(pattern, stream, sent[stream], accepted.get(stream), added):
                raise ConfigurationError(
                    f"The exclusion '{text}' of the {extractor.plugin} matches nothing, and "
                    f"'{meant}' would be loaded.",
                    "If that is what it should keep out, correct it. If not, remove it.",
                    extractor.settings.where("_select"),
                )


def _meant(
    pattern: Pattern, stream: str, now: Outline, accepted: Outline | None, added: Iterable[str]
) -> str | None:
    """The stream, a column that is named much like the one excluded, or its likely new name."""
    if pattern.path == ("*",):
        return stream
    path = ".".join(pattern.path)
    is_glob = not set(path).isdisjoint("*?[")
    suspects = [
        column
        for column in now.columns
        if fnmatchcase(column.lower(), path.lower()) or (not is_glob and is_alike(path, column))
    ]
    if accepted and any(fnmatchcase(column, path) for column in accepted.known):
        suspects += added
    return f"{stream}.{suspects[0]}" if suspects else None
