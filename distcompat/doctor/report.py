"""The doctor's report, and its JSON form."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from distcompat.doctor.sweep.table import Sweep
from distcompat.environment.saved_report import SCHEMA
from distcompat.plan.cells import Name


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


@dataclass(frozen=True)
class Check:
    name: str
    status: Outcome
    detail: str = ""


@dataclass(frozen=True)
class Timing:
    """Means in milliseconds."""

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
    """As ``distcompat.capabilities().to_dict()`` gives them."""
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    tracebacks: dict[str, str] = field(default_factory=dict)
    """Where the ranks that stuck or crashed were, by their names. In JSON: "stacks"."""
    sweep: Sweep | None = None

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            if not any((f.id, f.message) == (finding.id, finding.message) for f in self.findings):
                self.findings.append(finding)
        self.findings.sort(key=lambda finding: list(Severity).index(finding.severity))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)

    def exit_code(self, strict: bool) -> int:
        return int(bool(self.count(Severity.ERROR) or (strict and self.count(Severity.WARNING))))

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        data["stacks"] = data.pop("tracebacks")
        if self.sweep is None:
            del data["sweep"]
        facts = {name: data.pop(name) for name in ("source", "versions", "variables")}
        return {"schema": SCHEMA, "facts": facts, **data}

    def verdicts(self) -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
        """For each backend: its name, its device type and its verdicts."""
        for backend in (backend for group in self.capabilities for backend in group["backends"]):
            yield backend["backend"], backend["device"], backend["verdicts"]
