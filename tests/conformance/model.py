"""The cases, as their files describe them."""

import difflib
import json
from dataclasses import dataclass, field
from pathlib import Path

import yaml

CASES = Path(__file__).with_name("cases")


@dataclass
class Step:
    """One command line, and what to look at besides the probes' journal."""

    run: str
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    cwd: str = "."
    probe: dict = field(default_factory=dict)
    during: list = field(default_factory=list)
    stdout: str | None = None
    exit_code: bool = False
    calls: bool = True
    find: str | None = None
    count: str | None = None

    @classmethod
    def parse(cls, raw):
        return cls(run=raw) if isinstance(raw, str) else cls(**raw)


@dataclass
class Case:
    """A project, the steps to run in it, and what they should be seen to do."""

    path: Path
    name: str
    about: str
    files: dict
    steps: list
    env: dict = field(default_factory=dict)
    watch: list = field(default_factory=list)
    streams: dict = field(default_factory=dict)
    differs: str | None = None
    expect: list | None = None

    @property
    def id(self):
        return f"{self.path.stem}/{self.name}"


def load_cases():
    cases = {}
    for path in sorted(CASES.glob("*.yml")):
        for raw in yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader):
            case = Case(path=path, **raw)
            assert cases.setdefault(case.id, case) is case, f"{case.id} is defined twice"
    return list(cases.values())


def differences(case, seen):
    """Compare as text, in which `1`, `1.0`, `true` and `'1'` stay distinct."""
    expected, observed = (
        yaml.safe_dump(json.loads(json.dumps(steps)), allow_unicode=True, width=200).splitlines()
        for steps in (case.expect, seen)
    )
    return list(difflib.unified_diff(expected, observed, "expected", "observed", n=6, lineterm=""))
