"""The findings that distcompat's watch has printed in a log. docs/hangs.md has their form."""

import re
from dataclasses import dataclass

from distcompat.environment.secrets import clean
from distcompat.explain import known, ranks
from distcompat.explain.lines import LONGEST_LINE, Block

_MOST_FINDINGS, _MOST_LINES, _MOST_BETWEEN = 64, 50, 20

_RANKS = r"ranks? (\d+(?:(?:, |-)\d+){0,40})"
_SUMMARY = re.compile(r"(?:distcompat|MismatchError): (([a-z-]+):.{0,1000})")
_AWAITED = re.compile(rf"\b(?:waits|waited|waited [\d.]+ s) for {_RANKS}")
_SIDE = re.compile(rf" +{_RANKS}(?: \([^()]*\))?: ")
_ARRIVED = re.compile(r"distcompat: rank (\d{1,6}) has arrived")


@dataclass
class Finding:
    """One finding of the watch, with the lines that it printed."""

    id: str
    line: int
    lines: list[str]
    is_over: bool = False
    """True if the rank that was waited for has come, so that the job went on."""

    @property
    def ranks(self) -> list[int]:
        """The ranks at fault: those that are waited for, or the few that differ."""
        if awaited := _AWAITED.search(self.lines[0]):
            return ranks.listed(awaited[1])
        sides = [ranks.listed(side[1]) for side in map(_SIDE.match, self.lines) if side]
        sides.sort(key=len)
        if "differ" in self.id and len(sides) > 1 and len(sides[-2]) < len(sides[-1]):
            return sorted(rank for side in sides[:-1] for rank in side)
        return []


class Findings:
    """A reader that collects the watch's findings from the blocks of a log."""

    def __init__(self) -> None:
        self.by_line: dict[int, Finding] = {}
        self._open: Finding | None = None
        self._margin = ""
        self._between = 0
        """How many lines of other ranks have come since the open finding's last."""

    def read(self, block: Block) -> set[int]:
        """Collect a block's findings, and return the indices of their lines.

        A finding may quote an error, which must not count as one of the rank that printed it.
        """
        own: set[int] = set()
        if self._open or "distcompat" in block.text:
            for index, line in enumerate(block.lines):
                goes_on = self._open and self._goes_on(self._open, line[:LONGEST_LINE])
                if goes_on or ("distcompat" in line and self._begins(line, block.numbers[index])):
                    own.add(index)
        return own

    def _goes_on(self, finding: Finding, line: str) -> bool:
        margin, rest = ranks.split_margin(line)
        if margin != self._margin and self._between < _MOST_BETWEEN:
            self._between += 1
            return False
        is_indented = margin == self._margin and rest.startswith("  ")
        if not is_indented or rest.startswith(('  File "', "  what()")):
            self._open = None
            return False
        if len(finding.lines) < _MOST_LINES:
            finding.lines.append(clean(rest.rstrip()))
        return True

    def _begins(self, line: str, number: int) -> bool:
        if arrived := _ARRIVED.search(line):
            for finding in self.by_line.values():
                is_a_wait = known.errors()[finding.id].role is known.Role.WAITING
                finding.is_over |= is_a_wait and int(arrived[1]) in finding.ranks
        elif (summary := _SUMMARY.search(line)) and summary[2] in known.errors():
            if len(self.by_line) == _MOST_FINDINGS:
                self.by_line.popitem()  # The first ones and the last tell the most.
            self._open = self.by_line[number] = Finding(summary[2], number, [clean(summary[1])])
            self._margin, self._between = ranks.split_margin(line)[0], 0
            return True
        return False

    def distinct(self) -> list[Finding]:
        """List the findings that still stand, once each. `check()` raises one on every rank."""
        found: dict[str, Finding] = {}
        for finding in self.by_line.values():
            if not finding.is_over:
                found.setdefault(finding.lines[0], finding)
        return list(found.values())
