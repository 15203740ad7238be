"""Which values are secret."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from meltano_dagster.project.setting import Setting

HIDDEN = "*****"

# The password of a URL, or a user name that stands alone and is long enough to be a token.
# It runs to the last `@` before the path, since people leave that character unescaped.
_URL_SECRET = re.compile(r"(://[^\s:/@]*:)([^\s/]+)(?=@)|(https?://)([^\s:/@]{16,})(?=@)")
_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:pass(?:wo?r?d|phrase)?|secret|token|credentials"
    r"|(?:api|private|secret|access)[_-]?key)$",
    re.IGNORECASE,
)


def looks_secret(name: str) -> bool:
    """Whether a name says secret, for the settings and variables that nothing declares."""
    return _SECRET_NAME.search(name) is not None


def is_secret(setting: Setting, value: Any) -> bool:
    """A declared setting is taken at its word. Any other is judged by its name."""
    return setting.sensitive or (setting.custom and is_named_secret(setting.name, value))


def url_secrets(text: str) -> Iterator[str]:
    for match in _URL_SECRET.finditer(text):
        yield match[2] or match[4]
        yield unquote(match[2] or match[4])


def hide_url_secrets(text: str) -> str:
    if "://" not in text:
        return text
    return _URL_SECRET.sub(lambda match: f"{match[1] or match[3]}{HIDDEN}", text)


def secrets_in(value: Any, *, whole: bool) -> Iterator[str]:
    """All the text in a value that is secret as a whole; in any other, what a key or URL shows."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, whole=whole or is_named_secret(str(key), item))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, whole=whole)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield from url_secrets(str(value))
        if whole:
            yield str(value)


def redact(value: Any, *, whole: bool) -> Any:
    """The value with its secrets hidden, for a user who asked to see it."""
    if whole and value:
        return HIDDEN
    if isinstance(value, Mapping):
        return {k: redact(item, whole=is_named_secret(str(k), item)) for k, item in value.items()}
    if isinstance(value, list):
        return [redact(item, whole=False) for item in value]
    return hide_url_secrets(value) if isinstance(value, str) else value


def is_named_secret(name: str, value: Any) -> bool:
    # A guess, so short values such as `true` or `none` are not worth garbling logs for.
    return isinstance(value, str) and len(value) >= 6 and looks_secret(name)
