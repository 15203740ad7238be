"""Streams with awkward keys. The first row of each has the note `lost`."""

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
MOMENT = {"type": "string", "format": "date-time"}


def stream(column, *values):
    """Each value is JSON text, so that a number keeps its digits."""
    rows = [
        f'{{"id": {value}, "note": "{"kept" if n else "lost"}"}}' for n, value in enumerate(values)
    ]
    return {"columns": {"id": column}, "rows": rows}


AWKWARD = {
    "integers": stream({"type": "integer"}, 0, -5, 9223372036854775807),
    # As a float, the first would be the second.
    "longs": stream({"type": "integer"}, 9007199254740993, 9007199254740992),
    "texts": stream(
        TEXT, '"a"', '"A"', '"o\'k %s :x"', '"007"', r'"Zo\u00eb"', r'"b\tc"', r'"d\\e"'
    ),
    "decimals": stream(NUMBER, "1.10", "1.2", "1e3", "0.1234567890123456789", "-7"),
    "uuids": stream(
        {"type": "string", "format": "uuid"},
        '"0F8FAD5B-D9CB-469F-A165-70867728950E"',
        '"7C9E6679-7425-40DE-944B-E07FC1F90AE7"',
        '"16fd2706-8baf-433b-82eb-8c7fada847da"',
    ),
    # In UTC, the first is the second's time on the clock.
    "moments": stream(
        MOMENT,
        '"2024-03-01T10:00:00+02:00"',
        '"2024-03-01T08:00:00+02:00"',
        '"2024-03-02T00:00:00.123456789Z"',
        '"2024-03-03T00:00:00.5-05:30"',
    ),
    "days": stream({"type": "string", "format": "date"}, '"2024-02-29"', '"2024-03-01"'),
    "pairs": {
        "columns": {"Shop Code": TEXT, "lineNumber": {"type": "integer"}, "at": MOMENT},
        "keys": ["Shop Code", "lineNumber", "at"],
        "rows": [
            {"Shop Code": shop, "lineNumber": line, "at": "2024-01-01T00:00:00Z", "note": note}
            for shop, line, note in [
                ("a", 1, "lost"),
                ("a", 2, ""),
                ("b", 1, ""),
                ("b", 1, "again"),
            ]
        ],
    },
    "events": {"keys": [], "rows": [{"id": 1, "note": "lost"}, {"id": 2}, {"id": 2}]},
}


def named(column, *values):
    return {"columns": {column: TEXT}, "keys": [column], "rows": [{column: v} for v in values]}


# These are only ever loaded soundly.
ODD = {
    "blanks": named(
        "id", "x", " a", "a ", "NULL", "\\N", 'q"o,te', "cr\r\nlf", "e\u0301", "\u00e9"
    ),
    "floats": stream(NUMBER, "0.3", "0.30000000000000004", "1e-7", "1.5e300", "-0.0", "1e23"),
    "flags": stream({"type": "boolean"}, "true", "false"),
    "mixed": stream({"type": ["number", "string"]}, "1.50", "2", "1e3"),
    "nanoseconds": stream(
        MOMENT,
        '"2024-01-01T00:00:00.9999995Z"',
        '"2024-01-02T00:00:00.0000025Z"',
        '"0001-01-01T00:00:00Z"',
        '"2024-01-05 10:00:00"',
    ),
    "order": named("select", "a", "b"),
    "Ünï Cödé": named("Größe €", "a", "b"),
}
