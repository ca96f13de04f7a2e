"""What NCCL's watchdog says of each rank, put together."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distcompat.errors import name_ranks

ID = "nccl-watchdog-timeout"

_CALL = re.compile(
    r"SeqNum=(\d{1,18}), OpType=(\w{1,40})"
    r"(?:, NumelIn=(\d{1,18}), NumelOut=(\d{1,18}))?[^()]*(?:\(ms\)=(\d{1,18}))?"
)
_PROGRESS = re.compile(
    r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})"
)
_GROUP = re.compile(r"\[PG (?:ID )?(\d{1,9})")
_IN_GROUP = re.compile(r"Rank (\d{1,6})\]")
_UNEVEN = re.compile(r"SEND|RECV|ALLTOALL|COALESCED|^GATHER|^SCATTER")
_MOST_SHOWN = 6


class Call(NamedTuple):
    sequence: int
    op: str
    elements_in: int | None
    elements_out: int | None
    timeout_ms: int | None

    def __str__(self) -> str:
        size = "" if self.elements_in is None else f" of {self.elements_in} elements"
        return f"call {self.sequence}, {self.op}{size}"


@dataclass
class Watchdog:
    """It keeps each rank's first report, so it grows with the job and not with the log."""

    calls: dict[int, Call] = field(default_factory=dict)
    progress: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The last call that each rank enqueued, and the last that it completed."""
    in_subgroup: bool = False
    size: int = 0
    """The job has at least so many ranks."""
    is_size_stated: bool = False

    def read(self, line: str, rank: int | None) -> None:
        if rank is None and (found := _IN_GROUP.search(line)):
            rank = int(found[1])
        if rank is None:
            return
        if group := _GROUP.search(line):
            self.in_subgroup |= int(group[1]) > 0
        if rank not in self.calls and (call := _CALL.search(line)):
            numbers = (None if number is None else int(number) for number in call.groups()[2:])
            self.calls[rank] = Call(int(call[1]), call[2], *numbers)
        if rank not in self.progress and (progress := _PROGRESS.search(line)):
            self.progress[rank] = int(progress[1]), int(progress[2])

    def set_size(self, seen: int, stated: int) -> None:
        # An all-gather's output, or a reduce-scatter's input, has a part for each member.
        members = (
            max(sizes) // min(sizes)
            for call in self.calls.values()
            if re.search("ALLGATHER|REDUCE_SCATTER", call.op)
            and all(sizes := (call.elements_in or 0, call.elements_out or 0))
        )
        stated = max([stated, *(count for count in members if 1 < count < 1 << 20)])
        self.size = max(seen, stated, max(self.calls, default=-1) + 1)
        self.is_size_stated = stated == self.size

    @property
    def by_call(self) -> dict[Call, list[int]]:
        groups: dict[Call, list[int]] = {}
        for rank, call in sorted(self.calls.items(), key=lambda item: (item[1].sequence, item[0])):
            groups.setdefault(call, []).append(rank)
        return groups

    @property
    def silent(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.calls]

    @property
    def behind(self) -> list[int]:
        """The ranks which say that they never enqueued the first call that timed out."""
        first = min(call.sequence for call in self.calls.values())
        return sorted(rank for rank, (enqueued, _) in self.progress.items() if enqueued < first)

    def sentences(self, is_whole_log: bool) -> Iterator[str]:
        calls = self.by_call
        for call, ranks in list(calls.items())[:_MOST_SHOWN]:
            after = f", after {call.timeout_ms / 1000:g} s" if call.timeout_ms else ""
            yield f"Timed out on {name_ranks(ranks)}: {call}{after}."
        if len(calls) > _MOST_SHOWN:
            yield f"Other ranks timed out in {len(calls) - _MOST_SHOWN} other calls."
        for (enqueued, completed), ranks in list(self._by_progress().items())[:_MOST_SHOWN]:
            yield f"On {name_ranks(ranks)}: last enqueued {enqueued}, last completed {completed}."
        yield from self._comparison(list(calls))
        if self.behind:
            yield f"Never made the call: {name_ranks(self.behind)}. Look there first."
        # One pasted line says nothing of the ranks that it leaves out.
        if is_whole_log or len(self.calls) > 1:
            yield self._attendance()
        if self.in_subgroup:
            yield "It is on a subgroup, which counts its own calls and may have only some ranks."

    def _by_progress(self) -> dict[tuple[int, int], list[int]]:
        groups: dict[tuple[int, int], list[int]] = {}
        for rank, progress in sorted(self.progress.items(), key=lambda item: item[::-1]):
            groups.setdefault(progress, []).append(rank)
        return groups

    def _comparison(self, calls: list[Call]) -> Iterator[str]:
        first = calls[0]
        alike = {call[1:4] for call in calls if call.sequence == first.sequence}
        if len(alike) > 1 and not all(_UNEVEN.search(op) for op, *_ in alike):
            yield f"Call {first.sequence} is not the same call, or of the same size, on all ranks."
        elif calls[-1].sequence != first.sequence:
            yield "The ranks are at different calls: look at what the earliest left out."
        elif first.sequence <= 1:
            yield "It is the group's first call, so the ranks may never have connected."

    def _attendance(self) -> str:
        more = (
            ""
            if self.is_size_stated
            else f" The log does not say if there are over {self.size} ranks."
        )
        if self.silent:
            return f"Never reported a time-out: {name_ranks(self.silent)}.{more}"
        if self.is_size_stated and len(self.by_call) == 1:
            return f"All {self.size} ranks made this call, so suspect a link or a GPU, not a rank."
        return f"Every rank in the log reported a time-out.{more}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "calls": [{**call._asdict(), "ranks": ranks} for call, ranks in self.by_call.items()],
            "progress": [
                {"last_enqueued": enqueued, "last_completed": completed, "ranks": ranks}
                for (enqueued, completed), ranks in self._by_progress().items()
            ],
            "never_reported": self.silent,
            "never_made_the_call": self.behind,
            "world_size": self.size if self.is_size_stated else None,
            "in_subgroup": self.in_subgroup,
        }
