"""meltano.yml and the files that it includes, as one document."""

from __future__ import annotations

from pathlib import Path

from meltano_dagster.errors import ConfigurationError, Location
from meltano_dagster.project.fields import Fields
from meltano_dagster.project.yaml_read import YamlMap, read_yaml

PROJECT_FILE = "meltano.yml"


def read_project_files(root: Path) -> tuple[Fields, tuple[Path, ...], tuple[str, ...]]:
    """Return the merged document, the files that it came from, and the patterns that found them."""
    main = _read(root / PROJECT_FILE)
    paths = dict.fromkeys([root / PROJECT_FILE])
    patterns = main.texts("include_paths")
    for pattern in patterns:
        paths.update(dict.fromkeys(_matches(root, pattern, main.where("include_paths"))))
    document = YamlMap(Location(root / PROJECT_FILE))
    _merge(document, main)
    for path in list(paths)[1:]:
        _merge(document, _read(path))
    return Fields(document, "the project", document.location), tuple(paths), patterns


def _read(path: Path) -> Fields:
    return Fields(read_yaml(path), "the file", Location(path))


def _matches(root: Path, pattern: str, location: Location | None) -> list[Path]:
    try:
        matches = sorted(path for path in root.glob(pattern) if not path.is_dir())
    except (ValueError, IndexError, NotImplementedError):
        raise ConfigurationError(
            f"'{pattern}' is not a pattern that include_paths can take.",
            "Write it relative to the project, such as ./extract/**/*.yml.",
            location,
        ) from None
    for path in matches:
        if not path.resolve().is_relative_to(root):
            raise ConfigurationError(
                f"The included file {path} lies outside the project.",
                "Move it into the project.",
                location,
            )
    return matches


def _merge(into: YamlMap, fields: Fields) -> None:
    """Mappings merge, lists extend, and any other value replaces. `into` owns its containers."""
    for key, value in fields.data.items():
        present = into.get(key)
        if isinstance(value, YamlMap):
            if not isinstance(present, YamlMap):
                into.put(key, YamlMap(value.location), fields.where(key))
            _merge(into[key], fields.section(key))
        elif isinstance(value, list) and isinstance(present, list):
            present.extend(value)
        elif value is not None or key not in into:
            into.put(key, list(value) if isinstance(value, list) else value, fields.where(key))
