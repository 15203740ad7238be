"""Nothing stalls on large or odd output, and memory stays flat."""

import json
import re
import zlib

import pytest

from tests.support.project import wait_until
from tests.support.unruly import MAPPED, PAIR, elt_log, noted, output, rewrite

CHECKSUM = """
import zlib
total = 0
while block := os.read(0, 2**16):
    total = zlib.crc32(block, total)
Path("checksum").write_text(str(total))
"""


@pytest.mark.parametrize(
    "head", ['"type": "RECORD", "stream": "users"', '"stream":"users","type":"RECORD"']
)
def test_a_60_mb_record_arrives_unchanged(project, head):
    parts = f'{{{head}, "record": {{"price": 1.10, "text": "'.encode(), b'"}}\r\n'
    project.add_mappings(mask={"users": {}})
    rewrite(project, "tap", f"sys.stdout.buffer.write((b'x' * 60_000_000).join({parts!r}))")
    rewrite(project, "mapper", "os.execvp('cat', ['cat'])")
    rewrite(project, "target", CHECKSUM)
    assert re.search(r"users +1\n", project.cli(*MAPPED, timeout=60).stderr)
    assert project.lines("checksum") == [str(zlib.crc32((b"x" * 60_000_000).join(parts)))]


def test_a_catalog_of_several_mb_on_one_line_is_read(project):
    columns = {"id": "integer", **{f"column_{n}_{'x' * 200}": "string" for n in range(100)}}
    project.source({f"table{n}": {"rows": 0, "columns": columns} for n in range(200)}, last=2)
    project.cli(*PAIR, timeout=60)
    assert project.bookmarks() == {"last": 2}


@pytest.mark.parametrize("end", ["\\n", ""], ids=["lines", "one line"])
def test_a_flood_of_stderr_from_both_ends_is_all_logged(project, end):
    for role in ("tap", "target"):
        rewrite(project, role, f"say(('~' * 99 + '{end}') * 50_000); {role}(config)")
    assert project.cli(*PAIR, timeout=60).stderr.count("~") == 2 * 99 * 50_000
    assert elt_log(project).count("~") == 2 * 99 * 50_000
    assert project.bookmarks() == {"users": 3, "orders": 5}


def test_bytes_that_are_not_utf8_pass_as_data_and_are_replaced_in_logs(project):
    line = b'{"stream": "users", "type": "RECORD", "record": {"name": "Jos\xe9"}}\n'
    rewrite(project, "tap", f"os.write(2, b'caf\\xe9\\n'); os.write(1, {line!r})")
    rewrite(project, "target", f"os.write(1, b'\\xff\\xfe!\\n')\n{CHECKSUM}")
    stderr = project.cli(*PAIR).stderr
    assert "caf\ufffd\n" in stderr
    assert "\ufffd\ufffd!\n" in stderr
    assert re.search(r"users +1\n", stderr)
    assert project.lines("checksum") == [str(zlib.crc32(line))]


def _growth(project, first, last):
    """The bytes that the runner gains between two of the tap's notes."""
    sizes = []
    with project.started(*PAIR) as run:
        for number in (first, last):
            sizes.append(noted(project, f"sent {number}").parent().memory_info().rss)
            project.write(f"measured {number}", "")
        assert run.wait(60) == 0
    return sizes[1] - sizes[0]


def test_memory_is_flat_however_much_a_slow_loader_is_sent(project):
    line = json.dumps({"type": "RECORD", "stream": "users", "record": {"text": "x" * 950}}) + "\n"
    tap = f"""
    for number in range(1, 301):
        sys.stdout.write({line!r} * 1000)
        state(users=number)
        if number in (10, 300):
            note(f"sent {{number}}")
            wait_for(f"measured {{number}}")
    """
    rewrite(project, "tap", tap)
    rewrite(project, "target", "while sys.stdin.buffer.read(2**20): time.sleep(0.005)")
    assert _growth(project, 10, 300) < 20 * 2**20
    assert "300,000" in output(project)


def test_a_tap_reads_on_while_a_quick_loader_writes_a_batch(project):
    line = json.dumps({"type": "RECORD", "stream": "users", "record": {"text": "x" * 950}}) + "\n"
    tap = (
        f"for _ in range(206): sys.stdout.write({line!r} * 1000)\nsys.stdout.flush(); note('sent')"
    )
    target = """
    for _ in range(200): sys.stdin.buffer.read(len(LINE) * 1000)
    wait_for("go")
    Path("rest").write_text(str(len(sys.stdin.buffer.readlines())))
    """
    rewrite(project, "tap", tap)
    rewrite(project, "target", target.replace("LINE", repr(line)))
    with project.started(*PAIR) as run:
        wait_until((project.root / "pids/sent").exists, 60)
        project.write("go", "")
        assert run.wait(60) == 0
    assert project.lines("rest") == ["6000"]


def test_memory_is_flat_however_often_a_tap_changes_its_schema(project):
    tap = """
    columns = {f"column_{n}": {"type": ["string", "null"]} for n in range(20)}
    for number in range(1, 10_001):
        properties = {"id": {"type": "integer"}, **columns, f"side_{number % 2}": {}}
        message = {"type": "SCHEMA", "stream": "users", "schema": {"properties": properties}}
        print(json.dumps({**message, "key_properties": ["id"]}), flush=True)
        if number in (500, 10_000):
            note(f"sent {number}")
            wait_for(f"measured {number}")
    """
    rewrite(project, "tap", tap)
    rewrite(project, "target", "sys.stdin.buffer.read()")
    assert _growth(project, 500, 10_000) < 20 * 2**20
