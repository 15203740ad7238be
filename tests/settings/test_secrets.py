import pytest

from meltano_dagster.masking.secrets import redact, secrets_in


@pytest.mark.parametrize(
    "name",
    [
        *("PGPASSWORD", "MYSQL_PWD", "DBT_ENV_SECRET_ANYTHING", "API_KEY_PROD", "GITHUB_TOKEN_2"),
        *("AZURE_STORAGE_CONNECTION_STRING", "clientSecret", "accessToken", "Authorization"),
    ],
)
def test_names_that_say_secret(name):
    assert list(secrets_in({name: "hunter22"}, whole=False)) == ["hunter22"]


@pytest.mark.parametrize(
    "name", ["PWD", "OLDPWD", "token_url", "password_file", "primary_keys", "bypass", "tokenizer"]
)
def test_names_that_do_not(name):
    assert list(secrets_in({name: "hunter22"}, whole=False)) == []


def test_a_list_or_a_number_may_be_a_secret_but_a_count_is_none():
    config = {"tokens": ["hunter22"], "api_token": 12345678, "max_tokens": 12345678}
    assert redact(config, whole=False) == {**config, "tokens": "*****", "api_token": "*****"}


def test_a_password_in_the_query_of_a_url():
    url = "postgresql://me@db/shop?sslmode=require&password=hunter%4022&sslpassword=hunter23"
    assert set(secrets_in(url, whole=False)) == {"hunter%4022", "hunter@22", "hunter23"}
    hidden = "postgresql://me@db/shop?sslmode=require&password=*****&sslpassword=*****"
    assert redact(url, whole=False) == hidden
