"""What the text and the Markdown both show, as rows of words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from distcompat.doctor.report import matrix
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Timing
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.table import Row, Sweep, size_text
from distcompat.errors import counted

_MOST_TIMINGS = 8
_SAID_IN_THE_VERDICT = ("versions", "variables", Stage.DEVICE, Stage.RENDEZVOUS, Stage.FSDP2)


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def sweep_summary(sweep: Sweep) -> Table:
    """Return a row for each collective, with its time at the largest size and its wrong values."""
    rows: list[tuple[str, ...]] = []
    for collective in dict.fromkeys(row.collective for row in sweep.rows):
        own = [row for row in sweep.rows if row.collective is collective]
        served = table.by_cell(row for row in own if row.calls)
        shown = next(iter(served.values()), own)[-1]
        totals = str(sum(row.calls for row in own)), str(sum(row.wrong_values for row in own))
        rows.append((str(collective), size_text(shown.bytes), *_speed(shown), *totals))
    header = ("collective", "size", "time (us)", "busbw (GB/s)", "calls", "#wrong")
    return Table(f"{_swept(sweep)} (--verbose: every size)", header, rows)


def sweep_series(sweep: Sweep) -> Iterator[Table]:
    header = ("size (B)", "time (us)", "busbw (GB/s)", "calls", "wrong calls", "#wrong")
    for cell, series in table.by_cell(sweep.rows).items():
        rows = [
            (
                str(row.bytes),
                *_speed(row),
                *map(str, (row.calls, row.wrong_calls, row.wrong_values)),
            )
            for row in series
        ]
        yield Table(f"{_swept(sweep)}: {cell}", header, rows)


def _swept(sweep: Sweep) -> str:
    return f"Sweep of stock {sweep.backend} on {counted(sweep.ranks, 'rank')}"


def _speed(row: Row) -> tuple[str, str]:
    if row.time_us is None or row.bus_gb_per_s is None:
        return "refused" if row.refused else "-", "-"
    return f"{row.time_us:.0f}", f"{row.bus_gb_per_s:.3f}"


def timings(report: DoctorReport) -> Table:
    def slowness(timing: Timing) -> float:
        return timing.pause + (timing.permute or timing.all_reduce)

    title = "Mean times in ms, for 256 KiB"
    if len(report.timings) > _MOST_TIMINGS:
        title += f", the {_MOST_TIMINGS} slowest ranks"
    slowest = sorted(report.timings, key=slowness, reverse=True)[:_MOST_TIMINGS]
    rows: list[tuple[str, ...]] = [
        (
            t.host[:27],
            str(t.rank),
            f"{t.all_reduce:.2f}",
            "-" if t.permute is None else f"{t.permute:.2f}",
            f"{t.pause:.2f}",
        )
        for t in sorted(slowest, key=lambda timing: timing.rank)
    ]
    return Table(title, ("host", "rank", "all-reduce", "permute", "pause"), rows)


def matrices(report: DoctorReport) -> Iterator[tuple[str, dict[str, tuple[list[str], list[str]]]]]:
    for backend, device, verdicts in report.verdicts():
        yield f"Capabilities of {backend} on {device}", matrix.rows(verdicts)


def joined(checks: Iterable[Check]) -> list[Check]:
    """Join the checks that ended alike, failures first. The verdict has the details left out."""
    alike: dict[tuple[Outcome, str], list[str]] = {}
    for check in checks:
        is_plain = check.status is not Outcome.SKIPPED and check.name in _SAID_IN_THE_VERDICT
        alike.setdefault((check.status, "" if is_plain else check.detail), []).append(check.name)
    found = [Check(", ".join(names), status, detail) for (status, detail), names in alike.items()]
    order = Outcome.FAILED, Outcome.PASSED, Outcome.SKIPPED
    return sorted(found, key=lambda check: order.index(check.status))


def by_cure(findings: Iterable[Finding]) -> dict[str, list[tuple[Finding, str]]]:
    """Return each cure with its findings, and with the workaround for each of those.

    The fix of a fault that distcompat repairs has the import as its first sentence, and then a
    workaround.
    """
    groups: dict[str, list[tuple[Finding, str]]] = {}
    for finding in findings:
        shared, stop, own = (
            finding.fix.partition(". ") if finding.repaired else (finding.fix, "", "")
        )
        groups.setdefault(shared + stop.strip(), []).append((finding, own))
    return groups
