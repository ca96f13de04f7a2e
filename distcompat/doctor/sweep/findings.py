"""Turning the sweep's rows and the isolation's places into checks and findings. Pure."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from distcompat.doctor.checks.naming import Ranks, host_of, where
from distcompat.doctor.checks.probe_findings import TURN_ON
from distcompat.doctor.loading import load
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.run.aborts import LEFT_OUT
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.table import Place, Row, Sweep, Where, size_text
from distcompat.errors import counted, name_ranks
from distcompat.plan.cells import Cell

TELL = "Do not train on this stack as it is. --reproducer prints a script for the backend's vendor."
_IN_PIECES = (
    "Save the report with --json and set DISTCOMPAT_FROM=REPORT.json, so that the job sends such "
    "calls in pieces below that size. --reproducer prints a script for the backend's vendor."
)
_OVER_THE_WORLD = (
    "Save the report with --json and set DISTCOMPAT_FROM=REPORT.json, so that the job makes such "
    "calls over all replicas. --reproducer prints a script for the backend's vendor."
)
_ONE_PAIR = (
    "Two ranks cannot tell a fault of the backend from one of a rank or of their link. Run the "
    "doctor on three or more."
)
_SURE = 8
"""A size is clear of a fault once this many wrong calls should have shown there."""
_OF_A_BACKEND = (Where.EVERYWHERE, Where.ONLY_PAIR, Where.NOWHERE)
_IDS = {
    Where.RANK: "rank",
    Where.HOST: "host",
    Where.LINK: "link",
    Where.HOST_LINK: "link",
    Where.NETWORK: "network",
    Where.EVERYWHERE: "everywhere",
    Where.ONLY_PAIR: "everywhere",
    Where.GROUPS: "groups",
    Where.NOWHERE: "unlocated",
}
_CURES = {
    "rank": "Leave that rank's device out of the job, and check its binding, memory and adapter.",
    "host": "Leave that host out of the job, and have it and its uplink checked.",
    "link": "Have the link between them checked, or leave one of its ends out of the job.",
    "network": "Have the network checked, and the interface that the backend has chosen.",
    "everywhere": "No one rank or host is to blame. Look at the backend, its settings and its "
    "transport.",
    "groups": "Run the doctor on fewer of those ranks.",
    "unlocated": "Run it again with more --repeats, and on a part of the job.",
}


def judge(report: DoctorReport, ranks: Ranks) -> None:
    """Add the sweep's table and its findings to a report."""
    results = ranks[0].results
    if not ranks[0].rows:
        return
    chosen, size = results[Stage.DEVICE], results[Stage.RENDEZVOUS]["ranks"]
    rows = table.by_cell(load(Row, row) for row in ranks[0].rows.values()).values()
    sweep = Sweep(chosen["backend"], chosen["device"], size, [row for one in rows for row in one])
    report.sweep = sweep
    repaired = {Cell.of(*cell) for cell in results.get(Stage.PROBE, {}).get("repaired", ())}
    # On XLA nothing sends a call in pieces.
    cure = TELL if sweep.backend == "xla" else _IN_PIECES
    report.add(*wrong_values(sweep, repaired, cure), *refusals(sweep))
    _judge_subgroups(report, results)
    places = [Place(**place) for place in results.get(Stage.ISOLATION, {}).get("places", ())]
    if all(one.repaired for one in report.findings if one.id == "wrong-values"):
        # A backend's gap is wrong on every pair, and that says nothing about the machine.
        places = [place for place in places if place.is_slow or place.where not in _OF_A_BACKEND]
    report.add(*located(places, ranks))
    if not results.get(Stage.SWEEP, {}).get("has_all_sizes", True):
        message = f"The sweep ran out of time at {_largest(sweep)}, so some calls are unchecked."
        report.add(Finding("sweep-cut-short", Severity.WARNING, message, "Raise --timeout."))


