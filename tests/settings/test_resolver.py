import pytest

OBJECT = {"settings": [{"name": "headers", "kind": "object"}]}


@pytest.mark.parametrize("empty_in", [0, 1])
def test_an_empty_mapping_in_a_parent_does_not_hide_metadata(resolve, empty_in):
    entries = [{"metadata": {"users": {"replication-key": "id"}}}] * 2
    entries[empty_in] = {"metadata": {}}
    assert resolve(*entries, {}).settings["_metadata"] == {"users": {"replication-key": "id"}}


def test_a_grandchild_gets_the_object_that_its_parent_gets(resolve):
    shell = {"TAP_0_HEADERS": '{"far": 1}'}
    child = {"config": {"headers": {"near": 2}}}
    assert resolve(OBJECT, child, shell=shell).config() == {"headers": {"near": 2}}
    assert resolve(OBJECT, child, {}, shell=shell).config() == {"headers": {"near": 2}}


def test_a_value_knows_its_line_and_its_parent(resolve, tmp_path):
    settings = resolve({"config": {"host": "db"}}, {}).settings
    source = settings.resolve(settings.definitions["host"]).source
    lines = (tmp_path / "meltano.yml").read_text().splitlines()
    assert (lines[source.location.line - 1].strip(), source.parent) == ("host: db", "tap-0")


def test_safe_config_hides_secrets_that_nothing_declares(resolve):
    config = {
        "api_key": "hunter22",
        "hosts": [{"name": "db", "password": "hunter22"}],
        "url": "postgres://me:hunter22@db/x",
        "primary_key": "customer_id",
    }
    resolved = resolve({"config": config})
    assert resolved.config() == config
    assert resolved.settings.config(safe=True) == {
        "api_key": "*****",
        "hosts": [{"name": "db", "password": "*****"}],
        "url": "postgres://me:*****@db/x",
        "primary_key": "customer_id",
    }
    assert "hunter22" not in str(resolved.settings.as_variables(safe=True))


def test_safe_extras_hide_a_secret_that_they_refer_to(resolve):
    entry = {"settings": [{"name": "pin", "sensitive": True}], "load_schema": "x_${TAP_0_PIN}"}
    settings = resolve(entry, shell={"TAP_0_PIN": "hunter22"}).settings
    assert settings["_load_schema"] == "x_hunter22"
    assert "hunter22" not in str(settings.as_variables(safe=True))


def test_safe_config_hides_a_secret_variable_that_a_value_refers_to(resolve):
    entry = {"config": {"header": "Bearer $SHOP_TOKEN", "list": ["$SHOP_TOKEN", "$REGION"]}}
    resolved = resolve(entry, shell={"SHOP_TOKEN": "hunter22", "REGION": "europe"})
    assert resolved.settings.config(safe=True) == {
        "header": "Bearer *****",
        "list": ["*****", "europe"],
    }
