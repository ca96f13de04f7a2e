"""A report for a bug tracker. Nothing that a file or a child wrote is read as markup."""

import itertools
import re
from collections.abc import Iterable

from distcompat.doctor.report import matrix, tables, triage
from distcompat.doctor.report.compare import Comparison
from distcompat.doctor.report.render import safe
from distcompat.doctor.report.verdict import Verdict

_MARKUP = re.compile(r"([\\`*_\[\]<>|&~#@$!])")


def of_a_report(verdict: Verdict, is_verbose: bool) -> str:
    report = verdict.report
    lines = [f"## distcompat doctor: {_cell(report.source)}", "", _cell(verdict)]
    weightiest_first = itertools.chain(*triage.sort(report).values())
    findings = (
        (f.severity, f.id, f.message, "yes" if f.repaired else "no", f"{fix} {own}")
        for cure, group in tables.by_cure(weightiest_first).items()
        for index, (f, own) in enumerate(group)
        for fix in ["As above." if index and cure else cure]
    )
    lines += _table("Findings", ("Severity", "Id", "What is wrong", "Repaired", "Fix"), findings)
    lines += _table("Stack", ("Component", "Version"), report.versions.items())
    lines += _table("Variables", ("Name", "Value"), report.variables.items())
    checks = ((check.name, check.status, check.detail) for check in report.checks)
    lines += _table("Checks", ("Check", "Result", "Detail"), checks)
    if sweep := report.sweep:
        for one in tables.sweep_series(sweep) if is_verbose else [tables.sweep_summary(sweep)]:
            lines += _table(*one)
    for title, marks in tables.matrices(report):
        rows = (
            (name, *(a if a == b else f"{a} → {b}" for a, b in zip(*sides, strict=True)))
            for name, sides in marks.items()
        )
        lines += _table(f"{title}, stock → with distcompat", ("", *matrix.COLUMNS), rows)
        lines += ["", matrix.LEGEND]
    lines += _table(*tables.timings(report))
    for name, traceback in report.tracebacks.items():
        lines += ["", f"### Stack of {_cell(name)}", ""]
        lines += [f"    {line}" for line in safe(traceback).split("\n")]
    return "\n".join(lines)


def of_a_comparison(comparison: Comparison) -> str:
    lines = [f"## {_cell(comparison.title)}", "", comparison.summary]
    for title, changes in comparison.sections().items():
        lines += _table(title, ("What", "Before", "Now"), (change[:3] for change in changes))
    return "\n".join(lines)


def _cell(text: object) -> str:
    return _MARKUP.sub(r"\\\1", " ".join(safe(str(text)).split()))


def _table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> list[str]:
    top, body = list(header), [f"| {' | '.join(map(_cell, row))} |" for row in rows]
    lines = ["", f"### {_cell(title)}", "", f"| {' | '.join(top)} |", "|---" * len(top) + "|"]
    return lines + body if body else []