def _judge_subgroups(report: DoctorReport, results: dict[str, dict[str, Any]]) -> None:
    found = results.get(Stage.SWEEP, {}).get("subgroups", {})
    if not found.get("rows"):
        return
    report.subgroup_sweep = sweep = load(Sweep, {"backend": "xla", "device": "xla", **found})
    cells = results.get(Stage.PROBE, {}).get("repaired_in_subgroups", ())
    named = replace(sweep, backend="xla, in subgroups")
    report.add(*wrong_values(named, {Cell.of(*cell) for cell in cells}, _OVER_THE_WORLD))
    report.add(*refusals(named))


def _rows(report: DoctorReport) -> list[Row]:
    return [row for one in (report.sweep, report.subgroup_sweep) if one for row in one.rows]


def wrong_calls(report: DoctorReport) -> int:
    return sum(row.wrong_calls for row in _rows(report))


def check(report: DoctorReport, stage: str, data: dict[str, Any]) -> Check:
    """Return the check of the stage `sweep` or `isolation`."""
    if stage == Stage.ISOLATION:
        found = [f.id for f in report.findings if f.id.startswith(("slow-", "faulty-"))]
        detail = (
            f"see {', '.join(dict.fromkeys(found))}"
            if found
            else "no rank, host or link is at fault"
        )
        outcome = Outcome.FAILED if found else Outcome.PASSED
        return Check(stage, outcome, f"{counted(data['rounds'], 'round')}; {detail}")
    assert report.sweep is not None
    own = [f for f in report.findings if f.id in ("wrong-values", "sweep-refused")]
    calls = sum(row.calls for row in _rows(report))
    detail = f"{wrong_calls(report)} of {calls} calls wrong, up to {_largest(report.sweep)}"
    if own and all(finding.repaired for finding in own):
        detail += "; distcompat repairs them"
    if not data["is_whole"]:
        detail += "; shortened to fit --timeout"
    has_failed = not calls or not all(finding.repaired for finding in own)
    return Check(stage, Outcome.FAILED if has_failed else Outcome.PASSED, detail)


def wrong_values(sweep: Sweep, repaired: set[Cell], cure: str = _IN_PIECES) -> Iterator[Finding]:
    """Yield a finding for each wrong collective, or several if its dtypes fail at other sizes.

    ``cure`` is the advice for a call that is right up to some size.
    """
    alike: dict[tuple[object, ...], list[list[Row]]] = {}
    for cell, series in table.by_cell(row for row in sweep.rows if row.calls).items():
        if span := table.wrong_span(series):
            wrong = [row for row in span if row.wrong_calls]
            is_rare = 2 * sum(row.wrong_calls for row in wrong) < sum(row.calls for row in span)
            # By place from the series' end: an odd size, and the smallest, depend on the dtype.
            places = [len(series) - series.index(row) for row in (span[0], span[-1])]
            if span[0] is series[0]:
                places[0] = 0
            sizes = None if is_rare else tuple(places)
            alike.setdefault((cell.collective, cell in repaired, sizes), []).append(series)
    for (collective, is_repaired, _), group in alike.items():
        spans = [table.wrong_span(series) for series in group]
        first, last = min(span[0].bytes for span in spans), max(span[-1].bytes for span in spans)
        inside = [row for series in group for row in series if first <= row.bytes <= last]
        below = [row for series in group for row in series if row.bytes < first]
        wrong_count, calls = sum(r.wrong_calls for r in inside), sum(r.calls for r in inside)
        has_a_limit = sum(row.calls for row in below) * wrong_count >= _SURE * calls
        at = f"from {size_text(first)} to {size_text(last)}"
        if size_text(first) == size_text(last):
            at = f"at {size_text(first)}"
        if _only_at_odd_lengths(inside, sweep.ranks):
            at += ", at odd lengths only"
        message = f"{sweep.backend}: {collective} gives wrong values {at}"
        if has_a_limit:
            message += f", and right ones up to {size_text(max(row.bytes for row in below))}"
        if size_text(last) != _largest(sweep):
            message += f" (swept up to {_largest(sweep)})"
        kinds = ", ".join(" ".join(filter(None, series[0].cell[1:])) for series in group)
        message += f": {wrong_count} of {calls} calls, in {kinds}."
        if example := spans[0][0].example:
            message += f" For example, {example}."
        if is_repaired:
            yield Finding("wrong-values", Severity.WARNING, message, TURN_ON, repaired=True)
        else:
            yield Finding("wrong-values", Severity.ERROR, message, cure if has_a_limit else TELL)


