from dataclasses import dataclass


@dataclass(frozen=True)
class Login:
    """Where a database is, and who may use it."""

    host: str
    port: int
    user: str
    password: str
    name: str
