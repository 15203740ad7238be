"""A `pip_url` taken apart: the packages that it asks for, and the options that go with them.

It also turns requirements into a form that is fit to commit and the same on every machine, without
credentials or the project's own path, and back.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.files import read_text

_EDITABLE = ("-e", "--editable")
_REQUIREMENTS = ("-r", "--requirement", "--requirements")
_FIND_LINKS = ("-f", "--find-links")
_LIMITS = ("-c", "--constraint", "--constraints", "--override", "--overrides", "--excludes")
# These choose among packages, so they are of no more use once the packages are pinned.
_CHOOSING = (
    *(*_LIMITS, "--pre", "--prerelease", "--resolution", "--exclude-newer", "--extra", "--group"),
    *("--all-extras", "--no-deps", "--no-dependencies"),
)
_UPGRADING = re.compile(r"--upgrade|-P|-[qv]*U")
_WITH_VALUE = {
    *(*_EDITABLE, *_REQUIREMENTS, *_FIND_LINKS, *_LIMITS, "--extra", "--group", "--prerelease"),
    *("-i", "--index", "--index-url", "--default-index", "--extra-index-url", "--index-strategy"),
    *("--trusted-host", "--allow-insecure-host", "--keyring-provider", "--cert", "--client-cert"),
    *("--proxy", "--timeout", "--default-timeout", "--retries", "--cache-dir", "--link-mode"),
    *("--no-binary", "--only-binary", "--resolution", "--exclude-newer", "--torch-backend"),
    *("-b", "--build-constraint", "--build-constraints", "--no-build-isolation-package"),
    *("-C", "--config-setting", "--config-settings", "--global-option", "--config-file"),
    *("-P", "--upgrade-package", "--upgrade-strategy", "--use-feature", "--use-deprecated"),
    *("--refresh-package", "--reinstall-package", "--progress-bar", "--src", "--exists-action"),
}
_MANIFESTS = ("pyproject.toml", "setup.cfg", "setup.py", "requirements.txt")
_ROOT = "${MELTANO_PROJECT_ROOT}"
_URL = re.compile(
    r"(?P<scheme>[a-z][\w+.-]*://)(?P<user>[^\s/]*@)?(?P<place>[^\s@?#]*)(?P<ref>@[^\s?#]*)?"
    r"(?P<query>\?[^\s#]*)?"
)

Option = tuple[str, ...]


class PipUrl:
    """The words of an expanded `pip_url`, with the requirements files that it names read in.

    `secrets` are the variables in it whose values must never be written, by name.
    """

    def __init__(self, words: Sequence[str], root: Path, secrets: Mapping[str, str]) -> None:
        self.requirements: list[str] = []
        """As lines of a requirements file."""
        self.file_options: list[str] = []
        """The other lines of its requirements files, such as one that names an index."""
        self._options: list[Option] = []
        self._root, self._secrets = root, secrets
        self._read: set[Path] = set()
        for word in _grouped(words):
            self._take(word, root, None)

    @property
    def resolving_options(self) -> list[Option]:
        return [option for option in self._options if not _UPGRADING.match(option[0])]

    @property
    def installing_options(self) -> list[Option]:
        return [option for option in self.resolving_options if option[0] not in _CHOOSING]

    def requested(self) -> list[str]:
        """What decides the choice of packages, fit to commit. Which index serves them does not."""
        choosing = [" ".join(option) for option in self._options if option[0] in _CHOOSING]
        return [self.portable(without_hashes(line)) for line in (*self.requirements, *choosing)]

    def files_digest(self) -> str:
        """The digest of its constraints, its wheels, and the files in which folders list needs."""
        names = [option[-1] for option in self._options if option[0] in _LIMITS]
        names += [re.sub(r"^-e |\[.*\]$", "", line) for line in self.requirements]
        digest = hashlib.sha256()
        for path in (self._root / name for name in names if len(name) < 255):
            for file in filter(Path.is_file, [path, *(path / each for each in _MANIFESTS)]):
                digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
        return digest.hexdigest()[:16]

    def portable(self, line: str) -> str:
        """A requirement without credentials, and with a variable for the project's folder."""

        def stripped(url: re.Match[str]) -> str:
            user = re.sub(":.*@", "@", url["user"] or "") if "ssh" in url["scheme"] else ""
            place = url["place"]
            for name, value in self._secrets.items():
                place = place.replace(value, f"${{{name}}}")
            return f"{url['scheme']}{user}{place}{url['ref'] or ''}"

        line = _URL.sub(stripped, line)
        roots = "|".join(map(re.escape, {str(self._root), quote(str(self._root))}))
        return re.sub(rf"(^|\s|file://)(?:{roots})(?![^/\s\[@#])", rf"\1{_ROOT}", line)

    def restored(self, line: str) -> str:
        """The opposite of `portable`: an address gets the credentials that the `pip_url` has."""
        line = line.replace(f"file://{_ROOT}", self._root.as_uri()).replace(_ROOT, str(self._root))
        for name, value in self._secrets.items():
            line = line.replace(f"${{{name}}}", value)
        own = {_place(url): url for url in map(_URL.search, self.requirements) if url}

        def completed(url: re.Match[str]) -> str:
            source = own.get(_place(url), url)
            parts = url["scheme"], source["user"], url["place"], url["ref"], source["query"]
            return "".join(filter(None, parts))

        return _URL.sub(completed, line)

    def _take(self, word: Option, folder: Path, line: str | None) -> None:
        """File a word as a requirement or an option. `line` is its text in a requirements file."""
        name, value = word[0], word[-1]
        is_local = "://" not in value
        if name in _EDITABLE:
            self.requirements.append(value if repository_of(value) else f"-e {value}")
        elif name in _REQUIREMENTS and is_local:
            self._read_file(folder / value)
        elif name in _REQUIREMENTS:
            self.requirements.append(f"-r {value}")
        elif not name.startswith("-"):
            self.requirements.append(name)
        elif line is None:
            self._options.append(word)
        elif name in (*_LIMITS, *_FIND_LINKS) and is_local and (folder / value).exists():
            self._options.append((name, str(folder / value)))
        elif name in _CHOOSING:
            self._options.append(word)
        else:
            self.file_options.append(line)

    def _read_file(self, path: Path) -> None:
        if path.resolve() in self._read:
            return
        self._read.add(path.resolve())
        for line in logical_lines(read_text(path)):
            try:
                words = _grouped(shlex.split(line)) if line.startswith("-") else [(line,)]
            except ValueError:
                raise ConfigurationError("A quote is not closed.", None, Location(path)) from None
            for word in words:
                self._take(word, path.parent, " ".join(word))


