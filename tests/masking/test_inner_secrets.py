"""Secrets inside values that nothing declares: each is `Zebra...Quokka`, and neither word shows."""

import base64
import json

import pytest

from meltano_dagster.masking.masker import Masker
from meltano_dagster.masking.secrets import redact, secrets_in
from tests.support.unruly import PAIR, elt_log, rewrite

PLAIN = "Zebra42Quokka"
BASIC = base64.b64encode(f"me:{PLAIN}".encode()).decode()
KEY = (
    "-----BEGIN PRIVATE KEY-----\nZebraMIIEvQIBADAN\nQuokkahkiG9w0BAQE\n-----END PRIVATE KEY-----\n"
)
# Each value, and its secret as a program that takes the value apart would print it.
HOLDERS = [
    (f"host=db user=me password={PLAIN} dbname=shop", PLAIN),
    ("host=db password='Zebra it\\'s Quokka' dbname=shop", "Zebra it's Quokka"),
    ("host = db password = Zebra;&Quokka", "Zebra;&Quokka"),
    ("Driver={ODBC Driver 18};Server=db;UID=me;PWD=Zebra &Quokka;", "Zebra &Quokka"),
    ("Server=db; Pwd={Zebra;}}Quokka}; Encrypt=yes", "Zebra;}Quokka"),
    (f"Password={PLAIN};Data Source=db", PLAIN),
    (f"jdbc:sqlserver://db:1433;user=me;password={PLAIN};encrypt=true", PLAIN),
    (f"jdbc:oracle:thin:me/{PLAIN}@db:1521:orcl", PLAIN),
    (f"me:{PLAIN}@tcp(db:3306)/shop", PLAIN),
    ("postgresql://me:Zebra/Quokka@db:5432/shop", "Zebra/Quokka"),
    ("postgresql://me:12/Zebra@x/Quokka@db/shop?user=a@b", "12/Zebra@x/Quokka"),
    (f"postgresql://me@server:{PLAIN}@db/shop", PLAIN),
    ("https://me:Zebra/Quokka@db/shop", "Zebra/Quokka"),
    ("https://db/shop/a.csv?sv=2024&sig=Zebra%2FQuokka%3D&sp=r", "Zebra/Quokka="),
    ("sv=2024&sr=db&sig=Zebra%2FQuokka", "Zebra/Quokka"),
    (f"https://db/a?X-Amz-Expires=60&X-Amz-Signature={PLAIN}", PLAIN),
    (f"https://db/maps?key={PLAIN}{PLAIN}", PLAIN * 2),
    ("AccountName=db;AccountKey=Zebra+Quokka==;EndpointSuffix=x", "Zebra+Quokka=="),
    ({"account_name": "db", "account_key": PLAIN}, PLAIN),
    (json.dumps({"project": "db", "private_key": KEY}), "QuokkahkiG9w0BAQE"),
    (json.dumps([{"auth": json.dumps({"host": "db", "password": PLAIN})}]), PLAIN),
    (str({"host": "db", "password": PLAIN}), PLAIN),
    ({"host": "db", "material": KEY.replace("\n", "\\n")}, "ZebraMIIEvQIBADAN"),
    ({"Host": "db", "Authorization": f"Bearer {PLAIN}"}, PLAIN),
    ({"Host": "db", "X-Custom": f"Bearer {PLAIN}"}, PLAIN),
    ({"Host": "db", "Authorization": f"Basic {BASIC}"}, PLAIN),
    ({"Host": "db", "Cookie": f"sessionid={PLAIN}; theme=dark"}, PLAIN),
    (["Host: db", "Authorization: Token ZebraQuokka"], "ZebraQuokka"),
    (f"Host: db\nX-Api-Key: {PLAIN}\n", PLAIN),
    ([{"name": "Host", "value": "db"}, {"name": "X-Api-Key", "value": PLAIN}], PLAIN),
    (f"--host db --password {PLAIN} --quiet", PLAIN),
    (["--host", "db", "--password", PLAIN], PLAIN),
    ([["Host", "db"], ["X-Api-Key", PLAIN]], PLAIN),
    (f"Host: db, X-Api-Key: {PLAIN}, Accept: json", PLAIN),
    (f"host=db,api-key={PLAIN},accept=json", PLAIN),
    ({"Host": "db", "Cookie": f"theme=dark; auth={PLAIN}"}, PLAIN),
    ({"Host": "db", "X-Custom": f"bearer {PLAIN}"}, PLAIN),
    *(({"host": "db", n: PLAIN}, PLAIN) for n in ("db_pw", "accesstoken", "private_key_content")),
    (f"DSN=db PWD={PLAIN}", PLAIN),
    (f"mssql:///?odbc_connect=Server%3Ddb%3BPWD%3D{PLAIN}%3BUID%3Dme", PLAIN),
    ("postgresql://me:Zebra, it's/Quokka@db/shop", "Zebra, it's/Quokka"),
    (f"me:{PLAIN}@account/db?warehouse=loads", PLAIN),
    (f"https://hooks.slack.com/services/T0/db/{PLAIN}", PLAIN),
    (f"[db]\naws_secret_access_key = {PLAIN}", PLAIN),
    (json.dumps(json.dumps({"host": "db", "password": PLAIN})), PLAIN),
]


