"""The reference of codes: their words from codes.yml, and their places from the source."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from docs.generate.markdown import document

_REPOSITORY = Path(__file__).parents[2]
_SECTIONS = yaml.safe_load(Path(__file__).with_name("codes.yml").read_text())
CODES = [code for entries in _SECTIONS.values() for key in entries for code in key.split(", ")]

_INTRODUCTION = """
# Refusals and their remedies

A run stops rather than lose, misplace or leak rows. Each refusal and warning has a stable code,
in brackets before its message, or as `code` in JSON. The message gives the remedy with your own
names filled in. Here each code has its meaning and then its remedy, which may name a
[command](commands.md) or an [annotation](annotations.md). A code links to its rule's source.
"""


def page() -> str:
    files = (_REPOSITORY / "meltano_dagster").rglob("*.py")
    sources = {file.relative_to(_REPOSITORY): file.read_text() for file in files}
    parts = [_INTRODUCTION]
    for heading, entries in _SECTIONS.items():
        lines = [
            f"- {', '.join(_linked(code, sources) for code in key.split(', '))}: {text}"
            for key, text in entries.items()
        ]
        parts += [f"## {heading}", "\n".join(lines)]
    return document("docs/generate/codes.yml", *parts)


def _linked(code: str, sources: Mapping[Path, str]) -> str:
    """A code, as a link if only one module has it."""
    files = [file for file, text in sources.items() if f'"{code}"' in text]
    return f"[`{code}`](../{files[0]})" if len(files) == 1 else f"`{code}`"
