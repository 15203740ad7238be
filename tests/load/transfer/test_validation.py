"""Records are validated once, here, and exactly those pass that the real SDK would take."""

import json
import random
import shutil
import subprocess
from decimal import Decimal
from uuid import uuid4

import pytest
from msgspec.structs import asdict

from meltano_dagster.load.transfer.sdk_loader import sdk_rules
from meltano_dagster.processes.cancellation import Cancellation
from meltano_dagster.project.plugin import PluginType
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.runtime.workspace import Workspace
from meltano_dagster.singer.exact_json import dump_json
from meltano_dagster.singer.validation import InvalidMessageError, RecordValidator
from tests.support.environment import SUPPORT
from tests.support.marks import further
from tests.support.packages import source_folder
from tests.support.project import Project
from tests.support.unruly import PAIR, elt_log, output, rewrite

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sdk-target")]

LOADER = (SUPPORT / "sdk_target.py").read_text()
USERS = {"properties": {"id": {"type": "integer"}, "age": {"type": ["integer", "null"]}}}


def with_sdk_loader(root, release):
    project = Project(root)
    folder = source_folder(
        root / "package",
        "target-lines",
        code="import lines; lines.main()",
        requires=[f"singer-sdk=={release}", "setuptools<81"],
        files={"lines.py": LOADER},
    )
    project.target.update(pip_url=str(folder), executable="target-lines", config={})
    project.save().cli("install", "target-files")
    return project


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return with_sdk_loader(tmp_path_factory.mktemp("sdk"), "0.54.9")


@pytest.fixture
def project(installed):
    """The one installation, as it was before any test changed it."""
    set_code(installed, LOADER)
    for name in ("loaded.txt", "config.json", "output.txt", ".meltano/meltano.db"):
        (installed.root / name).unlink(missing_ok=True)
    shutil.rmtree(installed.root / ".meltano/logs", ignore_errors=True)
    installed.target.pop("settings", None)
    installed.target["config"] = {}
    return installed.save()


def set_code(project, code):
    [path] = project.root.glob(".meltano/loaders/*/venv/lib/*/site-packages/lines.py")
    if path.read_text() != code:
        path.unlink()  # It may be a link into the installer's cache.
        path.write_text(code)


def with_in_sink(code):
    return LOADER.replace("(RecordSink):\n", f"(RecordSink):\n    {code}\n")


def rules_of(project):
    workspace = Workspace(MeltanoProject(project.save().root))
    run = RunContext.start(workspace, lambda _: None, Cancellation(), run_id=uuid4(), trigger="cli")
    with run as context:
        [loader] = workspace.project.plugins_of(PluginType.LOADERS)
        return sdk_rules(context, context.resolve(loader))


def send(project, *ages):
    schema = {"type": "SCHEMA", "stream": "users", "schema": USERS, "key_properties": ["id"]}
    records = "; ".join(f"record({n}, age={age!r}); state(users={n})" for n, age in enumerate(ages))
    rewrite(project, "tap", f"emit({schema!r}); {records}")


def told(project):
    return json.loads((project.root / "config.json").read_text()).get("validate_records")


def test_valid_records_pass_and_the_loader_is_told_not_to_check_them(project):
    send(project, 30, None)
    project.cli(*PAIR)
    assert (project.lines("loaded.txt"), told(project)) == (["0", "1"], False)


def test_an_invalid_record_never_reaches_the_loader_and_its_value_is_not_shown(project):
    send(project, 30, "a private value", 40)
    said = project.cli(*PAIR, ok=False).stderr
    assert (
        """A record of the stream 'users' breaks the rule `type: ["integer", "null"]` in the """
        "column 'age'."
    ) in said
    assert "private value" not in said + elt_log(project)
    assert (project.lines("loaded.txt"), project.bookmarks()) == (["0"], {"users": 0})


@pytest.mark.parametrize("value", [True, False])
def test_setting_it_yourself_leaves_validation_to_the_loader(project, value):
    project.target["config"] = {"validate_records": value}
    send(project, "old")
    with project.save().started(*PAIR) as run:
        assert run.wait() == int(value)
    assert told(project) is value
    assert ("'target-files' failed" in output(project)) is value


@pytest.mark.parametrize(
    ("config", "default", "is_ours"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"stream_maps": {"users": {"age": None}}}, None, False),
        ({"flattening_enabled": True, "flattening_max_depth": 1}, None, False),
        ({"flattening_enabled": False}, None, True),
    ],
)
def test_a_loader_is_left_alone_if_its_settings_change_the_rules(project, config, default, is_ours):
    project.target["config"] = config
    project.target["settings"] = [{"name": "validate_records", "kind": "boolean", "value": default}]
    assert bool(rules_of(project)) == is_ours


