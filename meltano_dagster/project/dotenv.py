"""Reading and editing a `.env` file, in the syntax that Meltano takes from python-dotenv."""

from __future__ import annotations

import io
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import read_text
from meltano_dagster.project.keys import Written
from meltano_dagster.project.text_edit import edit_text

if TYPE_CHECKING:
    from dotenv.parser import Binding

MAX_EXPANDED_CHARACTERS = 16 * 2**20
_PRIVATE = 0o600
_NAME = re.compile(r"[^\s=#'\0][^\s=#\0]*")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# python-dotenv expands `${...}` even in single quotes and has no escape for it. It does not look
# twice at what it expanded, though, so a dollar sign can be the default of a nameless variable.
_LITERAL_DOLLAR_BRACE = "${:-$}{"


def read_dotenv(path: Path, environ: Mapping[str, str]) -> dict[str, Written]:
    """Return the file's variables. `${NAME}` is looked up in earlier lines, then in `environ`."""
    # A folder named .env is usually a virtual environment. A named pipe is a secret manager's.
    if not (path.is_file() or path.is_fifo()):
        return {}
    from dotenv.variables import parse_variables  # Slow to import.

    variables: dict[str, Written] = {}
    earlier: dict[str, str] = {}
    scope = ChainMap(earlier, dict(environ))
    size = 0
    for binding, location in _bindings(read_text(path), path):
        if binding.key is None:
            continue
        parts = [atom.resolve(scope) for atom in parse_variables(binding.value or "")]
        size += sum(map(len, parts))
        if size > MAX_EXPANDED_CHARACTERS:
            raise ConfigurationError(
                f"The values expand to more than {MAX_EXPANDED_CHARACTERS:,} characters.",
                "Look for variables that repeat one another.",
                location,
            )
        earlier[binding.key] = "".join(parts)
        if binding.value is None:  # A name with no `=` undoes an earlier line.
            variables.pop(binding.key, None)
        else:
            variables[binding.key] = Written(earlier[binding.key], location)
    return variables


def write_variables(path: Path, values: Mapping[str, str]) -> None:
    """Set each variable where it stands, or at the end, and make the file private."""
    for name, value in values.items():
        if not _NAME.fullmatch(name) or _UNSTORABLE.search(name):
            raise ConfigurationError(
                f"{name!r} cannot be the name of a variable.",
                "Use letters, digits and underscores.",
                Location(path),
            )
        if _UNSTORABLE.search(value):
            raise ConfigurationError(
                f"The value of {name} is not text that a variable can hold.",
                "Encode it first, for example as Base64.",
                Location(path),
            )
    with edit_text(path, mode=_PRIVATE) as draft:
        bindings = [binding for binding, _ in _bindings(draft.text, path)]
        text = "".join(_updated(binding, values) for binding in bindings)
        present = {binding.key for binding in bindings}
        added = [f"{name}={_quote(values[name])}" for name in values if name not in present]
        if added and text and not text.endswith(("\n", "\r")):
            text += draft.newline
        draft.text = text + "".join(line + draft.newline for line in added)
    if values and path.stat().st_mode & 0o077:  # The values were there already.
        path.chmod(_PRIVATE)


def remove_variables(path: Path, names: Iterable[str]) -> None:
    """Delete every line that sets one of `names`."""
    if not path.is_file():
        return
    unwanted = set(names)
    with edit_text(path, mode=_PRIVATE) as draft:
        draft.text = "".join(
            _leading_space(binding).rstrip(" \t")
            if binding.key in unwanted
            else binding.original.string
            for binding, _ in _bindings(draft.text, path)
        )


def _bindings(text: str, path: Path) -> Iterator[tuple[Binding, Location]]:
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(text, newline="")):
        location = Location(path, binding.original.line + _leading_space(binding).count("\n"))
        if binding.error or "\0" in binding.original.string:
            raise ConfigurationError(
                "This line is not of the form NAME=value.",
                "Check that its quotes are closed and that only a # comment follows them.",
                location,
            )
        yield binding, location


def _leading_space(binding: Binding) -> str:
    """The blank lines and indentation that the parser counts as the start of a statement."""
    text = binding.original.string
    return text[: len(text) - len(text.lstrip())]


def _updated(binding: Binding, values: Mapping[str, str]) -> str:
    """The statement with its new value, if any, and the same `export`, comment and line ending."""
    if binding.key is None or binding.key not in values:
        return binding.original.string
    quoted = _quote(values[binding.key])
    statement = re.fullmatch(
        r"""(?P<name>\s*(?:export[^\S\r\n]+)?(?:'[^']+'|[^=\#\s]+))
        (?:(?P<equals>[^\S\r\n]*=(?:[^\S\r\n]+(?=[^\s\#]))?)
           (?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:[^\S\r\n]+(?=[^\s\#])|\S)*))?
        (?P<rest>.*)""",
        binding.original.string,
        re.VERBOSE | re.DOTALL,
    )
    assert statement is not None
    return f"{statement['name']}{statement['equals'] or '='}{quoted}{statement['rest']}"


def _quote(value: str) -> str:
    text = value.replace("\\", "\\\\").replace("${", _LITERAL_DOLLAR_BRACE)
    if "\r" in text or "\n" in text:  # Escaped, or reading would change the line endings.
        return '"' + text.replace('"', '\\"').replace("\r", "\\r").replace("\n", "\\n") + '"'
    return "'" + text.replace("'", "\\'") + "'"
