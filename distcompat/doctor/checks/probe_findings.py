"""Turning the probe's result into findings. Pure."""

from typing import Any

from distcompat.doctor.report.model import DoctorReport, Finding, Severity
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.plan import gaps
from distcompat.plan.cells import Cell
from distcompat.plan.verdicts import Status, Verdict

TURN_ON = "Add `import distcompat.auto`, or set DISTCOMPAT=1."

Row = dict[str, Any]
"""A verdict, as a report holds it."""


def judge_capabilities(report: DoctorReport, probe: dict[str, Any]) -> set[str]:
    """Add the probe's verdicts and findings to a report.

    Return the ids of the known faults that the probe has cleared.
    """
    report.capabilities = [probe["capabilities"]]
    for text in probe["warnings"]:
        report.add(Finding("probe-warning", Severity.WARNING, text, "Report it, with --markdown."))
    if failure := probe.get("failed"):
        fix = "Report it, with --markdown. Until then, only the catalogue's faults are repaired."
        report.add(Finding("probe-failed", Severity.ERROR, failure, fix))
    cleared = set()
    for backend in probe["capabilities"]["backends"]:
        name, rows = backend["backend"], backend["verdicts"]
        verdicts = {
            Cell.of(*(row[part] for part in Cell._fields)): Verdict(Status(row["status"]))
            for row in rows
        }
        cleared |= catalogue.cleared(verdicts, Situation(name, backend["device"], report.versions))
        judged = list(zip(rows, verdicts.values(), strict=True))
        if repaired := [row for row, verdict in judged if verdict.is_gap and row["fallbacks"]]:
            report.add(_repaired(name, repaired, rows))
        if broken := [row for row, verdict in judged if verdict.is_broken and not row["fallbacks"]]:
            report.add(_unrepaired(name, broken))
    return cleared


def _repaired(backend: str, rows: list[Row], verdicts: list[Row]) -> Finding:
    if wrong := [row for row in rows if row["status"] == Status.WRONG]:
        message = f"{backend}: the probe found wrong values among {gaps.named(wrong, verdicts)}."
        return Finding("backend-gaps", Severity.WARNING, message, TURN_ON, repaired=True)
    message = f"{backend}: these calls are refused or unsafe: {gaps.named(rows, verdicts)}."
    return Finding("backend-gaps", Severity.INFO, message, TURN_ON, repaired=True)


def _unrepaired(backend: str, rows: list[Row]) -> Finding:
    wrong = sum(row["status"] == Status.WRONG for row in rows)
    names = ", ".join(dict.fromkeys(row["collective"] for row in rows))
    return Finding(
        "backend-gaps-unrepaired",
        Severity.ERROR if wrong else Severity.INFO,
        f"{backend}: {len(rows)} kinds of call are refused or wrong ({wrong} silently) and have no "
        f"fallback, in {names}. With distcompat they raise.",
        "Avoid those calls, or make them on a group of another backend.",
    )
