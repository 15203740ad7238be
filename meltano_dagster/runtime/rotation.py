"""Rotating tokens: the config files of a run, and the secrets that plugins write back into them.

Some APIs take each refresh token once, and answer with the next. A tap for one saves that in its
config file, which is gone when the run ends.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from meltano_dagster.errors import MeltanoDagsterError, StorageError
from meltano_dagster.masking.secrets import looks_secret, secrets_in
from meltano_dagster.processes.guard import Guard, write_private
from meltano_dagster.project.keys import is_within, split_name, unescape
from meltano_dagster.project.setting import Kind
from meltano_dagster.runtime.events import Listener, Notice
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.settings.resolver import ResolvedPlugin
from meltano_dagster.settings.sources import Found, Store
from meltano_dagster.settings.values import with_leaf
from meltano_dagster.storage.tokens import KeptToken, Tokens

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
# A file's time moves in ticks, so a second write within one would not change it.
_LONGEST_TICK_NS = 100_000_000

_REFRESH_TOKEN = re.compile(r"refresh[_-]?token$", re.IGNORECASE)
_ACCESS_TOKEN = re.compile(r"access[_-]?token$", re.IGNORECASE)


class Credentials(Struct, frozen=True, dict=True):
    """The secrets that the user gives a plugin, and the tokens that have since replaced them."""

    workspace: Workspace
    given: ResolvedPlugin

    @cached_property
    def tokens(self) -> Tokens:
        program = Path(self.given.plugin.executable).name
        return Tokens(self.workspace.storage.ledger, program, self._origin_of)

    def kept(self) -> dict[str, KeptToken]:
        """Return the rotated tokens. A plugin with no place for one is spared the look."""
        may_hold_one = any(
            each.sensitive or looks_secret(each.name) or each.kind is Kind.OBJECT
            for each in self.given.settings.definitions.values()
            if not each.is_extra
        )
        return self.tokens.read() if may_hold_one and self.given.plugin.type.is_singer else {}

    def current(self, kept: Mapping[str, KeptToken] | None = None) -> ResolvedPlugin:
        """The plugin as it would be started, with the kept tokens in place of the given ones."""
        found = {
            name: Found(
                token.value,
                Store.ROTATED,
                note=f"that '{token.plugin}' wrote at {token.time:%F %T} UTC",
            )
            for name, token in (self.kept() if kept is None else kept).items()
        }
        settings = self.given.settings
        return replace(self.given, settings=settings.with_secrets(found)) if found else self.given

    def locks(self, *, is_shard: bool) -> set[str]:
        """The names of the locks that a process of the plugin must hold to use its tokens."""
        names = set(self.kept())
        if is_shard and self.refresh_tokens and not self.tokens.is_known_to_be_steady():
            names.update(self.refresh_tokens)
        return {f"token {self.tokens.program} {self._origin_of(name)}" for name in names}

    def is_secret(self, name: str, value: Any) -> bool:
        """Whether a value of the config, under its dotted name, is one to keep if it changes."""
        if value in (None, "", {}, []):
            return False
        if self.given.plugin.is_sensitive(name) or _REFRESH_TOKEN.search(name):
            return True
        # Of an undeclared key, we can only go by its name.
        setting = self.given.settings.definitions.get(name)
        is_undeclared = name in self.leaves and (setting is None or setting.custom)
        return is_undeclared and isinstance(value, str) and looks_secret(name)

    @cached_property
    def leaves(self) -> dict[str, Any]:
        return dict(_leaves(self.given.config()))

    def forget(self, names: Sequence[str], *, shared_too: bool) -> None:
        """Remove kept tokens. Other plugins may be using one that replaced a given value."""
        self.tokens.forget(
            lambda name: is_within(name, names) and (shared_too or name not in self._secrets),
            must_reach=shared_too,
        )

    @property
    def refresh_tokens(self) -> list[str]:
        """The names of those that are given."""
        return [name for name in self._secrets if _REFRESH_TOKEN.search(name)]

    @cached_property
    def _secrets(self) -> dict[str, Any]:
        return {name: value for name, value in self.leaves.items() if self.is_secret(name, value)}

    def _origin_of(self, name: str) -> str:
        """Who shares a token: all plugins and environments for which this is the same.

        Those that are given one token must share what follows it, since only one can spend it. But
        a value that is unset, or only a placeholder, says nothing of whose account it opens.
        """
        secrets, workspace = self._secrets, self.workspace
        origin: list[Any] = [secrets]
        if name in secrets and _REFRESH_TOKEN.search(name):
            origin = [secrets[name]]
        elif name not in secrets or (_ACCESS_TOKEN.search(name) and len(secrets) > 1):
            # `config` passes over the default environment, yet should show what a run would get.
            environment = workspace.environment_name or workspace.resolver.default_environment
            origin += [self.given.plugin.name, environment]
        return json.dumps(origin, sort_keys=True)


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        name = prefix + key.replace(".", "\\.")
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value


class _ConfigFile:
    """A config file that a plugin may rewrite at any moment."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path = path
        self.content = content
        """What it held when it was last whole."""
        self.is_whole = True
        self._text = json.dumps(content)
        write_private(path, self._text)
        os.utime(path, ns=(0, 0))  # So that any write shows.
        self._signature: tuple[int, ...] | None = _signature(path.stat())

    def has_changed(self) -> bool:
        """Read it again if it was written. A half-written file is left for the next look."""
        try:
            status = self.path.stat()
            if _signature(status) == self._signature:
                return False
            is_settled = time.time_ns() - status.st_mtime_ns > _LONGEST_TICK_NS
            text = self.path.read_text(encoding="utf-8-sig")
            self._signature = _signature(status) if is_settled else None
            content = self.content if text == self._text else json.loads(text)
        except (OSError, ValueError, RecursionError):
            content = None
        self.is_whole = isinstance(content, dict)
        if not isinstance(content, dict) or content is self.content:
            return False
        self.content, self._text = content, text
        return True


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Launches(Struct):
    """The config files of one plugin in one load: for its discovery, its sync or its shards."""

    credentials: Credentials
    config: dict[str, Any]
    """What each launch starts from: the given config, or that as discovery left it."""
    files: list[_ConfigFile] = field(default_factory=list)
    is_discovering: bool = False
    known: list[dict[str, Any]] = field(default_factory=list)
    """Each set of secrets that it was handed or has written. Writing one again is no rotation."""
    unsaved: dict[str, Any] = field(default_factory=dict)

    def news(self, content: Mapping[str, Any]) -> dict[str, Any]:
        credentials = self.credentials
        return {
            name: value
            for name, value in _leaves(content)
            if all(value != each.get(name) for each in (credentials.leaves, *self.known))
            and credentials.is_secret(name, value)
        }


