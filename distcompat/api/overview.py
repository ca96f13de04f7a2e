"""Summarizes a job's backends in a few lines: whether they were probed, and what they get wrong."""

from collections.abc import Iterable, Iterator
from typing import Any

from distcompat.api.capabilities import Capabilities
from distcompat.errors import counted, listed
from distcompat.faults import catalogue
from distcompat.plan import gaps
from distcompat.plan.verdicts import TRIED, Status

Row = dict[str, Any]
"""One verdict, in the form that `Capabilities.to_dict` gives."""


class Overview:
    """Writes the report's sentences about the backends of all this rank's groups."""

    def __init__(self, groups: Iterable[Capabilities], observes: bool) -> None:
        self._observes = observes
        self._verdicts: dict[str, list[Row]] = {}
        """The verdicts of all the groups, by backend and device type."""
        for backend in (one for group in groups for one in group.to_dict()["backends"]):
            name = f"{backend['backend']} on {backend['device']}"
            self._verdicts.setdefault(name, []).extend(backend["verdicts"])

    def scope(self) -> str:
        """Return the sentences that say which backends the probe has and has not tried."""
        if not self._verdicts:
            return "There is no process group, so no backend is judged."
        tried = [
            name
            for name, rows in self._verdicts.items()
            if any(row["evidence"] == TRIED for row in rows)
        ]
        sentences = [f"The probe has tried {listed(tried)}."] if tried else []
        if others := [name for name in self._verdicts if name not in tried]:
            sentences.append(f"The probe has not tried {listed(others)}.")
        return " ".join(sentences)

    def silent_faults(self) -> Iterator[str]:
        """Yield lines on what each backend gets silently wrong, and what to do about it."""
        for name, rows in self._verdicts.items():
            for has_fallback in (False, True):
                alike = [row for row in rows if bool(row["fallbacks"]) == has_fallback]
                wrong = [row for row in alike if row["status"] == Status.WRONG]
                topics = [gaps.named(wrong, rows)] if wrong else []
                topics += dict.fromkeys(row["detail"] for row in alike if _is_known_silent(row))
                if topics:
                    yield f"{name}: {', '.join(topics)}. {self._cure(has_fallback)}"

    def loud_faults(self) -> str:
        """Return a sentence on the calls that the backends refuse, or "" if there are none."""
        refusals = [
            row
            for rows in self._verdicts.values()
            for row in rows
            if row["status"] in (Status.REFUSED, Status.DISTRUSTED) and not _is_known_silent(row)
        ]
        if not refusals:
            return ""
        left = {row["collective"] for row in refusals if not row["fallbacks"]}
        text = "Calls that the backend would refuse have fallbacks"
        return f"{text}, except in {counted(len(left), 'collective')}." if left else f"{text}."

    def _cure(self, has_fallback: bool) -> str:
        if not has_fallback:
            return "No fallback fits, so avoid these calls."
        if self._observes:
            return "Set DISTCOMPAT=1 to have these repaired."
        return "distcompat repairs these, so there is nothing to do."


def _is_known_silent(row: Row) -> bool:
    fault = catalogue.BY_ID.get(row["detail"]) if row["status"] == Status.DISTRUSTED else None
    return fault is not None and fault.is_silent
