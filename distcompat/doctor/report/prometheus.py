"""A report in Prometheus's text format, for a node exporter's folder of text files.

The exporter refuses a file that has a timestamp, or one series twice.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from distcompat.doctor.report.model import DoctorReport, Severity
from distcompat.doctor.report.render import safe
from distcompat.doctor.report.verdict import Verdict
from distcompat.doctor.sweep import table

Labels = tuple[tuple[str, str], ...]

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def of_a_report(verdict: Verdict) -> str:
    report = verdict.report
    findings = Counter(
        _labels(
            id=finding.id,
            severity=finding.severity,
            repaired=str(finding.repaired).lower(),
            ignored=str(finding.id in verdict.ignored).lower(),
        )
        for finding in report.findings
    )
    totals = {_labels(severity=severity): report.count(severity) for severity in Severity}
    checks = {_labels(check=check.name, status=check.status): 1 for check in report.checks}
    return "\n".join(
        [
            *_gauge("passed", "1 if the exit code is 0, or else 0.", {(): int(verdict.has_passed)}),
            *_gauge("findings", "The number of findings of each severity.", totals),
            *_gauge("finding", "The number of findings with each id.", findings),
            *_gauge("check", "1 for the status that each check has.", checks),
            *_gauge(
                "bus_bandwidth_bytes_per_second",
                "The bus bandwidth of each call at the largest size.",
                dict(_bandwidths(report)),
            ),
        ]
    )


def _bandwidths(report: DoctorReport) -> Iterator[tuple[Labels, float]]:
    if not (sweep := report.sweep):
        return
    for *_, largest in table.by_cell(sweep.rows).values():
        if largest.bus_gb_per_s is not None:
            labels = _labels(
                backend=sweep.backend,
                device=sweep.device,
                ranks=str(sweep.ranks),
                collective=largest.collective,
                op=largest.op or "",
                dtype=largest.dtype,
                bytes=str(largest.bytes),
            )
            yield labels, largest.bus_gb_per_s * 1e9


def _labels(**labels: str) -> Labels:
    return tuple((name, safe(value)) for name, value in labels.items())


def _gauge(name: str, meaning: str, samples: Mapping[Labels, float]) -> Iterator[str]:
    name = f"distcompat_doctor_{name}"
    yield f"# HELP {name} {meaning}"
    yield f"# TYPE {name} gauge"
    for labels, value in samples.items():
        pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels)
        yield f"{name}{{{pairs}}} {value:.12g}" if pairs else f"{name} {value:.12g}"
