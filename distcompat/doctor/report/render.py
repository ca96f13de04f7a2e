"""A report for a terminal or a batch log."""

import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

from distcompat.doctor.report import matrix, tables, triage
from distcompat.doctor.report.compare import Comparison
from distcompat.doctor.report.model import DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.report.triage import Section
from distcompat.doctor.report.verdict import Verdict
from distcompat.errors import listed
from distcompat.plan import gaps

WIDTH, HEIGHT = 80, 40

_COLOURS = {
    **dict.fromkeys((Severity.ERROR, Outcome.FAILED, "NO", "BAD", "worse", "Failed"), "31"),
    **dict.fromkeys((Severity.WARNING, Outcome.SKIPPED, "??"), "33"),
    **dict.fromkeys((Outcome.PASSED, "fix", "Passed"), "32"),
    Severity.INFO: "36",
}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Replace control characters, since a file or a child may have written terminal escapes."""
    return _CONTROL.sub(lambda found: " " if found[0] == "\t" else "?", text)


def wrapped(text: str, first: str = "  ", rest: str = "    ") -> list[str]:
    indents = {"initial_indent": first, "subsequent_indent": rest}
    return textwrap.wrap(safe(text), WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


class Brevity(IntEnum):
    """What is left out to fit a screen. Each level also leaves out what those before it do."""

    NOTHING = auto()
    FOLDED = auto()
    """The findings that are only counted, and the detail of the tables."""
    CHECKS = auto()
    """A line for each check."""
    TABLE = auto()
    """The sweep's table."""
    LINE_BREAKS = auto()
    """The line breaks between a finding's id, its message and its cure."""
    BACKGROUND = auto()
    """All but the first sentence of a known fault's symptom."""
    OLD_SYMPTOMS = auto()
    """All but the ids of the repaired faults that every release of the backend has."""
    WORKAROUNDS = auto()
    """What to do without distcompat about a fault that it repairs."""
    SYMPTOMS = auto()
    """All but the ids of the other faults that it repairs."""


