import pytest


def test_an_option_may_be_written_with_underscores(project):
    project.cli("--log_format=key_value", "el", "tap-shop", "target-files", "--state_id=my_id")

    assert project.bookmarks("my_id") == {"users": 3, "orders": 5}


@pytest.mark.parametrize(
    "entry",
    [
        {"settings": [{"name": "key", "sensitive": True}], "config": {"key": "hun$TER2"}},
        {"config": {"url": "postgresql://me:hun$TER2@db.test/shop"}},
        {"env": {"DB_PASSWORD": "hun$TER2"}},
    ],
)
def test_a_dollar_sign_in_a_secret_is_warned_of_without_showing_what_follows(project, entry):
    project.tap |= {**entry, "config": {**project.tap["config"], **entry.get("config", {})}}
    said = project.save().cli("run", "tap-shop", "target-files").stderr

    assert "refers to a variable, which is not set" in said
    assert "TER2" not in said
