import pytest

from meltano_dagster.project.misspellings import SettingNames
from meltano_dagster.project.project import MeltanoProject

DECLARED = ["host", "start_date", "min_batch_size", "ssh_tunnel.username", "headers", "api_url"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("hots", "host"),
        ("startDate", "start_date"),
        ("start-date", "start_date"),
        ("strat_date", "start_date"),
        ("ssh_tunel.username", "ssh_tunnel"),
        ("ssh_tunnel.usernme", "ssh_tunnel.username"),
        ("stream_map.users.email", "stream_maps"),
        ("flatening_enabeld", "flattening_enabled"),
        *[(name, None) for name in DECLARED],
        ("host2", None),
        ("port", None),
        ("end_date", None),
        ("max_batch_size", None),
        ("ssh_tunnel.port", None),
        ("headers.hots", None),
        ("api_key", None),
    ],
)
def test_only_a_slip_is_a_near_miss(project, written, meant):
    project.tap["settings"] = [{"name": name} for name in DECLARED]
    miss = SettingNames(MeltanoProject(project.save().root).plugin("tap-shop")).near_miss(written)
    assert (miss and miss[1]) == meant
