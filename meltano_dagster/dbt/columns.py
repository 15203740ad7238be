"""The row counts, columns and column lineage of the models that dbt has just built.

dbt's adapter is only in the plugin's environment, so dbt itself asks the warehouse: it compiles a
template that logs what it finds.
"""

from __future__ import annotations

import glob
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import lineage
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import build_scope

from meltano_dagster.dbt.log import LogReader
from meltano_dagster.dbt.manifest import Node, is_microbatch, runnable_nodes, upstream_of
from meltano_dagster.dbt.project import lenient_text
from meltano_dagster.dbt.results import MANIFEST, read_artifact

# Each column's name and type.
Columns = Sequence[Sequence[str]]

_MARK = "meltano-dagster found "
# A template is one argument, which Linux limits to 128 KiB.
_NODES_PER_TEMPLATE = 500
_TEMPLATE = """
{%- for unique_id, counts, describes in QUESTIONS if execute %}
  {%- set node = graph.nodes.get(unique_id) or graph.sources[unique_id] %}
  {%- set found = {"unique_id": unique_id} %}
  {%- if describes %}
    {%- set relation = source(node.source_name, node.name) if node.resource_type == "source" else
        api.Relation.create(database=node.database, schema=node.schema, identifier=node.alias) %}
    {%- do found.update(columns=[]) %}
    {%- for column in adapter.get_columns_in_relation(relation) %}
      {%- do found.columns.append([column.name, column.data_type | string]) %}
    {%- endfor %}
  {%- endif %}
  {%- if counts %}
    {%- set answer = run_query("select count(*) from " ~ node.relation_name) %}
    {%- do found.update(row_count=answer[0][0] | int) %}
  {%- endif %}
  {%- do log(MARK ~ tojson(found), info=true) %}
{%- endfor %}
""".replace("MARK", json.dumps(_MARK))
_DIALECTS = {"sqlserver": "tsql", "synapse": "tsql", "glue": "spark"}


class MetadataQueries:
    """The queries for the metadata of some built nodes, and what the warehouse has answered."""

    def __init__(self, target: Path, built: Collection[str], wanted: Collection[str]) -> None:
        self._target, self._manifest = target, read_artifact(target / MANIFEST)
        self._nodes = runnable_nodes(self._manifest)
        self._built = [unique_id for unique_id in built if unique_id in self._nodes]
        self._wanted, self._log = wanted, LogReader(lambda _: None)
        self._found: dict[str, dict[str, Any]] = {}

    def templates(self) -> Iterator[str]:
        """The templates for dbt to compile. They count no view, which would run its query."""
        describes = "column_metadata" in self._wanted
        counted = {
            unique_id
            for unique_id in self._built
            if "row_count" in self._wanted
            and self._nodes[unique_id]["config"].get("materialized") != "view"
        }
        parents = upstream_of(self._nodes, *self._built)
        asked = dict.fromkeys([*self._built, *parents]) if describes else sorted(counted)
        questions = [[unique_id, unique_id in counted, describes] for unique_id in asked]
        for start in range(0, len(questions), _NODES_PER_TEMPLATE):
            some = json.dumps(questions[start : start + _NODES_PER_TEMPLATE], ensure_ascii=False)
            yield _TEMPLATE.replace("QUESTIONS", some)

    def read(self, block: bytes) -> str:
        """Keep the answers in a part of dbt's JSON log, and return the rest as text."""
        others = []
        for line in self._log.read(block).split("\n"):
            if line.startswith(_MARK):
                found = json.loads(line.removeprefix(_MARK))
                self._found[found.pop("unique_id")] = found
            else:
                others.append(line)
        return "\n".join(others)

    def row_count(self, unique_id: str) -> int | None:
        return self._found.get(unique_id, {}).get("row_count")

    def columns(self, unique_id: str) -> Columns:
        columns: Columns = self._found.get(unique_id, {}).get("columns", ())
        return columns

    def lineage(self, unique_id: str) -> dict[str, list[list[str]]] | None:
        """By column, each parent and its column that it comes from. None if there is no SQL.

        Raises:
            ValueError: sqlglot does not understand the SQL.
        """
        node, columns = self._nodes.get(unique_id, {}), self.columns(unique_id)
        if not (columns and node.get("language") == "sql" and (sql := self._compiled(node))):
            return None
        parents = [self._nodes[parent] for parent in upstream_of(self._nodes, unique_id)]
        tables = [(each, self.columns(each["unique_id"])) for each in (*parents, node)]
        adapter = self._manifest["metadata"].get("adapter_type") or ""
        dialect = _DIALECTS.get(adapter, adapter if sqlglot.Dialect.get(adapter) else None)
        try:
            origins = column_origins(sql, tables, dialect)
        except Exception as error:  # noqa: BLE001  (Odd SQL makes sqlglot raise anything.)
            raise ValueError(str(error).partition("\n")[0]) from None
        return {
            name: [
                [*each] for each in sorted(origins.get(name.lower(), ())) if each[0] != unique_id
            ]
            for name, _ in columns
        }

    def _compiled(self, node: Node) -> str | None:
        """A model's SQL. For a microbatch model that is only in the files of its batches."""
        if not is_microbatch(node):
            return node.get("compiled_code")
        path = self._target / "compiled" / node["package_name"] / node["original_file_path"]
        batches = path.with_suffix("").glob(f"{glob.escape(path.stem)}_[0-9]*.sql")
        return next(map(lenient_text, batches), None)


