"""A report for a terminal or a batch log."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distcompat.doctor.report import gaps, matrix, tables
from distcompat.doctor.report.compare import Comparison
from distcompat.doctor.report.model import DoctorReport, Finding, Outcome, Severity
from distcompat.environment.components import Component
from distcompat.faults import catalogue
from distcompat.faults.fault import Fault, Span

WIDTH = 80

_COLOURS = {
    **dict.fromkeys((Severity.ERROR, Outcome.FAILED, "NO", "BAD", "worse"), "31"),
    **dict.fromkeys((Severity.WARNING, Outcome.SKIPPED, "??"), "33"),
    **dict.fromkeys((Outcome.PASSED, "fix"), "32"),
    Severity.INFO: "36",
}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """A file or a child may have put a terminal's escapes in it."""
    return _CONTROL.sub(lambda found: " " if found[0] == "\t" else "?", text)


def wrapped(text: str, first: str = "  ", rest: str = "    ") -> list[str]:
    indents = {"initial_indent": first, "subsequent_indent": rest}
    return textwrap.wrap(safe(text), WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Text:
    colour: bool
    is_verbose: bool = False

    def of_a_report(self, report: DoctorReport) -> str:
        versions = ", ".join(f"{name}\xa0{version}" for name, version in report.versions.items())
        lines = wrapped(f"distcompat doctor: {report.source}", "")
        lines += [line.replace("\xa0", " ") for line in wrapped(versions, "  ", "  ")]
        variables = " ".join(f"{name}={value}" for name, value in report.variables.items())
        lines += wrapped(variables, "  ", "  ")
        lines += self._section("Checks", self._checks(report))
        if sweep := report.sweep:
            brief = [tables.sweep_summary(sweep)]
            for table in tables.sweep_series(sweep) if self.is_verbose else brief:
                lines += self._table(table)
        lines += self._matrices(report) if self.is_verbose else self._gaps(report)
        if self.is_verbose or any(finding.id == "long-tail" for finding in report.findings):
            lines += self._table(tables.timings(report))
        lines += self._section("Findings", self._findings(report))
        for name, traceback in report.tracebacks.items():
            frames = (line for frame in traceback.split("\n") for line in wrapped(frame))
            lines += self._section(f"Stack of {name}", frames)
        return "\n".join([*lines, "", *wrapped(tables.summary(report), "", "")])

    def of_a_comparison(self, comparison: Comparison) -> str:
        lines = wrapped(comparison.title, "")
        for title, changes in comparison.sections().items():
            body = [
                line
                for what, before, now, is_worse in changes
                for line in self._marked("worse" if is_worse else "", f"{what}: {before} -> {now}")
            ]
            lines += self._section(title, body or self._marked("", "no change"))
        return "\n".join([*lines, "", comparison.summary])

    def _paint(self, word: str, width: int = 0) -> str:
        code = _COLOURS.get(word) if self.colour else None
        return (f"\x1b[{code}m{word}\x1b[0m" if code else str(word)) + " " * (width - len(word))

    def _section(self, title: str, lines: Iterable[str]) -> list[str]:
        body, heading = [line.rstrip() for line in lines], wrapped(title, "", "")
        if self.colour:
            heading = [f"\x1b[1m{line}\x1b[0m" for line in heading]
        return ["", *heading, *body] if body else []

    def _marked(self, mark: str, text: str) -> list[str]:
        first, *rest = wrapped(text, " " * 10, " " * 12) or [""]
        return [f"  {self._paint(mark, 8)}{first.strip()}", *rest]

    def _table(self, table: tables.Table) -> list[str]:
        rows = [
            [" ".join(safe(word).split()) for word in row] for row in (table.header, *table.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        align = [
            str.ljust if name in ("collective", "host") else str.rjust for name in table.header
        ]
        body = ("  " + "  ".join(map(lambda a, w, n: a(w, n), align, row, widths)) for row in rows)
        return self._section(table.title, body if table.rows else ())

    def _checks(self, report: DoctorReport) -> Iterator[str]:
        for check in report.checks:
            yield from self._marked(
                check.status, ": ".join(filter(None, [check.name, check.detail]))
            )

    def _gaps(self, report: DoctorReport) -> Iterator[str]:
        for backend, device, verdicts in report.verdicts():
            found = [f"{outcome}: {calls}" for outcome, calls in gaps.summary(verdicts)]
            body = (line for text in found or ["none"] for line in wrapped(text))
            yield from self._section(f"Gaps of {backend} on {device}", body)

    def _matrices(self, report: DoctorReport) -> Iterator[str]:
        for title, table in tables.matrices(report):
            head = "".join(f"{name:4}" for name in matrix.COLUMNS)
            body = [f"{'':24}{'stock':29}with distcompat", f"{'':24}{head} {head}"]
            for name, sides in table.items():
                marks = ("".join(self._paint(mark, 4) for mark in side) for side in sides)
                body.append(f" {safe(name)[:22]:23}{' '.join(marks)}")
            yield from self._section(title, [*body, *wrapped(matrix.LEGEND, "  ", "  ")])

    def _findings(self, report: DoctorReport) -> Iterator[str]:
        # Beside the probe's gaps, a known fault that is repaired needs only its id. So does one
        # that every user of this torch has, and that only a program with some feature meets.
        is_brief = bool(report.capabilities) and not self.is_verbose
        of_torch = [one for one in report.findings if is_brief and _is_in_every_such_torch(one)]
        notes = [one for one in report.findings if one.repaired and one.severity is Severity.INFO]
        others = (
            one for one in report.findings if one not in of_torch + (notes if is_brief else [])
        )
        for cure, group in tables.by_cure(others).items():
            known = [one.id for one, _ in group if is_brief and one.repaired and one.link]
            for one, own_cure in group:
                if one.id not in known:
                    yield from self._finding(one)
                    yield from wrapped(own_cure, "    ")
            yield from self._ids("known faults that distcompat repairs", known)
            yield from wrapped(cure, "  Fix: " if len(group) == 1 else "  Fix for these: ", "    ")
        yield from self._ids("known faults of this torch, not repaired", [f.id for f in of_torch])

    def _ids(self, title: str, ids: list[str]) -> Iterator[str]:
        if ids:
            yield f"  {self._paint(Severity.WARNING)} {title} (`distcompat explain ID`)"
            yield from wrapped(", ".join(ids), "    ")

    def _finding(self, one: Finding) -> Iterator[str]:
        repair = "distcompat repairs it" if one.repaired else "not repaired"
        state = "" if one.severity is Severity.INFO else f" ({repair})"
        yield f"  {self._paint(one.severity)} {' '.join(safe(one.id).split())[:44]}{state}"
        yield from wrapped(one.message, "    ")


def _is_in_every_such_torch(one: Finding) -> bool:
    fault = catalogue.BY_ID.get(one.id)
    if fault is None or fault.backends or one.repaired or one.severity is not Severity.WARNING:
        return False
    parts = {span.component if isinstance(span, Span) else None for span in fault.versions}
    return parts == {Component.TORCH}


def explanation(fault: Fault, line: int | None = None) -> str:
    does = "repairs it: add `import distcompat.auto`." if fault.is_repaired else "cannot repair it."
    rows = {
        "Cause": fault.symptom,
        "Affected": fault.affected,
        "distcompat": does,
        "Cure": fault.cure,
        "Evidence": str(fault.evidence),
    }
    lines = [fault.id + (f" (first on line {line})" if line else "")]
    lines += [
        row for title, text in rows.items() for row in wrapped(text, f"  {title:12}", " " * 14)
    ]
    return "\n".join([*lines, f"  {fault.link}"])
