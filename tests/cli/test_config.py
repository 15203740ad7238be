import json
import stat

import pytest


@pytest.fixture
def shop(project):
    project.tap["settings"] = [
        {"name": "port", "kind": "integer", "value": 80},
        {"name": "password", "sensitive": True},
    ]
    return project.save()


def printed(project, *options):
    return json.loads(project.cli("config", "--unsafe", "print", "tap-shop", *options).stdout)


@pytest.mark.parametrize(
    ("name_first", "command_first"),
    [
        ("tap-shop", "print tap-shop"),
        ("--format env tap-shop", "print tap-shop --format=env"),
        ("--extras tap-shop", "print --extras tap-shop"),
        ("--plugin-type extractor tap-shop list", "list tap-shop --plugin-type=extractor"),
    ],
)
def test_both_orders_of_arguments(shop, name_first, command_first):
    one, other = (shop.cli("config", *words.split()) for words in (name_first, command_first))
    assert one.stdout == other.stdout != ""


def test_a_secret_goes_to_a_private_file_and_is_shown_only_on_request(shop):
    shop.write(".env", "# Mine.\nOTHER=1\n").chmod(0o644)
    results = [
        shop.cli("config", "tap-shop", "set", "password", "--from-file", "-", input="hunter22\n"),
        shop.cli("config", "tap-shop", "list"),
        shop.cli("config", "tap-shop", "list", env={"TAP_SHOP_PASSWORD": "shadowing"}),
        shop.cli("config", "tap-shop", "--format=env"),
    ]
    assert not any("hunter22" in result.stdout + result.stderr for result in results)
    assert shop.lines(".env") == ["# Mine.", "OTHER=1", "TAP_SHOP_PASSWORD='hunter22'"]
    assert stat.S_IMODE((shop.root / ".env").stat().st_mode) == 0o600
    assert "hunter22" in shop.cli("config", "--unsafe", "tap-shop", "list").stdout


def test_list_gives_the_source_and_what_it_shadows(shop):
    shop.write(".env", "\nTAP_SHOP_PORT=81\n")
    assert shop.cli("config", "list", "tap-shop", "--filter", "port").stdout.splitlines() == [
        f"port [env: TAP_SHOP_PORT] current value: 81 (from TAP_SHOP_PORT in {shop.root}/.env:2)",
        "    shadows 80 (from the default)",
    ]


def test_interactive_asks_again_after_a_misfit_and_keeps_what_is_skipped(shop):
    result = shop.cli("config", "tap-shop", "set", "--interactive", input="x\n81\nhunter22\n\n\n")
    assert "must be a whole number" in result.stderr
    assert printed(shop) == {**shop.tap["config"], "port": 81, "password": "hunter22"}
    assert "hunter22" not in (shop.root / "meltano.yml").read_text()


def test_interactive_asks_for_one_new_setting(shop):
    shop.cli("config", "set", "tap-shop", "region", "--interactive", input="north\n")
    assert printed(shop)["region"] == "north"


@pytest.mark.parametrize("value", ["-xh9", "-5", "--flag", "-"])
def test_a_value_may_look_like_an_option(shop, value):
    shop.cli("config", "set", "tap-shop", "password", value)
    assert printed(shop)["password"] == value


def test_a_file_is_found_from_the_given_folder(shop):
    shop.write("sub/port.txt", "\ufeff81\r\n")
    shop.cli("--cwd", "sub", "config", "set", "tap-shop", "port", "--from-file", "port.txt")
    assert printed(shop)["port"] == 81


