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
# libpq, JDBC and many APIs take theirs in the query.
_QUERY = re.compile(r"://(?<=\w://)[^\s?]{0,2000}\?\S+")  # A literal start is found quickly.
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]+=)([^\s&;#'\"]+)")
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z][a-z])")
_SECRET_NAME = re.compile(
    r"^dbt_env_secret|(?:passw(?:or)?ds?|.[_.-]pwd|(?:^|[_.-])(?:pass(?:wrd|phrase)?|secrets?"
    r"|tokens?|credentials|authorization|connection_string|(?:api|private|secret|access)[_-]?keys?))"
    r"(?:[_-]?\d+|[_-](?:prod|production|staging|stage|dev|test|live|b64|base64|json))?$",
    re.IGNORECASE,
)
_SHORTEST_GUESS = 6


def looks_secret(name: str) -> bool:
    """Whether a name says secret, for the settings and variables that nothing declares."""
    return _SECRET_NAME.search(_WORD_BREAK.sub("_", name)) is not None


def is_secret(setting: Setting, value: Any) -> bool:
    """A declared setting is taken at its word. Any other is judged by its name."""
    return setting.sensitive or (setting.custom and is_named_secret(setting.name, value))


def url_secrets(text: str) -> Iterator[str]:
    for match in _URL_SECRET.finditer(text):
        yield match[2] or match[4]
        yield unquote(match[2] or match[4])
    for url in _QUERY.findall(text):
        for key, value in _PARAMETER.findall(url):
            if is_named_secret(key[:-1], value):
                yield from (value, unquote(value))


def hide_url_secrets(text: str) -> str:
    if "://" not in text:
        return text
    text = _URL_SECRET.sub(lambda match: f"{match[1] or match[3]}{HIDDEN}", text)
    return _QUERY.sub(lambda url: _PARAMETER.sub(_hidden_parameter, url[0]), text)


def _hidden_parameter(match: re.Match[str]) -> str:
    return f"{match[1]}{HIDDEN}" if looks_secret(match[1][:-1]) else match[0]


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
    """A guess, so short values such as `true` or `none` are not worth garbling logs for."""
    if type(value) is int and name.lower().endswith("s"):  # A count, such as `max_tokens`.
        return False
    items = value if isinstance(value, list) else [value]
    is_long = any(type(item) in (str, int) and len(str(item)) >= _SHORTEST_GUESS for item in items)
    return is_long and looks_secret(name)