class ConfigFiles:
    """The config files of a run. Each secret that a plugin rewrites in one is kept at once."""

    def __init__(self, guard: Guard, emit: Listener) -> None:
        self._guard = guard
        self._emit = emit
        self._launches: dict[object, _Launches] = {}
        self._secrets: frozenset[str] = frozenset()
        # Masking waits for the first, so nothing slow is done under it. The second comes first.
        self._looking = threading.RLock()
        self._saving = threading.RLock()
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tokens", daemon=True)

    def __enter__(self) -> ConfigFiles:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        if self._watcher.is_alive():
            self._watcher.join()
        try:
            self.save()
        except StorageError as failure:
            if error is None:
                raise
            if str(failure) != str(error):
                self._emit(Notice.of("error", failure.problem))

    def prepare(self, credentials: Credentials, *, discovers: bool) -> tuple[ResolvedPlugin, Path]:
        """Return the plugin with its newest tokens, and the config file to start it with."""
        with self._saving:
            self.save()
            kept = credentials.kept()
            current, given = credentials.current(kept), credentials.given
            with self._looking:
                key = (given.settings, repr(given.mapping))  # Both go into its config.
                if key not in self._launches:
                    self._launches[key] = _Launches(credentials, given.config())
                launches = self._launches[key]
                values = {name: token.value for name, token in kept.items()}
                self._secrets |= set(secrets_in(list(values.values()), whole=True))
                path = self._file_for(launches, values).path
                launches.is_discovering = discovers
            if self._watcher.ident is None:
                self._watcher.start()
        return current, path

    def secrets(self) -> frozenset[str]:
        """Look at the files, and return the secrets that plugins have written or were handed."""
        with self._looking:
            for launches in self._launches.values():
                for file in filter(_ConfigFile.has_changed, launches.files):
                    if news := launches.news(file.content):
                        launches.known.append(news)
                        launches.unsaved.update(news)
                    self._secrets |= {
                        *secrets_in(list(news.values()), whole=True),
                        *secrets_in(file.content, whole=False),
                    }
            return self._secrets

    def save(self) -> None:
        """Keep what has been written so far."""
        with self._saving:
            with self._looking:
                self.secrets()
                due = [(each, dict(each.unsaved)) for each in self._launches.values()]
            for launches, unsaved in due:
                for name, value in unsaved.items():
                    self._keep(launches.credentials, name, value)
                    with self._looking:
                        if launches.unsaved[name] == value:
                            del launches.unsaved[name]

    def _file_for(self, launches: _Launches, kept: dict[str, Any]) -> _ConfigFile:
        """The config file for a launch: the last one, unless a sync changed more than secrets.

        What a sync writes beside them, such as a later start date, could make another skip rows.
        """
        last = launches.files[-1] if launches.files else None
        if last and launches.is_discovering:
            launches.config = last.content
        config = launches.config
        for name, value in kept.items():
            config = with_leaf(config, [unescape(part) for part in split_name(name)], value)
        launches.known.append(kept)
        if last is None or not last.is_whole or last.content != config:
            last = _ConfigFile(self._guard.private_directory() / "config.json", config)
            launches.files.append(last)
        return last

    def _keep(self, credentials: Credentials, name: str, value: Any) -> None:
        plugin = credentials.given.plugin
        try:
            credentials.tokens.keep(name, value, plugin.name)
        except MeltanoDagsterError as error:
            raise StorageError(
                f"The {plugin} replaced its '{name}', and the new value was not kept. {error}",
                "If the old one is spent, authorize the plugin again and set the token it gets.",
                code="token-not-kept",
            ) from None
        place = credentials.tokens.ledger.label
        text = f"The {plugin} replaced its '{name}'. The new value is kept in {place}."
        self._emit(Notice("info", text))

    def _watch(self) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            with suppress(StorageError):  # It is reported if it lasts until a launch, or the end.
                self.save()
                continue
            self._ended.wait(_RETRY_SECONDS)
