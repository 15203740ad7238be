"""What a driver's error is turned into."""

import duckdb
import pytest

from meltano_dagster.databases.in_plugin.requests import reason_of


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("SELECT email::int FROM users", "ConversionException"),
        ("INSERT INTO users FROM users", "ConstraintException"),
        ("FROM absent", "Catalog Error: Table with name absent does not exist!"),
    ],
)
def test_it_says_what_is_wrong_and_quotes_no_value(sql, reason):
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE users (email text UNIQUE)")
        connection.execute("INSERT INTO users VALUES ('ann@example.com')")
        with pytest.raises(duckdb.Error) as caught:
            connection.execute(sql)
    assert reason_of(caught.value) == f"the look failed: {reason}"
