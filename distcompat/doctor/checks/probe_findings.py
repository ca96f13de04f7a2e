"""From the probe's result to findings. Pure."""

from typing import Any

from distcompat.doctor.report.model import DoctorReport, Finding, Severity
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.plan.cells import Cell
from distcompat.plan.verdicts import Status, Verdict

TURN_ON = "Add `import distcompat.auto`, or set DISTCOMPAT=1."


def judge_capabilities(report: DoctorReport, probe: dict[str, Any]) -> set[str]:
    """Returns the ids of the known faults that the probe has cleared."""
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
            report.add(_gaps(name, repaired, is_repaired=True))
        if broken := [row for row, verdict in judged if verdict.is_broken and not row["fallbacks"]]:
            report.add(_gaps(name, broken, is_repaired=False))
    return cleared


def _gaps(backend: str, rows: list[dict[str, Any]], is_repaired: bool) -> Finding:
    wrong = sum(row["status"] == "wrong" for row in rows)
    counted = f"{len(rows)} kinds of call are refused, unsafe or wrong ({wrong} silently)"
    if is_repaired:
        return Finding("backend-gaps", Severity.WARNING, f"{backend}: {counted}.", TURN_ON, True)
    names = ", ".join(dict.fromkeys(row["collective"] for row in rows))
    return Finding(
        "backend-gaps-unrepaired",
        Severity.ERROR if wrong else Severity.WARNING,
        f"{backend}: {counted} and have no fallback, in {names}. With distcompat they raise.",
        "Avoid those calls, or make them on a group of another backend.",
    )
