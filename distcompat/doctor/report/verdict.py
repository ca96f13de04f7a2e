"""The sentences that open a report: whether it has passed, and what was checked. Pure."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from distcompat.doctor.report import triage
from distcompat.doctor.report.model import DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.run.stages import Stage
from distcompat.errors import counted, listed
from distcompat.plan.verdicts import Status

_MOST_IDS = 4
_MEASURED = (Status.NATIVE, Status.REFUSED, Status.WRONG)


@dataclass(frozen=True)
class Verdict:
    """A report as ``--strict`` and ``--ignore`` judge it."""

    report: DoctorReport
    is_strict: bool = False
    ignored: Collection[str] = ()

    @property
    def has_passed(self) -> bool:
        return self.report.exit_code(self.is_strict, self.ignored) == 0

    def __str__(self) -> str:
        sentences = self._outcome(), self._ignored(), *self._scope(), self._silent()
        return " ".join(filter(None, sentences))

    def _outcome(self) -> str:
        counts = [
            f"{counted(len(found), severity)} ({_ids(found)})"
            for severity in (Severity.ERROR, Severity.WARNING)
            if (found := self.report.deciding(severity, self.ignored))
        ]
        word = "Passed" if self.has_passed else "Failed"
        if not self.has_passed and self.report.exit_code(False, self.ignored) == 0:
            word = "Failed under --strict"
        return f"{word} with {listed(counts)}." if counts else f"{word}."

    def _ignored(self) -> str:
        found = [finding for finding in self.report.findings if finding.id in self.ignored]
        return f"Ignored {_ids(found)}." if found else ""

    def _scope(self) -> Iterator[str]:
        report = self.report
        ran = {check.name: check for check in report.checks if check.status is not Outcome.SKIPPED}
        parts = [f"the {name}" for name in ("versions", "variables", "launch") if name in ran]
        backends = [
            f"{backend} on {device}"
            for backend, device, rows in report.verdicts()
            if any(row["status"] in _MEASURED for row in rows)
        ]
        if report.sweep:
            device = report.sweep.device
            if device == "xla" and Stage.DEVICE in ran:  # Only this tells a CPU from a TPU.
                device = ran[Stage.DEVICE].detail.partition(" on ")[2].partition(";")[0] or device
            backends = [f"{report.sweep.backend} on {device}"]
        if backends:
            met = ran.get(Stage.RENDEZVOUS)
            ranks = f", with {met.detail}" if met and met.detail else ""
            parts.append(f"the collectives of {listed(dict.fromkeys(backends))}{ranks}")
        elif "verify" in ran:
            parts.append("the calls that the job verified")
        if parts:
            yield f"Checked {listed(parts)}."
        if not backends and "verify" not in ran:
            yield "No collective was checked."

    def _silent(self) -> str:
        found = triage.sort(self.report)[triage.Section.SILENT]
        if not found:
            return ""
        left = sum(not finding.repaired for finding in found)
        if left == len(found):
            return "Mind the silent faults below."
        share = f"all but {left} of " if left else ""
        return f"Turn distcompat on to repair {share}the silent faults below."


def _ids(findings: list[Finding]) -> str:
    ids = list(dict.fromkeys(finding.id for finding in findings))
    more = f" and {len(ids) - _MOST_IDS} more" if len(ids) > _MOST_IDS else ""
    return ", ".join(ids[:_MOST_IDS]) + more
