"""The doctor's report, and its JSON form."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from distcompat.doctor.sweep.table import Sweep
from distcompat.environment.saved_report import SCHEMA
from distcompat.environment.secrets import clean
from distcompat.plan.cells import Name

_MEASURED_GAPS = ("backend-gaps", "wrong-values")


class Severity(Name):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Outcome(Name):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    fix: str
    repaired: bool = False
    """Whether distcompat repairs it."""
    link: str = ""

    @property
    def is_routine(self) -> bool:
        """Whether distcompat repairs it, and a healthy host with the same releases has it too."""
        is_in_the_catalogue = bool(self.link)
        return self.repaired and (is_in_the_catalogue or self.id in _MEASURED_GAPS)


@dataclass(frozen=True)
class Check:
    name: str
    status: Outcome
    detail: str = ""


@dataclass(frozen=True)
class Timing:
    """One rank's mean times, in milliseconds."""

    rank: int
    host: str
    all_reduce: float
    permute: float | None
    pause: float
    """How late the rank woke from a short sleep, which the other ranks cannot affect."""


@dataclass
class DoctorReport:
    source: str
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    capabilities: list[dict[str, Any]] = field(default_factory=list)
    """The probe's verdicts, as ``distcompat.capabilities().to_dict()`` gives them."""
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    tracebacks: dict[str, str] = field(default_factory=dict)
    """Where the ranks that stuck or crashed were, by their names. In JSON: "stacks"."""
    sweep: Sweep | None = None
    subgroup_sweep: Sweep | None = None
    """On XLA, the same calls with groups. Its ranks are those of one group."""

    def add(self, *findings: Finding) -> None:
        """Add the findings that the report does not have yet, and keep errors first."""
        for finding in findings:
            if not any((f.id, f.message) == (finding.id, finding.message) for f in self.findings):
                self.findings.append(finding)
        self.findings.sort(key=lambda finding: list(Severity).index(finding.severity))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)

    def deciding(self, severity: Severity, ignored: Collection[str]) -> list[Finding]:
        """List the findings of a severity that may decide the exit code."""
        return [
            finding
            for finding in self.findings
            if finding.severity is severity and finding.id not in ignored
            if severity is Severity.ERROR or not finding.is_routine
        ]

    def exit_code(self, strict: bool, ignored: Collection[str] = ()) -> int:
        failing = [Severity.ERROR, Severity.WARNING] if strict else [Severity.ERROR]
        return int(any(self.deciding(severity, ignored) for severity in failing))

    def remove_secrets(self, known: Collection[str]) -> None:
        """Take secrets out of all quoted text, since a rank's error may hold anything."""
        cleaned = functools.cache(functools.partial(clean, known=known))
        self.source = cleaned(self.source)
        self.variables = {name: clean(value) for name, value in self.variables.items()}
        self.findings = [
            replace(one, message=cleaned(one.message), fix=clean(one.fix)) for one in self.findings
        ]
        self.checks = [replace(check, detail=cleaned(check.detail)) for check in self.checks]
        self.tracebacks = {name: cleaned(text) for name, text in self.tracebacks.items()}
        for row in (row for _, _, rows in self.verdicts() for row in rows):
            row["detail"] = cleaned(row["detail"])
        for sweep in filter(None, (self.sweep, self.subgroup_sweep)):
            sweep.rows[:] = [replace(row, refused=cleaned(row.refused)) for row in sweep.rows]

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        data["stacks"] = data.pop("tracebacks")
        for name in ("sweep", "subgroup_sweep"):
            if data[name] is None:
                del data[name]
        facts = {name: data.pop(name) for name in ("source", "versions", "variables")}
        return {"schema": SCHEMA, "facts": facts, **data}

    def verdicts(self) -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
        """Yield each backend's name, its device type and its verdicts."""
        for backend in (backend for group in self.capabilities for backend in group["backends"]):
            yield backend["backend"], backend["device"], backend["verdicts"]
