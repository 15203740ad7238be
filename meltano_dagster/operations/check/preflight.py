"""Running every check."""

from __future__ import annotations

from meltano_dagster.operations.check.catalogs import check_catalogs
from meltano_dagster.operations.check.dbt_sources import check_dbt_sources
from meltano_dagster.operations.check.findings import LEVELS, Finding
from meltano_dagster.operations.check.plugins import PluginCheck
from meltano_dagster.operations.check.references import check_references
from meltano_dagster.operations.check.written_secrets import check_written_secrets
from meltano_dagster.runtime.context import RunContext


def check_project(context: RunContext, *, discover: bool = True) -> list[Finding]:
    """Check the project in the active environment. Errors come first, in the order of the files."""
    project = context.workspace.project
    plugins = PluginCheck(context.workspace)
    findings = [
        *(Finding("warning", "project", problem) for problem in project.warnings),
        *check_references(project),
        *check_written_secrets(project),
        *plugins.findings(),
    ]
    findings += check_catalogs(context, plugins.obstacles, discover=discover)
    findings += check_dbt_sources(context)
    # Of a dollar sign in a password, one finding says enough.
    in_secrets = {f.problem.location for f in findings if f.code == "dollar-in-secret"}
    kept = {
        finding.problem: finding
        for finding in sorted(findings, key=lambda each: LEVELS.index(each.level), reverse=True)
        if not (_is_unset_variable(finding) and finding.problem.location in in_secrets)
    }
    return sorted(kept.values(), key=_place)


def _is_unset_variable(finding: Finding) -> bool:
    return (finding.level, finding.code) == ("warning", "unset-variable")


def _place(finding: Finding) -> tuple[int, bool, str, int]:
    location = finding.problem.location
    path, line = (str(location.path), location.line or 0) if location else ("", 0)
    return LEVELS.index(finding.level), location is None, path, line
