"""The log messages about a probe's result, and about known faults that nothing repairs."""

import logging
from collections.abc import Iterator

from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.plan.cells import Cell
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import Status
from distcompat.probe.result import ProbeResult


def fault_warnings(candidates: list[Situation]) -> Iterator[str]:
    """Yield a warning for each known fault that applies and that no fallback can repair."""
    for fault in catalogue.BY_ID.values():
        affected = [
            situation for situation in candidates if fault.warns and fault.affects(situation)
        ]
        # Warn only if the versions could be read. A fallback is cheap, so it is used even if not.
        if sure := next(filter(fault.is_certain, affected), None):
            found = [f"{v.component} {sure.versions[v.component]}" for v in fault.versions]
            where = ", ".join(filter(None, [sure.backend, *found, fault.when]))
            yield f"Known fault {fault.id} ({where}). {fault.symptom} {fault.cure}"


def announcements(result: ProbeResult, plan: Plan) -> Iterator[tuple[int, str]]:
    """Yield the level and text of each log message about a probe's result.

    Silently wrong calls are logged here at INFO. The warning comes when the job first makes one.
    """
    where = f"{plan.backend} on {plan.device}"
    gaps = [cell for cell, verdict in plan.verdicts.items() if verdict.is_gap]
    if result.skipped:
        yield logging.INFO, f"{where} was not probed: {result.skipped}"
    else:
        yield (
            logging.INFO,
            f"{where} has gaps in {len(gaps)} of {len(plan.verdicts)} cases; "
            "print(distcompat.capabilities()) shows them and their fallbacks.",
        )
    if wrong := [cell for cell in gaps if plan.verdicts[cell].status is Status.WRONG]:
        yield (
            logging.INFO,
            f"{where} silently gives wrong results for {_listed(wrong)}. "
            "These calls now use a fallback, or raise if they have none.",
        )
    if result.withdrawn:
        names = ", ".join(sorted({fallback for _, fallback in result.withdrawn}))
        cells = sorted({cell for cell, _ in result.withdrawn}, key=str)
        yield (
            logging.WARNING,
            f"On {where}, {names} failed the probe for {_listed(cells)}, and is withdrawn there.",
        )


def _listed(cells: list[Cell]) -> str:
    """Describe cells briefly, grouped by op, dtype or trait, each with its collectives."""
    topics: dict[str, dict[str, None]] = {}
    for cell in cells:
        alike = {c.dtype for c in cells if (c.collective, c.op, c.trait) == (*cell[:2], cell.trait)}
        words = [cell.op, cell.dtype if len(alike) == 1 else None, cell.trait]
        topic = " ".join(str(word) for word in words if word)
        if not topic:
            topic = "several dtypes" if cell.dtype else "calls"
        topics.setdefault(topic, {})[cell.collective] = None
    grouped: dict[tuple[str, ...], list[str]] = {}
    for topic, collectives in topics.items():
        grouped.setdefault(tuple(collectives), []).append(topic)
    phrases = []
    for places, names in grouped.items():
        where = ", ".join(places) if len(places) < 4 else f"{len(places)} collectives"
        phrases.append(f"{', '.join(names)} in {where}")
    return "; ".join(phrases)
