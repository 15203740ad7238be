import base64
import json
import os
import random

import pytest
from sqlalchemy import URL

from meltano_dagster.masking.escapes import colours_only, plain
from meltano_dagster.masking.masker import Masker
from meltano_dagster.processes.pipes import TextOutlet

SECRET = "p@ss w/ord+&é"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_password_in_a_basic_authorization_header_is_masked(user):
    header = base64.b64encode(f"{user}:{SECRET}".encode()).decode()
    before, after = Masker([SECRET]).mask(header).split("*****")
    assert len(before) <= 6
    assert len(after.rstrip("=")) <= 1


@pytest.mark.parametrize(
    "spelling",
    [
        URL.create("x", "u", SECRET).render_as_string(False).removeprefix("x://u:")[:-1],
        "p%40ss%20w%2ford%2b%26%c3%a9",
        "p@ss w/ord+\\u0026é",
        "p@ss w/ord+&amp;é",
    ],
)
def test_spellings_of_other_libraries_and_languages_are_masked(spelling):
    assert Masker([SECRET]).mask(f"<{spelling}>") == "<*****>"


def test_each_line_of_a_key_inside_a_json_secret_is_masked():
    key = "-----BEGIN KEY-----\nMIIEvQIBADANBgkq\nhkiG9w0BAQEFAASC\n"
    masker = Masker([json.dumps({"type": "service_account", "private_key": key})])
    assert masker.mask("service_account hkiG9w0BAQEFAASC") == "service_account *****"


def test_a_short_secret_is_masked_only_where_it_stands_alone():
    assert Masker(["12", ""]).mask("pin=12 at 12:00, row 512") == "pin=***** at 12:00, row 512"


@pytest.mark.parametrize(
    ("secret", "text", "shown"),
    [
        ("postgres", "run target-postgres as postgres", "run target-postgres as *****"),
        ("postgres", "dev:tap-a-to-target-postgres", "dev:tap-a-to-target-postgres"),
        ("target-postgres", "is target-postgres", "is *****"),
        ("postgres-42", "target-postgres-42", "target-*****"),
    ],
)
def test_a_secret_stays_only_where_it_is_a_part_of_a_public_name(secret, text, shown):
    assert Masker([secret], public=["target-postgres", "dev"]).mask(text) == shown


def test_a_secret_that_appears_during_a_run_is_masked_from_then_on():
    masker, tokens = Masker(), []
    masker.follow(lambda: tokens)
    assert masker.mask("got rotated-1") == "got rotated-1"
    tokens.append("rotated-1")
    assert masker.mask("got rotated-1") == "got *****"


def test_values_are_masked_as_keys_and_as_numbers():
    masked = Masker(["123456", "token"]).mask_values({"token": [123456, 7, True]})
    assert masked == {"*****": ["*****", 7, True]}


@pytest.mark.parametrize("seed", range(30))
def test_no_boundary_of_a_write_or_a_flush_changes_what_is_shown(seed):
    dice = random.Random(seed)
    masker = Masker([SECRET, "hunter2", "hunter2-and-more"])
    words = [SECRET, "hunter2", "hunter2-and-more", "hunt", "\n", "db://me:stranger@host/"]
    text = " ".join(dice.choices(words, k=30))
    shown, data = [], text.encode()
    outlet = TextOutlet(masker, shown.append)
    while data:
        size = dice.randint(1, 9)
        data = data[os.write(outlet.writer, data[:size]) :]
        outlet.read()
        if not data.startswith(b"/"):  # A prompt may end with a colon, so that is not held back.
            outlet.flush()
    outlet.finish()
    outlet.close()
    assert "".join(shown) == masker.mask(text)


def test_escape_sequences_are_removed_whole():
    text = "\x1b]8;;link\x1b\\a\x1b[2K\x1b(B\x1b[1;31mé\x00\x9b\r\n\t"
    assert plain(text) == "aé\n\t"
    assert colours_only(text) == "a\x1b[1;31mé\n\t"


def test_a_great_many_secrets_are_masked_as_a_few_are():
    secrets = [SECRET, "12", "postgres", "hunter2", "hunter2-and-more"]
    others = [f"unused-{number}" for number in range(2000)]
    few, many = (Masker(each, public=["target-postgres"]) for each in (secrets, secrets + others))
    dice = random.Random(1)
    for _ in range(200):
        text = "".join(dice.choices([*secrets, "target-", "hunt", " ", "1", "é"], k=8))
        assert (many.mask(text), many.safe_length(text)) == (few.mask(text), few.safe_length(text))
    assert many.mask("a unused-1999 b") == "a ***** b"
