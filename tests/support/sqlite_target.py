"""A SQL target on the real Singer SDK. It stands for Snowflake's, and all that take that path."""

from decimal import Decimal

import sqlalchemy as sa
from singer_sdk.sql import SQLConnector, SQLSink, SQLTarget


class Connector(SQLConnector):
    def get_sqlalchemy_url(self, config):
        return f"sqlite:///{config['file']}"


class Sink(SQLSink):
    connector_class = Connector
    schema_name = None

    def generate_insert_statement(self, full_table_name, schema):
        return super().generate_insert_statement(full_table_name, schema).prefix_with("OR REPLACE")

    def conform_record(self, record):
        conformed = super().conform_record(record)
        return {k: float(v) if isinstance(v, Decimal) else v for k, v in conformed.items()}

    def process_batch(self, context):
        super().process_batch(context)
        if self.config.get("hard_delete") and "_sdc_deleted_at" in self.schema["properties"]:
            with self.connector._connect() as connection, connection.begin():
                sql = f"DELETE FROM {self.full_table_name} WHERE _sdc_deleted_at IS NOT NULL"
                connection.execute(sa.text(sql))


class Target(SQLTarget):
    name = "target-own"
    default_sink_class = Sink
    max_parallelism = 1


Target.cli()