def logical_lines(text: str) -> list[str]:
    """The lines of a requirements file, joined where they are continued, and without comments."""
    lines = re.sub(r"[ \t]*\\\n[ \t]*", " ", text).splitlines()
    stripped = (re.sub(r"(?:^|\s)#.*", "", line).strip() for line in lines)
    return [line for line in stripped if line]


def without_hashes(line: str) -> str:
    return re.sub(r"\s+--hash[= ]\S+", "", line)


def repository_of(line: str) -> str | None:
    """Where the repository is that a requirement names, however its address is spelt."""
    url = _URL.search(line)
    return _place(url) if url and re.match(r"(?:git|bzr|hg|svn)\+", url["scheme"]) else None


def package_of(pip_url: str) -> str | None:
    """A loader's own package, at any version: its name, or `owner/name` for a repository."""
    names = []
    for word, *_ in _grouped(pip_url.split()):
        repository, name = repository_of(word), re.fullmatch(r"(\w[\w.-]*)([\[=<>~!].*)?", word)
        if repository:
            names.append("/".join(repository.split("/")[-2:]))
        elif name and not name[1].endswith((".whl", ".gz")):
            names.append(name[1])
    own = next((name for name in names if "target" in name.lower()), None)
    return own and re.sub(r"[-_.]+", "-", own).lower()


def revision_of(line: str) -> str | None:
    url = _URL.search(line)
    return url["ref"][1:] if url and url["ref"] and repository_of(line) else None


def at_revision(line: str, revision: str) -> str:
    def pinned(url: re.Match[str]) -> str:
        return f"{url['scheme']}{url['user'] or ''}{url['place']}@{revision}{url['query'] or ''}"

    return _URL.sub(pinned, line, count=1)


def _place(url: re.Match[str]) -> str:
    return url["place"].lower().rstrip("/").removesuffix(".git")


def _grouped(words: Sequence[str]) -> Iterator[Option]:
    """Each option with its value, whether that follows it, a `=`, or its one letter."""
    rest = iter(words)
    for word in rest:
        if word in _WITH_VALUE:
            yield word, next(rest, "")
        elif word.startswith("--") and "=" in word:
            yield tuple(word.split("=", 1))
        elif word[:2] in _WITH_VALUE:
            yield word[:2], word[2:].strip()
        else:
            yield (word,)