def _only_at_odd_lengths(rows: list[Row], ranks: int) -> bool:
    odd = [row for row in rows if row.bytes // table.bytes_of(row.cell, 1, ranks) % 2]
    is_so = all((row in odd) == bool(row.wrong_calls) for row in rows)
    return is_so and len(odd) < len(rows)


def refusals(sweep: Sweep) -> Iterator[Finding]:
    """Yield a finding for each call that raises at some sizes or times only.

    The probe sees only a call that never works.
    """
    refused: dict[str, list[Row]] = {}
    for cell, series in table.by_cell(sweep.rows).items():
        rows = [row for row in series if row.refused and LEFT_OUT not in row.refused]
        if rows and any(row.calls for row in series):
            refused.setdefault(cell.collective, []).extend(rows)
    for collective, rows in refused.items():
        sizes = sorted(row.bytes for row in rows)
        yield Finding(
            "sweep-refused",
            Severity.ERROR,
            f"{sweep.backend}: {collective} works at times, but has raised from "
            f"{size_text(sizes[0])} to {size_text(sizes[-1])}: {rows[0].refused.rstrip('.')}.",
            "Avoid those sizes, and send the backend's vendor this report, with --markdown.",
        )


def located(places: list[Place], ranks: Ranks) -> Iterator[Finding]:
    """Yield a finding for each rank, host or link that the isolation blames."""
    alike: dict[tuple[bool, str], list[Place]] = {}
    for place in places:
        alike.setdefault((place.is_slow, _culprit(place, ranks)), []).append(place)
    for (is_slow, culprit), group in alike.items():
        first, name = group[0], _IDS[Where(group[0].where)]
        state = "slow" if is_slow else "wrong"
        message = f"{culprit}: {first.call} was {state} {first.evidence}."
        if others := [place.call.split()[0] for place in group[1:]]:
            message += f" The same goes for {', '.join(others)}."
        severity = Severity.WARNING if is_slow else Severity.ERROR
        if not is_slow and name in ("everywhere", "unlocated"):
            severity = Severity.INFO
        cure = _ONE_PAIR if first.where == Where.ONLY_PAIR else _CURES[name]
        yield Finding(f"{'slow' if is_slow else 'faulty'}-{name}", severity, message, cure)


def _culprit(place: Place, ranks: Ranks) -> str:
    def host(members: list[int]) -> str:
        return f"host {host_of(members[0], ranks)} ({name_ranks(members)})"

    sides = [where(side, ranks) for side in place.sides]
    match place.where:
        case Where.RANK:
            return f"The fault is on {sides[0]}"
        case Where.HOST:
            return f"The fault is on {host(place.sides[0])}"
        case Where.LINK:
            return f"The fault is on the link between {' and '.join(sides)}"
        case Where.HOST_LINK:
            return f"The fault is on the link between {' and '.join(map(host, place.sides))}"
        case Where.NETWORK:
            return "The fault is everywhere between hosts, and never within one"
        case Where.EVERYWHERE:
            return "The fault is everywhere"
        case Where.ONLY_PAIR:
            return "The fault is everywhere, as far as two ranks can show"
        case Where.GROUPS:
            more = f", and {len(sides) - 6} more" if len(sides) > 6 else ""
            return f"The fault shows among {'; among '.join(sides[:6])}{more}"
    return "The fault needs a larger group, or it comes and goes"


def _largest(sweep: Sweep) -> str:
    return size_text(max(row.bytes for row in sweep.rows))
