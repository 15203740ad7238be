"""Record cases from Meltano, or check that it still does what was recorded."""

import argparse
import re
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor

import yaml

from tests.conformance.model import differences, load_cases
from tests.conformance.sandbox import Sandbox
from tests.support.environment import meltano


def observe(case):
    with tempfile.TemporaryDirectory(prefix="conformance-") as directory:
        return Sandbox(meltano(), case, directory).run_case()


def record(case, seen):
    """Replace the case's `expect`, leaving the rest of the file as it is. Return any faults."""
    # Otherwise a program that always succeeds, or always fails, would pass the case.
    if not any(step["ok"] and ("calls" in step or step.get("stdout")) for step in seen):
        return ["not recorded: no step both succeeded and showed anything"]
    expect = yaml.safe_dump(
        {"expect": seen}, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
    )
    blocks = re.split(r"(?m)^(?=- name: )", case.path.read_text(encoding="utf-8"))
    index = next(i for i, block in enumerate(blocks) if block.startswith(f"- name: {case.name}\n"))
    written = re.split(r"(?m)^  expect:", blocks[index])[0]
    blocks[index] = f"{written.rstrip()}\n{textwrap.indent(expect, '  ')}\n"
    case.path.write_text("".join(blocks).rstrip() + "\n", encoding="utf-8")
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="a regular expression over topic/name")
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    options = parser.parse_args()
    cases = [case for case in load_cases() if not case.differs]
    if options.pattern:
        cases = [case for case in cases if re.search(options.pattern, case.id)]
    elif not options.check:
        cases = [case for case in cases if case.expect is None]
    failed = 0
    with ThreadPoolExecutor(2) as pool:
        for case, seen in zip(cases, pool.map(observe, cases), strict=True):
            if faults := (differences if options.check else record)(case, seen):
                failed += 1
                print(case.id, *faults, sep="\n    ", flush=True)
    print(f"{len(cases) - failed} {'agree' if options.check else 'recorded'}, {failed} failed")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
