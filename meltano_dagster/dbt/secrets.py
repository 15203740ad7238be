"""The secrets that dbt is given, and how they are taken out of the files that it leaves behind.

They are masked when dbt ends. Until then a note says where it writes, so that if we are killed, the
next use of dbt can remove those files without knowing the secrets.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from meltano_dagster.dbt.results import FRESHNESS, MANIFEST, RUN_RESULTS, read_artifact
from meltano_dagster.errors import MeltanoDagsterError, Problem
from meltano_dagster.files import read_json, write_atomically
from meltano_dagster.masking.masker import Masker
from meltano_dagster.masking.secrets import HIDDEN
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.file_locks import cannot_lock

PARSE_CACHE = "partial_parse.msgpack"

# Only dbt's own files: a target folder may hold anything, such as a DuckDB database.
_ARTIFACTS = (MANIFEST, RUN_RESULTS, FRESHNESS, "catalog.json", "semantic_manifest.json")
_CACHES = (PARSE_CACHE, "graph.gpickle")
_COMPILED = ("compiled/**/*.sql", "compiled/**/*.py", "run/**/*.sql", "run/**/*.py")
# What the project's own files say, which `state:modified` compares.
_AS_WRITTEN = frozenset({"raw_code", "macro_sql", "block_contents"})
_NAMES = ("unique_id", "database", "schema", "alias", "identifier", "original_file_path")
_BLOCK_BYTES = 1 << 20
# A file system may round the time of a change down by as much.
_CLOCK_SLACK_SECONDS = 2
_NOTE_FORMAT = 1


@contextmanager
def masking_files(
    context: RunContext, command: Command, logs: Path, target: Path | None
) -> Iterator[None]:
    """Mask a command's secrets in what it has written to these folders, however it ends."""
    secrets = GivenSecrets.of(context.masker, command)
    if not secrets.values:
        yield
        return
    since, root = time.time() - _CLOCK_SLACK_SECONDS, context.workspace.project.root
    # Relative, so that a copy of the project never removes the original's files.
    folders = {
        "logs": os.path.relpath(logs, root),
        "target": target and os.path.relpath(target, root),
    }
    note = _notes_directory(context) / f"{uuid.uuid4().hex}.json"
    with _open_lock(note.parent) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        write_atomically(note, json.dumps({"format": _NOTE_FORMAT, "since": since, **folders}))
        try:
            yield
        finally:
            with _warning_of_failure(context):
                secrets.mask_logs(logs, since)
                if target:
                    secrets.mask_target(target, since)
                note.unlink()


def remove_unmasked_files(context: RunContext) -> None:
    """Remove what dbt wrote for runs that were killed, unless it is running for another."""
    directory, root = _notes_directory(context), context.workspace.project.root
    if not any(directory.glob("*.json")):
        return
    with _warning_of_failure(context), _open_lock(directory) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        for path in directory.glob("*.json"):
            note = read_json(path)
            if note.get("format") != _NOTE_FORMAT:
                continue
            files = _log_files(root / note["logs"], note["since"])
            if note["target"]:
                files += _target_files(root / note["target"], note["since"])
            for each in [*files, path]:
                each.unlink(missing_ok=True)
            context.inform("Removed dbt's log and artifacts of a killed run, which held secrets.")


def _notes_directory(context: RunContext) -> Path:
    return context.workspace.directory / "run" / "dbt"


