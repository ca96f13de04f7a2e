"""``DISTCOMPAT_FROM``: what this rank takes from a saved report."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from distcompat.environment import saved_report
from distcompat.environment.secrets import clean
from distcompat.errors import InputError
from distcompat.plan.advice import Advice, advice_in
from distcompat.probe.config import RankInfo


@dataclass(frozen=True)
class Reading:
    advice: dict[str, Advice] = field(default_factory=dict)
    """By device type."""
    problem: str = ""
    is_bad: bool = False
    """The file is missing or damaged, and not just about another stack."""


def with_advice(own: RankInfo, path: str, backends: Mapping[str, str]) -> RankInfo:
    found = read(path, own.versions, backends)
    advice = {device: asdict(one) for device, one in found.advice.items()}
    return replace(own, advice=advice, report_problem=found.problem, is_report_bad=found.is_bad)


def read(path: str, versions: Mapping[str, Any], backends: Mapping[str, str]) -> Reading:
    """Read a report, and never raise: the other ranks are waiting, and may have a good one."""
    try:
        report = saved_report.read(path)
        try:
            return _advised(report, versions, backends)
        except saved_report.DAMAGE as error:
            raise saved_report.damaged(repr(path), error) from None
    except InputError as error:
        return Reading(problem=clean(str(error)), is_bad=True)


def _advised(
    report: dict[str, Any], versions: Mapping[str, Any], backends: Mapping[str, str]
) -> Reading:
    theirs = report.get("facts", report)["versions"]
    others = [
        f"{name} {theirs.get(name)!r}, not {version!r}"
        for name, version in versions.items()
        if theirs.get(name, None if name == "torch" else version) != version
    ]
    found = {device: advice_in(report, backend, device) for device, backend in backends.items()}
    advice = {device: one for device, one in found.items() if one is not None}
    if others:
        problem = f"it is from another stack ({'; '.join(others)[:300]})"
    elif not advice:
        problem = f"it has no verdict on {' or '.join(dict.fromkeys(backends.values()))} here"
    else:
        return Reading(advice)
    return Reading(problem=f"the report is ignored, as {problem}.")
