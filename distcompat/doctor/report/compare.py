"""What has changed between two reports, and whether that should stop an upgrade. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from distcompat.doctor.report import triage
from distcompat.doctor.report.model import DoctorReport, Finding, Severity
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.table import Row, size_text
from distcompat.errors import counted
from distcompat.faults import catalogue

_ABSENT = "absent"
_NOTICEABLE = 0.1
_MOST_NAMES = 6
_NO_CALL_WORKS = {
    *("torch-missing", "torch-broken", "backend-missing", "backend-aborts", "probe-failed"),
    *("ranks-missing", "rank-died", "stage-failed", "stage-stuck"),
}
"""The findings that leave no verdicts to compare, which must not pass for good news."""


class Change(NamedTuple):
    what: str
    before: str
    now: str
    is_regression: bool = False


@dataclass(frozen=True)
class Comparison:
    title: str
    versions: list[Change]
    verdicts: list[Change]
    findings: list[Change]
    bandwidth: list[Change]

    def sections(self) -> dict[str, list[Change]]:
        return {
            "Versions": self.versions,
            "Verdicts": self.verdicts,
            "Findings": self.findings,
            "Bus bandwidth": self.bandwidth,
        }

    @property
    def has_regressed(self) -> bool:
        return any(change.is_regression for change in (*self.verdicts, *self.findings))

    @property
    def summary(self) -> str:
        return f"{'Something' if self.has_regressed else 'Nothing'} became wrong or refused."

    def to_dict(self) -> dict[str, Any]:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, list)}
        changes = {name: [change._asdict() for change in part] for name, part in parts.items()}
        return {"has_regressed": self.has_regressed, **changes}


def compare(old: DoctorReport, new: DoctorReport, old_name: str) -> Comparison:
    facts = [{**report.versions, **_setting(report)} for report in (old, new)]
    versions = [
        Change(name, facts[0].get(name, _ABSENT), facts[1].get(name, _ABSENT))
        for name in facts[0] | facts[1]
        if facts[0].get(name) != facts[1].get(name)
        if name in old.versions | new.versions or (name in facts[0] and name in facts[1])
    ]
    verdicts = sorted([*_sweeps(old, new), *_verdicts(old, new)], key=lambda c: not c.is_regression)
    title = f"distcompat doctor: from {old_name} to {new.source}"
    return Comparison(title, versions, verdicts, [*_findings(old, new)], [*_bandwidth(old, new)])


def _setting(report: DoctorReport) -> dict[str, str]:
    backends = ", ".join(dict.fromkeys(f"{n} on {device}" for n, device, _ in report.verdicts()))
    ranks = {"ranks": str(report.sweep.ranks)} if report.sweep else {}
    return {"backend": backends, **ranks} if backends else ranks


Statuses = dict[str, str]
"""Each call's status, by the call's name."""


def _statuses(report: DoctorReport) -> dict[str, Statuses]:
    """Return the statuses by device type, so that two backends can be compared too."""
    found: dict[str, Statuses] = {}
    for _, device, rows in report.verdicts():
        for row in rows:
            name = " ".join(filter(None, (row[k] for k in ("collective", "op", "dtype", "trait"))))
            found.setdefault(device, {}).setdefault(name, row["status"])
    return found


def _verdicts(old: DoctorReport, new: DoctorReport) -> Iterator[Change]:
    before, now = _statuses(old), _statuses(new)
    pairs = [(before[device], now[device]) for device in before if device in now]
    if not pairs and len(before) == len(now) == 1:
        pairs = list(zip(before.values(), now.values(), strict=True))
    if not pairs and (before or now):
        devices = [", ".join(side) or _ABSENT for side in (before, now)]
        yield Change("the probe's verdicts", devices[0], devices[1])
    alike: dict[tuple[str, str], list[str]] = {}
    for was, is_now in pairs:
        for name in was | is_now:
            if was.get(name) != is_now.get(name):
                key = was.get(name, _ABSENT), is_now.get(name, _ABSENT)
                alike.setdefault(key, []).append(name)
    for (first, second), names in alike.items():
        # A call that only the new torch has, such as one on a new dtype, has not become anything.
        is_newly_wrong = second == "wrong" and first != _ABSENT
        is_worse = is_newly_wrong or (first, second) == ("native", "refused")
        if len(names) > _MOST_NAMES:
            names = [*names[:_MOST_NAMES], f"and {len(names) - _MOST_NAMES} more"]
        yield Change(", ".join(names), first, second, is_worse)


def _sweeps(old: DoctorReport, new: DoctorReport) -> Iterator[Change]:
    if not new.sweep:
        if old.sweep:
            yield Change("the sweep", counted(len(old.sweep.rows), "row"), _ABSENT)
        return
    yield from _subgroups(old, new)
    before = table.by_cell(old.sweep.rows if old.sweep else ())
    statuses = {name: s for one in _statuses(old).values() for name, s in one.items()}
    for cell, series in table.by_cell(new.sweep.rows).items():
        was, now = before.get(cell, []), _state(series)
        if not was:
            # Without a sweep, the probe's verdict is all that the old report promised.
            if any(row.wrong_calls for row in series):
                status = statuses.get(str(cell), _ABSENT)
                yield Change(str(cell), status, now, status not in ("wrong", _ABSENT))
        elif (is_worse := _is_worse(was, series)) or _state(was) != now:
            yield Change(str(cell), _state(was), now, is_worse)


def _subgroups(old: DoctorReport, new: DoctorReport) -> Iterator[Change]:
    before, now = (
        table.by_cell(one.subgroup_sweep.rows if one.subgroup_sweep else ()) for one in (old, new)
    )
    for cell in (cell for cell in now if cell in before):
        states = _state(before[cell]), _state(now[cell])
        if states[0] != states[1]:
            yield Change(f"{cell} in subgroups", *states, _is_worse(before[cell], now[cell]))


def _state(series: list[Row]) -> str:
    faults = {
        "wrong": [row for row in series if row.wrong_calls],
        "refused": [row for row in series if row.refused],
    }
    return " and ".join(
        f"{word} from {size_text(rows[0].bytes)} to {size_text(rows[-1].bytes)}"
        for word, rows in faults.items()
        if rows
    ) or "right"  # fmt: skip


def _is_worse(before: list[Row], now: list[Row]) -> bool:
    """Return whether a call is now wrong or refused where it was not.

    A fault that comes and goes shows at other sizes in each run, and is no worse for that.
    """
    was_wrong, was_refused = (any(r.wrong_calls for r in before), any(r.refused for r in before))
    was_rare = any(0 < row.wrong_calls < row.calls for row in before)
    for row in now:
        # With other ranks the sizes differ a little.
        like = min(before, key=lambda old: max(old.bytes / row.bytes, row.bytes / old.bytes))
        is_sure = row.wrong_calls == row.calls > (1 if was_rare else 0)
        if row.wrong_calls and (not was_wrong or (is_sure and not like.wrong_calls)):
            return True
        is_newly_refused = row.refused and not (was_refused and (row.calls or like.refused))
        if is_newly_refused and not like.wrong_calls:  # An error is better than a wrong value.
            return True
    return False


def _findings(old: DoctorReport, new: DoctorReport) -> Iterator[Change]:
    def worst(report: DoctorReport) -> dict[str, Finding]:
        ordered = sorted(report.findings, key=lambda f: list(Severity).index(f.severity))
        return {finding.id: finding for finding in reversed(ordered)}

    before, now = worst(old), worst(new)
    sections = triage.sort(new).values()
    weightiest_first = [finding.id for section in sections for finding in section]
    for id in dict.fromkeys([*weightiest_first, *before]):
        states = [str(side[id].severity) if id in side else _ABSENT for side in (before, now)]
        # A known fault that is only ranked differently is no news.
        is_reranked = id in catalogue.BY_ID and set(states) == {Severity.WARNING, Severity.INFO}
        if states[0] != states[1] and not is_reranked:
            is_worse = states[1] == Severity.ERROR and id in _NO_CALL_WORKS
            is_worse |= id == "no-device" and any(kind != "cpu" for _, kind, _ in old.verdicts())
            what = f"{id} ({now[id].message})" if id in now and now[id].message else id
            yield Change(what, states[0], states[1], is_worse)


def _bandwidth(old: DoctorReport, new: DoctorReport) -> Iterator[Change]:
    """Yield the bandwidths that have moved, at the largest size that both reports have."""
    before, now = (table.by_cell(r.sweep.rows if r.sweep else ()) for r in (old, new))
    for cell in (cell for cell in before if cell in now):
        was, is_now = (
            {size_text(row.bytes): row.bus_gb_per_s for row in side[cell] if row.bus_gb_per_s}
            for side in (before, now)
        )
        for size in [size for size in was if size in is_now][-1:]:
            change = is_now[size] / was[size] - 1
            if abs(change) >= _NOTICEABLE:
                figures = f"{was[size]:.3g} GB/s", f"{is_now[size]:.3g} GB/s ({change:+.0%})"
                yield Change(f"{cell} at {size}", *figures)
