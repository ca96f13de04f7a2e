"""Adding the findings on versions and variables to a report, whatever its source."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from distcompat.doctor.checks import privacy, variable_findings, version_findings
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.environment import backend_string
from distcompat.environment.likely_backends import likely_backends
from distcompat.faults import catalogue
from distcompat.faults.traits import family, traits_of


def backends_of(versions: Mapping[str, str], asked: str | None) -> dict[str, str]:
    """Return the device type of each backend that is asked for, or else of each likely one."""
    if not asked:
        return likely_backends(versions)
    likely = likely_backends(versions)
    return {
        name: device or traits_of(name).device or likely.get(name, "cpu")
        for device, name in backend_string.parse(asked)
    }


def judge_versions(
    report: DoctorReport,
    backends: Mapping[str, str],
    known: version_findings.Known,
    cleared: Collection[str] = (),
    in_use: Collection[str] = (),
) -> None:
    """Add the known faults of the report's versions, and the check `versions`."""
    found = list(version_findings.judge(report.versions, backends, known, cleared, in_use))
    record_versions(report, found, backends)


def record_versions(report: DoctorReport, found: list[Finding], backends: Collection[str]) -> None:
    record(
        report, "versions", found, f"against the known faults of {', '.join(backends) or 'torch'}"
    )
    listed = {name for fault in catalogue.BY_ID.values() for name in fault.backends}
    for name in (name for name in backends if family(name) not in listed):
        report.checks.append(
            Check(f"known faults of {name}", Outcome.SKIPPED, "it is not in the catalogue")
        )


def judge_variables(
    report: DoctorReport,
    env: Mapping[str, str],
    launcher: str | None,
    spans_nodes: bool | None,
    uncertain: Collection[str] = (),
) -> None:
    """Add the findings on ``env``, and the check `variables`.

    A finding on one of the ``uncertain`` variables is a warning at most.
    """

    def hedged(finding: Finding) -> Finding:
        if names := [name for name in re.findall(r"\w+", finding.message) if name in uncertain]:
            message = f"{finding.message} This applies only if the job really gets that {names[0]}."
            severity = max(finding.severity, Severity.WARNING, key=list(Severity).index)
            return replace(finding, message=message, severity=severity)
        return finding

    report.variables = privacy.that_matter(env)
    judged = {name: value for name, value in env.items() if privacy.matters(name)}
    detail = f"{len(judged)} that matter to a job"
    if len(judged) > privacy.MOST_VARIABLES:
        detail += f", of which {privacy.MOST_VARIABLES} are shown"
    judged["NODE_RANK"] = env.get("NODE_RANK", "")
    setting = variable_findings.Setting(
        judged, launcher, report.versions, spans_nodes, report.variables
    )
    record(report, "variables", [*map(hedged, variable_findings.judge(setting))], detail)


def record(report: DoctorReport, name: str, found: list[Finding], detail: str) -> None:
    """Add findings, and a check that fails if any of them is an error."""
    report.add(*found)
    has_failed = any(finding.severity is Severity.ERROR for finding in found)
    report.checks.append(Check(name, Outcome.FAILED if has_failed else Outcome.PASSED, detail))
