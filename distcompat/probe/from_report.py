"""Reads this rank's advice from the saved report that ``DISTCOMPAT_FROM`` names."""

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
    """The advice found in a report, or the reason why there is none."""

    advice: dict[str, Advice] = field(default_factory=dict)
    """The advice for each device type."""
    problem: str = ""
    is_bad: bool = False
    """Whether the file is missing or damaged, as opposed to being about other versions."""


def with_advice(own: RankInfo, path: str, backends: Mapping[str, str]) -> RankInfo:
    """Return this rank's check-in message, with the advice or the problem from its report added."""
    found = read(path, own.versions, backends)
    advice = {device: asdict(one) for device, one in found.advice.items()}
    return replace(own, advice=advice, report_problem=found.problem, is_report_bad=found.is_bad)


def read(path: str, versions: Mapping[str, Any], backends: Mapping[str, str]) -> Reading:
    """Read a report, and return a bad one's problem instead of raising it.

    The other ranks are waiting for this one, and may have a good report.
    """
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
    """Return the report's advice, unless the report was made with other versions than ours."""
    theirs = report.get("facts", report)["versions"]
    # A report must give torch's version. Any other package that it omits is taken to match.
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
