"""Writes the manual's references from the code. `make docs` runs it."""

from docs.generate import annotations, commands, refusals

PAGES = {
    "commands.md": commands.page,
    "annotations.md": annotations.page,
    "refusals.md": refusals.page,
}