@dataclass(frozen=True)
class Text:
    colour: bool
    is_verbose: bool = False
    is_strict: bool = False
    ignored: Collection[str] = ()

    def of_a_report(self, report: DoctorReport) -> str:
        """Return a report as text. Without ``--verbose``, it is cut to fit a screen."""
        if self.is_verbose:
            return "\n".join(self._report(report, Brevity.NOTHING))
        return _fitting(self._report(report, brevity) for brevity in list(Brevity)[1:])

    def of_a_comparison(self, comparison: Comparison) -> str:
        limits = [None] if self.is_verbose else [None, 12, 8, 5, 3, 1]
        return _fitting(self._comparison(comparison, most) for most in limits)

    def _report(self, report: DoctorReport, brevity: Brevity) -> list[str]:
        verdict, sections = Verdict(report, self.is_strict, self.ignored), triage.sort(report)
        first, *rest = wrapped(str(verdict), "", "")
        word = re.split(r"\W", first)[0]
        lines = [self._paint(word) + first.removeprefix(word), *rest]
        said: set[str] = set()
        for section in _order(verdict):
            if self.is_verbose or section not in triage.FOLDED:
                body: list[str] = []
                for cure, group in tables.by_cure(sections[section]).items():
                    is_said = cure in said and all(one.repaired for one, _ in group)
                    body += self._group("" if is_said else cure, group, brevity)
                    said.add(cure)
                lines += self._section(section, body)
        if not self.is_verbose and (counts := triage.folded(report)):
            lines += ["", *wrapped(f"--verbose also shows {counts}.", "", "")]
        return [*lines, *self._evidence(report, brevity)]

    def _evidence(self, report: DoctorReport, brevity: Brevity) -> Iterator[str]:
        ids = {finding.id for finding in report.findings}
        for name, traceback in report.tracebacks.items():
            frames = (line for frame in traceback.split("\n") for line in wrapped(frame))
            yield from self._section(f"Stack of {name}", frames)
        if self.is_verbose or "long-tail" in ids:
            yield from self._table(tables.timings(report))
        if report.sweep and self.is_verbose:
            for table in tables.sweep_series(report.sweep):
                yield from self._table(table)
        elif report.sweep and brevity < Brevity.TABLE:
            yield from self._table(tables.sweep_summary(report.sweep))
        if self.is_verbose:
            yield from self._gaps(report)
            yield from self._matrices(report)
        elif "backend-gaps" not in ids:  # A job's own report has verdicts, and no such finding.
            yield from self._gaps(report, gaps.SILENT)
        yield from self._section(
            f"distcompat doctor: {report.source}", self._facts(report, brevity)
        )

    def _facts(self, report: DoctorReport, brevity: Brevity) -> Iterator[str]:
        versions = ", ".join(f"{name}\xa0{version}" for name, version in report.versions.items())
        yield from (line.replace("\xa0", " ") for line in wrapped(versions, "  ", "  "))
        if self.is_verbose:
            variables = " ".join(f"{name}={value}" for name, value in report.variables.items())
            yield from wrapped(variables, "  ", "  ")
        # Where ranks have stuck or crashed, the checks show how far they came.
        has_room = brevity < Brevity.CHECKS or report.tracebacks
        for check in report.checks if has_room else tables.joined(report.checks):
            text = ": ".join(filter(None, [check.name, check.detail]))
            yield from self._marked(check.status, text)

    def _comparison(self, comparison: Comparison, most: int | None) -> list[str]:
        """Show every regression, and at most ``most`` other changes in each section."""
        lines = [comparison.summary, *wrapped(comparison.title, "")]
        for title, changes in comparison.sections().items():
            worse = [change for change in changes if change.is_regression]
            others = [change for change in changes if not change.is_regression]
            body = [
                line
                for what, before, now, is_worse in worse + others[:most]
                for line in self._marked("worse" if is_worse else "", f"{what}: {before} -> {now}")
            ]
            if hidden := len(others) - len(others[:most]):
                body += self._marked("", f"and {hidden} more (--verbose)")
            lines += self._section(title, body or self._marked("", "no change"))
        return lines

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

    def _gaps(self, report: DoctorReport, only: str = "") -> Iterator[str]:
        for backend, device, verdicts in report.verdicts():
            found = [f"{what}: {calls}" for what, calls in gaps.summary(verdicts) if only in what]
            body = (line for text in found for line in wrapped(text))
            yield from self._section(f"Gaps of {backend} on {device}", body)

    def _matrices(self, report: DoctorReport) -> Iterator[str]:
        for title, table in tables.matrices(report):
            head = "".join(f"{name:4}" for name in matrix.COLUMNS)
            body = [f"{'':24}{'stock':29}with distcompat", f"{'':24}{head} {head}"]
            for name, sides in table.items():
                marks = ("".join(self._paint(mark, 4) for mark in side) for side in sides)
                body.append(f" {safe(name)[:22]:23}{' '.join(marks)}")
            yield from self._section(title, [*body, *wrapped(matrix.LEGEND, "  ", "  ")])

    def _group(
        self, cure: str, group: list[tuple[Finding, str]], brevity: Brevity
    ) -> Iterator[str]:
        """Show the findings that share a cure, each with its own workaround."""
        is_shared = len(group) > 1
        named = [one for one, _ in group if is_shared and _is_only_named(one, brevity)]
        for one, workaround in group:
            advice = [f"Fix: {cure}"] if cure and not is_shared else []
            if brevity < Brevity.WORKAROUNDS or not one.is_routine:
                advice.append(workaround)
            if one not in named:
                yield from self._finding(one, advice, brevity)
        if named:
            ids = listed(one.id for one in named)
            yield from wrapped(f"distcompat repairs {ids} (`distcompat explain ID`).")
        if cure and is_shared:
            yield from wrapped(f"Fix for these: {cure}")

    def _finding(self, one: Finding, advice: list[str], brevity: Brevity) -> Iterator[str]:
        heading, paragraphs = _heading(one, self.ignored), [one.message, *advice]
        if one.severity is not Severity.ERROR:  # An error is never cut to save room.
            if brevity >= Brevity.BACKGROUND:
                paragraphs[0] = triage.first_sentence(one)
            if brevity >= Brevity.LINE_BREAKS:
                heading, paragraphs = f"{heading}: {' '.join(paragraphs)}", []
        first, *rest = wrapped(heading)
        yield first.replace(one.severity, self._paint(one.severity), 1)
        yield from rest
        yield from (line for text in paragraphs for line in wrapped(text, "    "))


def _is_only_named(finding: Finding, brevity: Brevity) -> bool:
    least = Brevity.OLD_SYMPTOMS if triage.is_in_every_release(finding) else Brevity.SYMPTOMS
    return brevity >= least and finding.is_routine


def _order(verdict: Verdict) -> list[Section]:
    """Put the warnings next to the errors if they fail the run, or if it found no device."""
    lacks_a_device = any(finding.id == "no-device" for finding in verdict.report.findings)
    if verdict.is_strict or lacks_a_device:
        return list(dict.fromkeys([Section.ERRORS, Section.WARNINGS, *Section]))
    return list(Section)


def _heading(finding: Finding, ignored: Collection[str]) -> str:
    states = []
    if finding.repaired:
        states.append("distcompat repairs it")
    elif finding.link:
        states.append("not repaired")
    if finding.id in ignored:
        states.append("ignored")
    heading = f"{finding.severity} {' '.join(finding.id.split())[:44]}"
    return f"{heading} ({', '.join(states)})" if states else heading


def _fitting(drafts: Iterable[list[str]]) -> str:
    """Take the first draft that fits a screen, or else the last, which is the shortest."""
    drafts = list(drafts)
    return "\n".join(next((lines for lines in drafts if len(lines) <= HEIGHT), drafts[-1]))
