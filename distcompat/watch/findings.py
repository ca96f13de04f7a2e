"""Defines the watch's findings, and formats them as text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from distcompat.errors import name_ranks
from distcompat.plan.cells import Name
from distcompat.watch.snapshot import Call

_MOST_SIDES, _MOST_HOSTS, _LONGEST_LINE, _WIDEST_LABEL = 8, 3, 600, 32


class FindingId(Name):
    CALLS_DIFFER = "calls-differ"
    CALL_SITES_DIFFER = "call-sites-differ"
    REPLICAS_DIFFER = "replicas-differ"
    SLOW_RANK = "slow-rank"
    DEADLOCK = "deadlock"
    ENDED_RANK = "ended-rank"
    LATE_RANK = "late-rank"
    SILENT_RANK = "silent-rank"
    BACKEND_STUCK = "backend-stuck"
    STALLED_RANK = "stalled-rank"
    """A rank reports its own stall, which is all that it can do without the store."""


@dataclass(frozen=True)
class Finding:
    """One problem that the watch reports."""

    id: FindingId
    key: str
    """Findings with the same key are about the same problem, and only the first is reported."""
    ranks: list[int]
    """The ranks at fault."""
    hosts: list[str]
    lines: list[str]
    """A summary, then the state of each set of ranks, then what to do."""
    is_proved: bool = False
    """Whether it is certain that the job will hang or give a wrong result."""
    awaited: dict[str, int] = field(default_factory=dict)
    """For a late rank: the track on which others wait for it, and its count of calls there."""

    def __str__(self) -> str:
        return f"{self.id}: " + "\n  ".join(line[:_LONGEST_LINE] for line in self.lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": str(self.id),
            "ranks": self.ranks,
            "hosts": self.hosts,
            "is_proved": self.is_proved,
            "text": str(self),
        }


@dataclass(frozen=True)
class Share:
    """How long one rank has kept the others waiting, over the latest calls."""

    rank: int
    seconds: float
    share: float


@dataclass
class Results:
    """What the watch has found in this process, over every ``init_process_group``."""

    findings: list[Finding] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    limit: str = ""
    """Why the watch cannot ask the other ranks. Empty if it can."""
    on_finding: Callable[[], None] = lambda: None


def call_at(call: Call) -> str:
    return f"{call.text}, at {call.site}" if call.site else call.text


def minority(values: Mapping[int, object]) -> list[int]:
    """Return the ranks that differ from the commonest value, or all ranks if there is a tie."""
    (commonest, most), *rest = Counter(values.values()).most_common(2)
    is_tied = bool(rest) and rest[0][1] == most
    return [rank for rank, value in values.items() if is_tied or value != commonest]


def hosts_of(ranks: Iterable[int], hosts: Mapping[int, str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(hosts.get, sorted(ranks)))))


def sides(states: Mapping[int, str], hosts: Mapping[int, str]) -> Iterator[str]:
    """Yield one line for each state, naming the ranks in it, in the order given."""
    by_state: dict[str, list[int]] = {}
    for rank, state in states.items():
        by_state.setdefault(state, []).append(rank)
    alike = list(by_state.items())
    labels = {state: f"{_named(ranks, hosts)}:" for state, ranks in alike[:_MOST_SIDES]}
    width = min(max(map(len, labels.values()), default=0), _WIDEST_LABEL)
    for state, label in labels.items():
        yield f"{label:{width}} {state}"
    if rest := [rank for _, ranks in alike[_MOST_SIDES:] for rank in ranks]:
        yield f"{_named(rest, hosts)}: in {len(alike) - _MOST_SIDES} other states"


def _named(ranks: list[int], hosts: Mapping[int, str]) -> str:
    names = hosts_of(ranks, hosts)
    shown = ", ".join(names[:_MOST_HOSTS])
    if len(names) > _MOST_HOSTS:
        shown += f" and {len(names) - _MOST_HOSTS} more"
    return f"{name_ranks(ranks)} ({shown})" if shown else name_ranks(ranks)
