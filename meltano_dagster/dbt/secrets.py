"""Taking the secrets that dbt was given out of the files that it leaves behind."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from meltano_dagster.files import write_atomically
from meltano_dagster.masking.masker import Masker
from meltano_dagster.masking.secrets import HIDDEN

PARSE_CACHE = "partial_parse.msgpack"

# Only dbt's own files: a target folder may hold anything, such as a DuckDB database.
_ARTIFACTS = ("manifest", "run_results", "sources", "catalog", "semantic_manifest")
_WRITTEN_TEXT = re.compile(r".*\.(sql|py)|static_index\.html")
# What the project's own files say, which `state:modified` compares.
_AS_WRITTEN = frozenset({"raw_code", "macro_sql", "block_contents"})
_NAMES = ("unique_id", "database", "schema", "alias", "identifier", "original_file_path")
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class GivenSecrets:
    """The secrets in the variables and arguments of one dbt process."""

    by_variable: Mapping[str, Sequence[str]]
    in_arguments: Sequence[str]

    @classmethod
    def of(cls, masker: Masker, arguments: Sequence[str], env: Mapping[str, str]) -> GivenSecrets:
        held = {name: _hidden_parts(value, masker) for name, value in env.items()}
        return cls(
            {name: secrets for name, secrets in held.items() if secrets},
            [secret for word in arguments for secret in _hidden_parts(word, masker)],
        )

    @cached_property
    def _all(self) -> set[str]:
        return {*self.in_arguments}.union(*self.by_variable.values())

    def clean_logs(self, folder: Path, since: float) -> None:
        masker = Masker(self._all)
        for path in folder.glob("dbt.log*") if self._all else ():
            if _is_newer(path, since):
                _mask_in_place(path, masker)

    def clean_target(self, folder: Path, since: float) -> None:
        """A secret that is also a name, as the password `postgres` often is, stays in names."""
        if not self._all:
            return
        artifacts = [folder / f"{name}.json" for name in _ARTIFACTS]
        caches = [folder / PARSE_CACHE, folder / "graph.gpickle"]
        written = [p for p in (*artifacts, *caches, *_texts(folder)) if _is_newer(p, since)]
        masker = Masker(self._all)
        if not (suspects := [path for path in written if _holds_any(path, masker)]):
            return
        names = _names_in(folder / "manifest.json")
        masker = Masker(secret for secret in self._all if secret not in names)
        for path in suspects:
            if path in artifacts:
                _mask_artifact(path, masker)
            elif path not in caches:
                write_atomically(path, _bytes(masker.mask(_text(path.read_bytes()))))
            elif path.name != PARSE_CACHE or self.are_in_cache(path.read_bytes()):
                path.unlink()  # dbt makes it again.

    def are_in_cache(self, cache: bytes) -> bool:
        """dbt's parse cache has the variables that the project reads, but not the profile's."""
        read = (each for name, each in self.by_variable.items() if _bytes(name) in cache)
        return any(_bytes(secret) in cache for secret in {*self.in_arguments}.union(*read))


def _hidden_parts(text: str, masker: Masker) -> list[str]:
    """What masking takes out of a text, which may be all of it, or one field of a URL."""
    if (masked := masker.mask(text)) == text:
        return []
    pattern = "(.+?)".join(map(re.escape, masked.split(HIDDEN)))
    return list(match.groups()) if (match := re.fullmatch(pattern, text, re.DOTALL)) else [text]


def _mask_in_place(path: Path, masker: Masker) -> None:
    """No line changes its length, since another dbt may be adding to the same log."""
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
    if isinstance(variables := artifact.get("args", {}).get("vars"), dict):
        artifact["args"]["vars"] = {k: v for k, v in variables.items() if _masked(v, masker) == v}
    write_atomically(path, json.dumps(_masked(artifact, masker)))


def _masked(part: Any, masker: Masker) -> Any:
    if isinstance(part, dict):
        return {k: v if k in _AS_WRITTEN else _masked(v, masker) for k, v in part.items()}
    if isinstance(part, list):
        return [_masked(item, masker) for item in part]
    return masker.mask(part) if isinstance(part, str) else part


def _names_in(manifest: Path) -> str:
    try:
        parsed = json.loads(manifest.read_bytes())
    except (OSError, ValueError):
        return ""
    nodes = [*parsed["nodes"].values(), *parsed["sources"].values()]
    names = {str(node.get(key)) for node in nodes for key in _NAMES}
    return "\0".join([str(parsed["metadata"].get("adapter_type")), *names])


def _texts(target: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(target):
        yield from (Path(folder, name) for name in names if _WRITTEN_TEXT.fullmatch(name))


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