@pytest.mark.parametrize(
    "code",
    [
        "def get_validator(self): return None",
        "validate_field_string_format = True",
        "fail_on_record_validation_exception = False",
        "def _validate_and_parse(self, record): return record",
        "validate_schema = False",
        "def setup(self): self.schema['properties']['age'] = {}",
        "def setup(self): self.schema['properties'].pop('age')",
    ],
)
def test_a_loader_with_rules_of_its_own_is_left_alone(project, code):
    set_code(project, with_in_sink(code))
    assert rules_of(project) is None


def test_a_loader_is_asked_once_and_a_run_says_once_that_it_is_left_alone(project):
    imports = project.root / "imports.txt"
    noting = f"print(*sys.argv[3:], file=open({str(imports)!r}, 'a'))\n"
    set_code(project, with_in_sink("validate_field_string_format = True") + noting)
    send(project, 30)
    first, second = (project.cli(*PAIR).stderr for _ in range(2))
    assert "left to validate its records, since Lines has its own `validate_field_string" in first
    assert "left to validate" not in second
    assert (imports.read_text().splitlines(), told(project)) == (["--about", "", ""], None)


def test_words_in_a_loader_decide_nothing_and_asking_it_writes_nothing(project):
    written = project.root / "set-up.txt"
    setup = f"def setup(self): open({str(written)!r}, 'w')  # See validate_records, stream_maps."
    set_code(project, with_in_sink(setup))
    assert rules_of(project)
    assert not written.exists()


def test_a_loader_whose_own_default_is_not_to_validate_is_left_alone(project):
    default = {"properties": {"validate_records": {"default": False}}}
    set_code(project, f"{LOADER}TargetLines.config_jsonschema = {default}\n")
    assert rules_of(project) is None


@pytest.mark.parametrize(
    ("schema", "record", "words"),
    [
        ({"required": ["id"]}, {}, "`required: [\"id\"]` in the column 'id'"),
        ({"additionalProperties": False}, {"ssn": 1}, "in the column 'ssn'"),
        (
            {"properties": {"a": {"properties": {"b": {"maxLength": 2}}}}},
            {"a": {"b": "private"}},
            "`maxLength: 2` in the column 'a.b'",
        ),
        (
            {"properties": {"a": {"additionalProperties": {"type": "null"}}}},
            {"a": {"private": 1}},
            "`type: \"null\"` in the column 'a'",
        ),
        ({"properties": {"a": {"$ref": "http://127.0.0.1:9/"}}}, {"a": 1}, "cannot be checked"),
        ({"properties": {"a": {"type": "text"}}}, {}, "not a valid JSON schema, at properties.a"),
    ],
)
def test_a_refusal_names_the_column_and_the_rule(schema, record, words):
    validator = RecordValidator("Draft202012Validator", follows_schema=False, adds_metadata=False)
    messages = [
        {"type": "SCHEMA", "stream": "s", "schema": {"properties": {}, **schema}},
        {"type": "RECORD", "stream": "s", "record": record},
    ]
    with pytest.raises(InvalidMessageError) as caught:
        list(validator.valid_part("".join(f"{json.dumps(m)}\n" for m in messages).encode()))
    assert words in str(caught.value)
    assert "private" not in str(caught.value)


def test_a_schema_that_refers_to_itself_for_ever_is_refused_wherever_the_stack_ends():
    looping = {"not": {"type": "null"}, "type": "integer", "allOf": [{"$ref": "#/properties/a"}]}
    schema = {"type": "SCHEMA", "stream": "s", "schema": {"properties": {"a": looping}}}
    record = {"type": "RECORD", "stream": "s", "record": {"a": 1}}
    block = f"{json.dumps(schema)}\n{json.dumps(record)}\n".encode()
    validator = RecordValidator("Draft202012Validator", follows_schema=False, adds_metadata=False)

    def check_below(frames):
        return check_below(frames - 1) if frames else list(validator.valid_part(block))

    for frames in range(12):
        with pytest.raises(InvalidMessageError, match="cannot be checked"):
            check_below(frames)


KINDS = ["null", "boolean", "integer", "number", "string", "array", "object"]
NAMES = ["a", "b", "c", "_sdc_deleted_at", "_sdc_sequence"]
WHOLE = [0, 1, -1, 3, 2**31, 2**53 + 1, 2**62 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**30]
NUMBERS = [*WHOLE, *map(Decimal, ["1.0", "0.1", "0.3", "1E+2", "3.0000000000000000001", "1E+400"])]
TEXTS = ["", "a", "abc", "abc\n", "é😀", "\ud800", "\u0661", "2024-13-45"]
SCALARS = [None, True, False, float("nan"), float("inf"), *NUMBERS, *TEXTS]
DRAFTS = [f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7)]