def _open_lock(directory: Path) -> IO[str]:
    """The file that each run locks while it has a note, and which its death unlocks."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return (directory / "lock").open("a+")
    except OSError as error:
        raise cannot_lock(directory, error) from None


@contextmanager
def _warning_of_failure(context: RunContext) -> Iterator[None]:
    try:
        yield
    except (OSError, MeltanoDagsterError) as error:
        context.warn(
            Problem(f"dbt's log or target may still hold secrets: {error}", code="dbt-secrets-left")
        )


class GivenSecrets(Struct, frozen=True, dict=True):
    """The secrets in the variables and arguments of one dbt process."""

    by_variable: Mapping[str, Sequence[str]]
    in_arguments: Sequence[str]

    @classmethod
    def of(cls, masker: Masker, command: Command) -> GivenSecrets:
        held = {name: _hidden_parts(value, masker) for name, value in command.env.items()}
        return cls(
            {name: secrets for name, secrets in held.items() if secrets},
            [secret for word in command.argv[1:] for secret in _hidden_parts(word, masker)],
        )

    @cached_property
    def values(self) -> set[str]:
        return {*self.in_arguments}.union(*self.by_variable.values())

    def mask_logs(self, folder: Path, since: float) -> None:
        masker = Masker(self.values)
        for path in _log_files(folder, since):
            _mask_in_place(path, masker)

    def mask_target(self, folder: Path, since: float) -> None:
        """Mask the artifacts and the compiled SQL, and remove the caches that hold a secret."""
        masker = Masker(self.values)
        suspects = [path for path in _target_files(folder, since) if _holds_any(path, masker)]
        if not suspects:
            return
        # A secret that is also a name, as the password `postgres` often is, stays.
        names = _names_in(folder / MANIFEST)
        masker = Masker(secret for secret in self.values if secret not in names)
        for path in suspects:
            if path.name in _ARTIFACTS:
                _mask_artifact(path, masker)
            elif path.name not in _CACHES:
                write_atomically(path, _bytes(masker.mask(_text(path.read_bytes()))))
            elif path.name != PARSE_CACHE or self.are_in_cache(path.read_bytes()):
                path.unlink()  # dbt makes it again.

    def are_in_cache(self, cache: bytes) -> bool:
        """Whether a parse cache holds one. It has the project's variables, not the profile's."""
        read = (each for name, each in self.by_variable.items() if _bytes(name) in cache)
        return any(_bytes(secret) in cache for secret in {*self.in_arguments}.union(*read))


def _hidden_parts(text: str, masker: Masker) -> list[str]:
    """What masking takes out of a text, which may be all of it, or one field of a URL."""
    masked = masker.mask(text)
    if masked == text:
        return []
    pattern = "(.+?)".join(map(re.escape, masked.split(HIDDEN)))
    match = re.fullmatch(pattern, text, re.DOTALL)
    return list(match.groups()) if match else [text]


def _mask_in_place(path: Path, masker: Masker) -> None:
    """Mask a log, and keep the length of each line, since another dbt may be adding to it."""
    with path.open("rb") as file, path.open("r+b", buffering=0) as writer:
        position = 0
        while lines := file.readlines(_BLOCK_BYTES):
            block = b"".join(lines)
            if masker.mask(_text(block)) != _text(block):
                masked = b"".join(_masked_line(line, masker) for line in lines)
                os.pwrite(writer.fileno(), masked, position)
            position += len(block)


def _masked_line(line: bytes, masker: Masker) -> bytes:
    body = line.removesuffix(b"\n")
    masked = _bytes(masker.mask(_text(body)))
    if len(masked) > len(body):
        masked = masked.replace(HIDDEN.encode(), b"*")
    return masked[: len(body)].ljust(len(body)) + line[len(body) :]


def _mask_artifact(path: Path, masker: Masker) -> None:
    try:
        artifact = json.loads(path.read_bytes())
    except ValueError:  # dbt was stopped while it wrote.
        path.unlink()
        return
    # `dbt retry` repeats these, and should miss a var rather than take the mask for its value.
    variables = artifact.get("args", {}).get("vars")
    if isinstance(variables, dict):
        artifact["args"]["vars"] = {k: v for k, v in variables.items() if _masked(v, masker) == v}
    write_atomically(path, json.dumps(_masked(artifact, masker)))


def _masked(part: Any, masker: Masker) -> Any:
    if isinstance(part, dict):
        return {k: v if k in _AS_WRITTEN else _masked(v, masker) for k, v in part.items()}
    if isinstance(part, list):
        return [_masked(item, masker) for item in part]
    return masker.mask(part) if isinstance(part, str) else part


def _names_in(manifest: Path) -> str:
    parsed = read_artifact(manifest)
    if not parsed:
        return ""
    nodes = [*parsed["nodes"].values(), *parsed["sources"].values()]
    names = {str(node.get(key)) for node in nodes for key in _NAMES}
    return "\0".join([str(parsed["metadata"].get("adapter_type")), *names])


def _log_files(folder: Path, since: float) -> list[Path]:
    return [path for path in folder.glob("dbt.log*") if _is_newer(path, since)]


def _target_files(target: Path, since: float) -> list[Path]:
    paths = [target / name for name in (*_ARTIFACTS, *_CACHES, "static_index.html")]
    paths += [path for pattern in _COMPILED for path in target.glob(pattern) if path.is_file()]
    return [path for path in paths if _is_newer(path, since)]


def _is_newer(path: Path, since: float) -> bool:
    with suppress(OSError):
        return path.stat().st_mtime >= since
    return False


def _holds_any(path: Path, masker: Masker) -> bool:
    text = _text(path.read_bytes())
    return masker.mask(text) != text


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