def column_origins(
    sql: str, tables: Sequence[tuple[Node, Columns]], dialect: str | None
) -> dict[str, set[tuple[str, str]]]:
    """For each column of a query, in lower case, the nodes and columns that it is made from."""
    query = sqlglot.parse_one(sql, dialect=dialect)
    # Warehouses differ in how they fold case, and no model has two columns that differ only so.
    for name in query.find_all(exp.Identifier):
        name.set("this", name.name.lower())
        name.set("quoted", True)
    # One plain name for each table, however many parts its own has.
    known = {f"table {number}": each for number, each in enumerate(tables)}
    by_parts = {_parts_of(node, dialect): name for name, (node, _) in known.items()}
    for table in list(query.find_all(exp.Table)):
        if stand_in := by_parts.get(tuple(part.name for part in table.parts)):
            alias = table.args.get("alias") or exp.TableAlias(this=_quoted(table.name))
            table.set("alias", alias)
            table.set("this", _quoted(stand_in))
            table.set("db", None)
            table.set("catalog", None)
    schema = sqlglot.MappingSchema(
        {
            name: {column.lower(): "unknown" for column, _ in columns}
            for name, (_, columns) in known.items()
            if columns
        },
        dialect=dialect,
        normalize=False,
    )
    query = qualify(query, dialect=dialect, schema=schema, validate_qualify_columns=False)
    if not isinstance(query, exp.Query):
        return {}
    scope, origins = build_scope(query), {}
    for column in filter("*".__ne__, query.named_selects):
        named = exp.Column(this=_quoted(column))
        root = lineage(named, query, schema, dialect=dialect, scope=scope, trim_selects=False)
        origins[column.lower()] = {
            _origin(*known[leaf.source.name], exp.to_column(leaf.name).name)
            for leaf in root.walk()
            if isinstance(leaf.source, exp.Table) and leaf.source.name in known
        }
    return origins


def _origin(node: Node, columns: Columns, column: str) -> tuple[str, str]:
    return node["unique_id"], next((name for name, _ in columns if name.lower() == column), column)


def _parts_of(node: Node, dialect: str | None) -> tuple[str, ...]:
    """The parts of a node's table name. A source of dbt-duckdb may be a file, and have none."""
    try:
        table = exp.to_table(node.get("relation_name") or "", dialect=dialect)
    except SqlglotError:
        return ()
    return tuple(part.name.lower() for part in table.parts)


def _quoted(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)
