"""``DISTCOMPAT_FROM``: what this rank brings to the check-in from a saved report."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from distcompat.environment import saved_report
from distcompat.environment.secrets import clean
from distcompat.errors import InputError
from distcompat.plan.advice import advice_in
from distcompat.probe.config import RankInfo


def with_advice(own: RankInfo, path: str, backends: Mapping[str, str]) -> RankInfo:
    """It never raises: the other ranks are waiting for this one, and may have a good report."""
    try:
        report = saved_report.read(path)
        try:
            return _advised(own, report, backends)
        except saved_report.DAMAGE as error:
            raise saved_report.damaged(repr(path), error) from None
    except InputError as error:
        return replace(own, report_problem=clean(str(error)), is_report_bad=True)


def _advised(own: RankInfo, report: dict[str, Any], backends: Mapping[str, str]) -> RankInfo:
    theirs = report.get("facts", report)["versions"]
    others = [
        f"{name} {theirs.get(name)!r}, not {version!r}"
        for name, version in own.versions.items()
        if theirs.get(name, None if name == "torch" else version) != version
    ]
    found = {device: advice_in(report, backend, device) for device, backend in backends.items()}
    advice = {device: asdict(one) for device, one in found.items() if one is not None}
    if others:
        problem = f"it is from another stack ({'; '.join(others)[:300]})"
    elif not advice:
        problem = f"it has no verdict on {' or '.join(dict.fromkeys(backends.values()))} here"
    else:
        return replace(own, advice=advice)
    return replace(own, report_problem=f"the report is ignored, as {problem}.")