def assert_hidden(text):
    assert "Zebra" not in text
    assert "Quokka" not in text


@pytest.mark.parametrize(("value", "secret"), HOLDERS)
def test_the_secret_inside_is_hidden_and_the_rest_stays(value, secret):
    masker = Masker(secrets_in({"option": value}, whole=False))
    assert masker.mask(f"<{secret}>") == "<*****>"
    for shown in (masker.mask(json.dumps(value)), json.dumps(redact(value, whole=False))):
        assert_hidden(shown)
        assert "db" in shown


@pytest.mark.parametrize(
    "value",
    [
        "https://example.com:8443/users/@me?email=a@example.com&key=name",
        "git+https://example.com/tap.git@v1.2",
        "git+ssh://git@example.com:org/tap.git@v1.2",
        "postgresql://db:5432/shop?user=me@server",
        "http://[::1]:8080/a@b",
        "select * from a join b on a.token = b.token_id",
        "host=db password= dbname=shop",
        "PWD=/home/shop make",
        "Server=db;Persist Password=False",
        "Basic information",
        "git+https://example.com:8443/tap.git@v1.2",
        "github:org/tap@feature/x",
        '"public"."users"',
        ["password", "created_at", "--no-password", "--verbose"],
        '{"primary_key": "customer_id", "price": 1.10}',
        {"stream_maps": {"users": {"password": "__NULL__"}}, "stream_maps.a.token": "md5(token)"},
        {"key": "customer_id", "signature": "kind regards", "sort_key": "updated_at"},
    ],
)
def test_what_holds_no_secret_is_left_as_it_is(value):
    assert list(secrets_in(value, whole=False)) == []
    assert redact(value, whole=False) == value


def test_a_token_that_a_plugin_got_by_itself_is_masked_in_a_header_or_a_signed_url():
    line = (
        f"GET https://db/a?sig={PLAIN} with Authorization: Bearer {PLAIN}; a Bearer authentication"
    )
    shown = "GET https://db/a?sig=***** with Authorization: Bearer *****; a Bearer authentication"
    assert Masker().mask(line) == shown


def test_none_reaches_the_console_the_log_or_config_print(project):
    project.tap["config"].update({f"option_{n}": value for n, (value, _) in enumerate(HOLDERS)})
    project.write("parts.json", json.dumps([secret for _, secret in HOLDERS]))
    rewrite(project, "tap", "say('\\n'.join([json.dumps(config), *json.load(open('parts.json'))]))")
    assert project.save().cli(*PAIR).stderr.count("*****") >= 2 * len(HOLDERS)
    assert elt_log(project).count("*****") >= 2 * len(HOLDERS)
    for command in (PAIR, ("config", "print", "tap-shop"), ("config", "list", "tap-shop")):
        result = project.cli(*command)
        assert_hidden(result.stdout + result.stderr + elt_log(project))


def test_an_undeclared_setting_is_secret_by_its_name(project):
    names = ("pat", "salt", "hash_seed", "sas", "dsn", "bearer", "webhook_url")
    project.tap["config"].update({name: f"Zebra{n}Quokka" for n, name in enumerate(names)})
    project.tap["config"].update(path="in/the/open", odbc="DSN=warehouse;UID=me", basalt="granite")
    rewrite(project, "tap", "say(json.dumps(config))")
    for command in (PAIR, ("config", "print", "tap-shop")):
        result = project.save().cli(*command)
        shown = result.stdout + result.stderr
        assert_hidden(shown + elt_log(project))
        assert all(text in shown for text in ("in/the/open", "DSN=warehouse", "granite"))
