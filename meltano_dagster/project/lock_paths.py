"""Finding a definition's lock file."""

from __future__ import annotations

from pathlib import Path

from meltano_dagster.project.plugin import DefinitionName

# These name a variant by its role, which only the Hub can turn into a name.
UNNAMED_VARIANTS = (None, "default", "original")


def find_lock(root: Path, definition: DefinitionName) -> Path | None:
    """The variant's lock file. With no variant, the one that names none, or else the only one."""
    directory = root / "plugins" / definition.type.value
    suffix = f"--{definition.variant}" if definition.variant else ""
    exact = directory / f"{definition.name}{suffix}.lock"
    if exact.is_file():
        return exact
    if definition.variant not in UNNAMED_VARIANTS:
        return None
    if (unnamed := directory / f"{definition.name}.lock").is_file():
        return unnamed
    variants = [
        path
        for path in directory.glob("*--*.lock")
        if path.stem.rpartition("--")[0] == definition.name
    ]
    return variants[0] if len(variants) == 1 else None
