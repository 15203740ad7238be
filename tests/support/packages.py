"""Tiny packages that install with no index: as a wheel, a source folder or a git repository.

Each has one module and a command named after the package, which runs `code`. By default that prints
the package's name and version. `files` adds paths and their text beside the module.
"""

import json
import subprocess
import sys
from pathlib import Path

# A build backend with no requirements, kept in the package itself so that nothing is downloaded.
BACKEND = """
import json, pathlib, zipfile

HERE = pathlib.Path(__file__).resolve().parent
PACKAGE = json.loads((HERE / "package.json").read_text())


def write(directory, files):
    name, version = PACKAGE["name"], PACKAGE["version"]
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in PACKAGE["requires"]]
    metadata += [f"Requires-Python: {PACKAGE['python']}"]
    files[f"{info}/METADATA"] = "\\n".join(metadata) + "\\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/entry_points.txt"] = f"[console_scripts]\\n{name} = {module}:main\\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    filename = f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(pathlib.Path(directory, filename), "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return filename


def build_wheel(directory, config_settings=None, metadata_directory=None):
    exec(PACKAGE["on_build"], {})
    paths = [path for path in (HERE / "src").rglob("*") if path.is_file()]
    return write(directory, {str(p.relative_to(HERE / "src")): p.read_bytes() for p in paths})


def build_editable(directory, config_settings=None, metadata_directory=None):
    return write(directory, {PACKAGE["name"] + ".pth": str(HERE / "src")})
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def source_folder(
    folder, name, version="1.0", *, code=None, requires=(), files=None, on_build="", python=">=3"
):
    """Write the package into `folder` and return that. `on_build` is code to run in each build."""
    code = code or f"print({name!r}, {version!r})"
    package = {
        "name": name,
        "version": version,
        "requires": list(requires),
        "on_build": on_build,
        "python": python,
    }
    module = f"def main():\n    exec({code!r}, {{'__name__': '__main__'}})\n"
    contents = {
        "pyproject.toml": PYPROJECT,
        "backend.py": BACKEND,
        "package.json": json.dumps(package),
        f"src/{name.replace('-', '_')}.py": module,
        **{f"src/{path}": text for path, text in (files or {}).items()},
    }
    for path, text in contents.items():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_text(text)
    return Path(folder)


def wheel(folder, name, version="1.0", **options):
    """Build a wheel in `folder`, which then suits `--find-links`, and return its path."""
    source = source_folder(Path(folder, f".{name}-{version}"), name, version, **options)
    command = [sys.executable, "-c", "import backend; print(backend.build_wheel('..'))"]
    return Path(folder, subprocess.check_output(command, cwd=source, text=True).strip())


def git_repository(folder, name, version="1.0", **options):
    """Commit the package to a new or existing repository in `folder`, and return its `pip_url`."""
    source_folder(folder, name, version, **options)
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@example.com"]
    commit = [*identity, "-c", "commit.gpgsign=false", "commit", "-m", version]
    for arguments in (["init", "--initial-branch=main"], ["add", "."], commit):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return f"git+{Path(folder).resolve().as_uri()}"
