"""A backfill's window never has the loader delete the rows of other windows."""

import pytest

from meltano_dagster.errors import ConfigurationError
from tests.support.loading import load
from tests.support.unruly import MAPPED, PAIR, rewrite

WINDOW = {"since": "2024-03-01", "until": "2024-03-02"}


@pytest.mark.parametrize(
    ("words", "window", "kinds"),
    [
        (PAIR, None, ["RECORD", "ACTIVATE_VERSION"]),
        (PAIR, WINDOW, ["RECORD"]),
        (PAIR, {}, ["RECORD"]),
        (MAPPED, WINDOW, ["RECORD"]),
    ],
)
def test_only_a_window_holds_back_activate_version(project, words, window, kinds):
    project.add_mappings(mask={"users": {}})
    activation = {"type": "ACTIVATE_VERSION", "stream": "users", "version": 1}
    rewrite(project, "tap", f"record(1); emit({activation!r})")
    body = "Path('kinds').write_text(''.join(json.loads(l)['type'] + '\\n' for l in sys.stdin))"
    rewrite(project, "target", body)
    load(project, words, window=window)
    assert project.lines("kinds") == kinds


def test_a_window_refuses_a_loader_that_overwrites(project):
    project.target["config"]["load_method"] = "overwrite"
    with pytest.raises(ConfigurationError, match="replace all the others"):
        load(project.save(), PAIR, window=WINDOW)
    assert project.tap_calls() == []
    load(project, PAIR)