def any_value(dice, depth=0):
    if depth > 1 or dice.random() < 0.7:
        return dice.choice(SCALARS)
    items = {name: any_value(dice, depth + 1) for name in dice.sample(NAMES, dice.randint(0, 2))}
    return dice.choice([items, list(items.values())])


def any_schema(dice, depth=0):
    def inner():
        return any_schema(dice, depth + 1) if depth < 2 else {}

    choices = {
        "properties": lambda: {name: inner() for name in dice.sample(NAMES, 2)},
        "required": lambda: dice.sample(NAMES, 1),
        "enum": lambda: dice.sample([None, True, 1, Decimal("0.1"), *TEXTS], 3),
        "const": lambda: dice.choice(NUMBERS),
        "multipleOf": lambda: dice.choice([1, Decimal("0.1"), Decimal("1E-38")]),
        "pattern": lambda: dice.choice(["^abc$", r"^\d$"]),
        "format": lambda: dice.choice(["date-time", "uuid", "singer.decimal"]),
        "uniqueItems": lambda: True,
        "x-sql-datatype": lambda: "bigint",
        "$ref": lambda: "#/properties/a" if dice.random() < 0.3 else "#/$defs/text",
        "$schema": lambda: dice.choice(DRAFTS),
        "exclusiveMaximum": lambda: dice.choice([True, 1]),
        **dict.fromkeys(["minimum", "maximum"], lambda: dice.choice(NUMBERS)),
        **dict.fromkeys(["minLength", "maxLength", "maxItems"], lambda: dice.choice([0, 1, 2])),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()]),
    }
    keys = dice.sample([*choices, "minimum", "maximum"], dice.choice([0, 1, 1, 2]))
    schema = {key: choices[key]() for key in keys}
    if dice.random() < 0.7:
        schema["type"] = dice.choice([*KINDS, ["integer", "null"], dice.sample(KINDS, 4)])
    return dice.choice([True, False]) if dice.random() < 0.03 else schema


def any_stream(dice, name):
    columns = {column: any_schema(dice) for column in dice.sample(NAMES, 2)}
    top = dice.choice([{}] * 6 + [{"required": dice.sample(NAMES, 1)}, {"maxProperties": 7}])
    top |= dice.choice([{}, {}, {"additionalProperties": False}, {"$schema": dice.choice(DRAFTS)}])
    schema = {"properties": columns, "$defs": {"text": {"type": "string"}}, **top}
    yield {"type": "SCHEMA", "stream": name, "schema": schema, "key_properties": []}
    for _ in range(25):
        column = dice.choice([*columns, *columns, *NAMES[:3]])
        beside = dice.choice([{}] * 18 + [{"version": "1"}, {"time_extracted": 5}])
        yield {"type": "RECORD", "stream": name, "record": {column: any_value(dice)}, **beside}


def passes(validator, line):
    try:
        return b"".join(validator.valid_part(line)) == line
    except InvalidMessageError:
        return False


@pytest.mark.parametrize("release", [further("0.55.0b7"), "0.54.9", further("0.42.1")])
def test_the_same_messages_pass_as_in_the_real_sdk(project, tmp_path, release):
    project = project if release == "0.54.9" else with_sdk_loader(tmp_path, release)
    python = project.root / ".meltano/loaders/target-files/venv/bin/python"
    for adds_metadata in (False, True):
        dice = random.Random(f"{release} {adds_metadata}")
        project.target["config"] = config = {"add_record_metadata": adds_metadata}
        messages = [message for n in range(200) for message in any_stream(dice, f"s{n}")]
        lines = [f"{dump_json(message)}\n".encode() for message in messages]
        schemas = {each["stream"]: each["schema"] for each in messages if "schema" in each}
        command = [python, SUPPORT / "sdk_verdicts.py", json.dumps(config)]
        verdicts = subprocess.check_output(command, input=b"".join(lines)).split()
        validator, refused, seen = RecordValidator(**asdict(rules_of(project))), set(), []
        for message, line, verdict in zip(messages, lines, verdicts, strict=True):
            if message["stream"] not in refused:
                seen.append(passes(validator, line))
                assert seen[-1] == (verdict == b"1"), (schemas[message["stream"]], line)
                if message["type"] == "SCHEMA" and not seen[-1]:
                    refused.add(message["stream"])
        assert 0.2 < sum(seen) / len(seen) < 0.8
