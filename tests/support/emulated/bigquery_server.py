"""bqemulator, without the extensions of DuckDB that it would download."""

from . import loopback


def main():
    loopback.confine()
    loopback.end_with_the_tests()
    loopback.confine_duckdb()

    from bqemulator.config import Settings
    from bqemulator.server import run_forever
    from bqemulator.storage.engine import DuckDBEngine

    DuckDBEngine._load_spatial = lambda _: None
    rest_port, grpc_port = loopback.PORTS
    settings = Settings(
        rest_host=loopback.HOST,
        rest_port=rest_port,
        grpc_host=loopback.HOST,
        grpc_port=grpc_port,
        enable_format_extensions=False,
        metrics_enabled=False,
        log_level="warning",
    )
    run_forever(settings)


main()
