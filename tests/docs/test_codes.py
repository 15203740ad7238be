"""Each warning and refusal in the source has a code, and the manual explains each code."""

import ast
import re

import pytest

from docs.generate.refusals import CODES
from tests.support.environment import REPOSITORY

PACKAGE = REPOSITORY / "meltano_dagster"
CHECK = PACKAGE / "operations/check"
# Where each of these takes its code, if not by that name.
PLACE_OF_CODE = {"Problem": 3, "Notice": 2, "Refusal": 0}


def name_of(call):
    return getattr(call.func, "id", None)


def code_of(call):
    """The expression that gives a call its code, if any does."""
    place = PLACE_OF_CODE.get(name_of(call))
    by_place = call.args[place : place + 1] if place is not None else []
    by_name = [each.value for each in call.keywords if each.arg == "code"]
    return next(iter(by_place + by_name), None)


def needs_code(call):
    if name_of(call) == "Notice":
        return any(level in ("warning", "error") for level in texts_in(call.args[0]))
    return name_of(call) in PLACE_OF_CODE


def sets_code(node):
    name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
    return name in ("code", "_CODE", "default_code")


def texts_in(node):
    """The texts that an expression may give, where they stand in it."""
    if isinstance(node, ast.IfExp):
        return texts_in(node.body) + texts_in(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


@pytest.fixture(scope="module")
def nodes():
    """Every node of the source, with its file."""
    files = sorted(PACKAGE.rglob("*.py"))
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


@pytest.fixture(scope="module")
def calls(nodes):
    """The calls outside `check`, whose findings have codes of their own."""
    return [(f, node) for f, node in nodes if isinstance(node, ast.Call) and f.parent != CHECK]


def test_each_warning_and_refusal_has_a_code(calls):
    lacking = [(file, call) for file, call in calls if needs_code(call) and not code_of(call)]
    assert [f"{file.relative_to(PACKAGE)}:{call.lineno}" for file, call in lacking] == []


def test_each_code_is_explained(nodes, calls):
    given = [code_of(call) for _, call in calls]
    # Some codes reach their warning through a function's parameter, a variable or a constant.
    places = {
        (file, node.name): [each.arg for each in node.args.args].index("code")
        for file, node in nodes
        if isinstance(node, ast.FunctionDef) and "code" in [each.arg for each in node.args.args]
    }
    for file, call in calls:
        if (file, name_of(call)) in places:
            given += call.args[places[file, name_of(call)] :][:1]
    given += [node.value for file, node in nodes if file.parent != CHECK and sets_code(node)]

    codes = {code for each in given for code in texts_in(each)}
    assert codes >= {"rows-gone", "state-locked", "progress-aside"}
    assert [code for code in codes if not re.fullmatch("[a-z]+(-[a-z]+)*", code)] == []
    assert sorted(codes - set(CODES)) == []


def test_each_explained_code_is_in_the_source(nodes):
    assert len(CODES) == len(set(CODES))
    texts = {text for _, node in nodes for text in texts_in(node)}
    assert sorted(set(CODES) - texts) == []


def test_each_finding_of_check_is_explained(nodes):
    calls = [node for _, node in nodes if isinstance(node, ast.Call)]
    findings = [call for call in calls if name_of(call) == "Finding" and len(call.args) == 3]
    codes = {code for call in findings for code in texts_in(call.args[1])}
    assert "appends" in codes
    assert sorted(codes - set(CODES)) == []
