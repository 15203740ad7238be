import pytest

from tests.conformance.model import differences, load_cases
from tests.conformance.sandbox import Sandbox
from tests.support.environment import CLI, REPOSITORY

CASES = load_cases()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_case(case, tmp_path):
    sandbox = Sandbox(CLI, case, tmp_path)
    faults = differences(case, sandbox.run_case())
    print(case.about, *faults, *sandbox.transcript, sep="\n")
    assert not faults
    assert "Traceback" not in sandbox.transcript


def test_the_manual_lists_each_case_in_which_we_differ():
    manual = (REPOSITORY / "docs/contributing/differences.md").read_text()
    assert [case.id for case in CASES if case.differs and f"`{case.id}`" not in manual] == []
