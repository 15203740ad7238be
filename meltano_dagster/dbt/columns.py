"""The row counts, columns and column lineage of the models that dbt has just built.

dbt's adapter is only in the plugin's environment, so dbt itself asks the warehouse: it compiles a
template that logs what it finds.
"""

from __future__ import annotations

import glob
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import sqlglot
from msgspec.structs import replace
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import lineage
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import build_scope

from meltano_dagster.dbt import commands
from meltano_dagster.dbt.log import LogReader
from meltano_dagster.dbt.manifest import Node, is_microbatch, runnable_nodes, upstream_of
from meltano_dagster.dbt.project import lenient_text
from meltano_dagster.dbt.results import MANIFEST, read_artifact
from meltano_dagster.errors import PluginFailedError, Problem
from meltano_dagster.processes.guard import Command
from meltano_dagster.runtime.events import DbtNodeEnded

if TYPE_CHECKING:
    from meltano_dagster.dbt.invocation import Dbt

# Each column's name and type.
Columns = Sequence[Sequence[str]]
# A node's unique ID, whether to count its rows, and whether to list its columns.
_Question = tuple[str, bool, bool]

_JSON_LOG = {"log_format": "json", "log_level": "info", "quiet": "false", "write_json": "false"}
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


def described(
    dbt: Dbt, command: Command, target: Path, nodes: Sequence[DbtNodeEnded]
) -> list[DbtNodeEnded]:
    """The nodes that a command has run, with what the annotations ask of those that it built."""
    manifest = read_artifact(target / MANIFEST)
    known = runnable_nodes(manifest)
    built = [node.unique_id for node in nodes if node.was_built and node.unique_id in known]
    questions = _questions(known, built, dbt.resolved.plugin.annotations.include_metadata)
    row_counts, columns = _ask(dbt, command, target, questions)
    adapter = manifest.get("metadata", {}).get("adapter_type") or ""

    def with_answers(node: DbtNodeEnded) -> DbtNodeEnded:
        name = node.unique_id
        node = replace(node, row_count=row_counts.get(name), columns=columns.get(name, ()))
        sql = _compiled_sql(known[name], target) if node.columns else None
        if not sql:
            return node
        tables = [
            (known[each], columns.get(each, ())) for each in (*upstream_of(known, name), name)
        ]
        dialect = _DIALECTS.get(adapter, adapter if sqlglot.Dialect.get(adapter) else None)
        try:
            origins = column_origins(sql, tables, dialect)
        except Exception as error:  # noqa: BLE001  (Odd SQL makes sqlglot raise anything.)
            cause = str(error).partition("\n")[0]
            dbt.context.warn(Problem(f"{name} has no column lineage: {cause}", code="dbt-metadata"))
            return node
        parents = {
            column: [[*each] for each in sorted(origins.get(column.lower(), ())) if each[0] != name]
            for column, _ in columns[name]
        }
        return replace(node, lineage=parents)

    return [with_answers(node) if node.was_built else node for node in nodes]


def _questions(
    nodes: Mapping[str, Node], built: Sequence[str], wanted: Collection[str]
) -> list[_Question]:
    """What to ask. No view is counted, since that would run its query."""
    tables = {name for name in built if nodes[name]["config"].get("materialized") != "view"}
    counted = tables if "row_count" in wanted else set()
    if "column_metadata" not in wanted:
        return [(name, True, False) for name in sorted(counted)]
    asked = dict.fromkeys([*built, *upstream_of(nodes, *built)])
    return [(name, name in counted, True) for name in asked]


def _ask(
    dbt: Dbt, command: Command, target: Path, questions: Sequence[_Question]
) -> tuple[dict[str, int | None], dict[str, Columns]]:
    """The row counts and the columns that the warehouse gives, by unique ID."""
    row_counts: dict[str, int | None] = {}
    columns: dict[str, Columns] = {}
    log = LogReader(lambda _: None)

    def read(block: bytes) -> str:
        others = []
        for line in log.read(block).split("\n"):
            if line.startswith(_MARK):
                found = json.loads(line.removeprefix(_MARK))
                row_counts[found["unique_id"]] = found.get("row_count")
                columns[found["unique_id"]] = found.get("columns", ())
            else:
                others.append(line)
        return "\n".join(others)

    options = commands.as_words(commands.project_flags(command.argv[1:]))
    quiet = replace(dbt, context=dbt.context.quiet())
    try:
        for start in range(0, len(questions), _NODES_PER_TEMPLATE):
            some = json.dumps(questions[start : start + _NODES_PER_TEMPLATE], ensure_ascii=False)
            arguments = ["compile", *options, "--inline", _TEMPLATE.replace("QUESTIONS", some)]
            quiet.execute(
                dbt.direct(arguments, None, target_path=target, **_JSON_LOG), target, read
            )
    except PluginFailedError as error:
        message = f"Some models' metadata could not be fetched. {error}"
        dbt.context.warn(Problem(message, code="dbt-metadata"))
    return row_counts, columns


def _compiled_sql(node: Node, target: Path) -> str | None:
    """A model's SQL. For a microbatch model that is only in the files of its batches."""
    if node.get("language") != "sql":
        return None
    if not is_microbatch(node):
        return node.get("compiled_code")
    path = target / "compiled" / node["package_name"] / node["original_file_path"]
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