@pytest.mark.parametrize(
    ("words", "env", "warning"),
    [
        ("set tap-shop prot 81", {}, "Did you mean 'port'?"),
        ("unset tap-shop prot", {}, "Did you mean 'port'?"),
        ("set tap-shop port 81", {"TAP_SHOP_PORT": "82"}, "TAP_SHOP_PORT in the environment"),
    ],
)
def test_an_edit_that_may_not_do_what_was_meant(shop, words, env, warning):
    assert warning in shop.cli("config", *words.split(), env=env).stderr


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("me", "Setting value set via multiple environment variables"),
        ("you", "Conflicting values for setting found in"),
    ],
)
def test_two_variables_of_one_setting_are_named(project, second, message):
    project.tap["settings"] = [{"name": "account", "aliases": ["login", "user"]}]
    env = {"TAP_SHOP_LOGIN": "me", "TAP_SHOP_USER": second}
    result = project.save().cli("config", "tap-shop", env=env, ok=False)
    assert f"{message}: ['TAP_SHOP_LOGIN', 'TAP_SHOP_USER']" in result.stderr


def test_the_projects_own_settings_as_variables(project):
    lines = project.cli("config", "--format=env", "meltano").stdout.splitlines()
    assert f"MELTANO_DATABASE_URI='sqlite:///{project.root}/.meltano/meltano.db'" in lines


def test_a_mapping_is_shown_by_its_name(project):
    project.add_mappings(hide={"users": {"email": None}})
    config = json.loads(project.cli("config", "print", "hide").stdout)
    assert config == {"stream_maps": {"users": {"email": None}}}


def test_a_mapping_is_shown_as_its_mapper_gets_it_less_its_secrets(project):
    project.add_mappings(hide={"public.users": {"email": "md5('${HASH_SECRET}' + email)"}})
    for options, salt in (([], "*****"), (["--unsafe"], "hunter22")):
        shown = project.cli("config", "print", "hide", *options, env={"HASH_SECRET": "hunter22"})
        maps = json.loads(shown.stdout)["stream_maps"]
        assert maps == {"public.users": {"email": f"md5('{salt}' + email)"}}


def test_a_read_only_project_keeps_its_files(shop):
    before = shop.save(project_readonly=True).lines("meltano.yml")
    shop.cli("config", "set", "tap-shop", "password", "hunter22")
    for words in (
        "config set tap-shop --store=dotenv port 81",
        "config unset tap-shop source",
        "config set meltano elt.buffer_size 1",
        "job add j --tasks tool",
        "schedule add s --job j --interval @daily",
    ):
        assert "read-only" in shop.cli(*words.split(), ok=False).stderr
    assert (shop.lines("meltano.yml"), shop.lines(".env")) == (before, [])
    assert printed(shop)["password"] == "hunter22"


def test_a_secret_that_nothing_declares_stays_out_of_the_projects_file(shop):
    shop.tap["settings"].append({"name": "headers", "kind": "object"})
    shop.save()
    values = {
        "api_key": "hunter22",
        "url": "postgresql://me:hunter23@db/shop",
        "headers": {"Authorization": "Bearer hunter24", "Accept": "text/csv"},
    }
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value)
        shop.cli("config", "set", "tap-shop", name, text)
    in_dev = ("--environment=dev", "config")
    shop.cli(*in_dev, "set", "tap-shop", "api_key", "hunter25")

    written = (shop.root / "meltano.yml").read_text()
    assert "hunter" not in written + shop.cli("config", "list", "tap-shop").stdout
    assert "text/csv" in written
    assert values.items() <= printed(shop).items()
    assert "hunter25" in shop.cli(*in_dev, "print", "--unsafe", "tap-shop").stdout
    shop.cli("config", "unset", "tap-shop", "api_key")
    shop.cli("config", "unset", "tap-shop", "headers")
    assert [line.partition("=")[0] for line in shop.lines(".env")] == [
        "SECRET_TAP_SHOP_URL",
        "SECRET_DEV_TAP_SHOP_API_KEY",
    ]


def test_a_dollar_sign_in_a_password_is_no_reference(shop):
    values = {"api_key": "x9$Q7z", "auth_token": "Bearer $TOKEN", "max_tokens": "4096"}
    for name, value in values.items():
        shop.cli("config", "set", "tap-shop", name, value)
    assert shop.lines(".env") == ["SECRET_TAP_SHOP_API_KEY='x9$Q7z'"]
    assert printed(shop)["api_key"] == "x9$Q7z"
