"""The parts of a generated page."""

from collections.abc import Iterable, Sequence


def document(source: str, *parts: str) -> str:
    """A page of the parts that are not empty, under a note of what to edit in its place."""
    note = f"<!-- `make docs` writes this page. Edit {source}. -->"
    return "\n\n".join(part.strip() for part in (note, *parts) if part) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table, or nothing if it has no rows."""
    lines = [_row(cells) for cells in rows]
    return "\n".join([_row(header), "|---" * len(header) + "|", *lines]) if lines else ""


def spans(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
