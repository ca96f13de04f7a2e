"""What NCCL's watchdog says of each rank, put together.

Each group counts its own calls, so only the numbers of one group are ever compared.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distcompat.errors import name_ranks

_MOST_SHOWN = 6
_DEFAULT, _UNNAMED, _A_SUBGROUP = "0", "", "?"
"""The default group, a group that the log does not name, and one known only to be a subgroup."""

# These are matched without spaces, which the wrapping of a line may have added or dropped.
_TIMEOUT = re.compile(
    r"(?:\[Rank(\d{1,6})\])?(?:Watchdogcaughtcollectiveoperationtimeout:|(?=WorkNCCL\(.*timingout))"
    r"(?:WorkNCCL\(SeqNum=(\d{1,18}),OpType=(\w{1,40}),"
    r"(?:NumelIn=(\d{1,18}),NumelOut=(\d{1,18}),|(?!Numel))[^()]*\(ms\)=(\d{1,18})\))?"
)
_NEW_TIMEOUT = re.compile(r"\[TC\]\[rank=(\d{1,6})\]\[name=(\w+)\]Operationtimedout")
_GROUP = re.compile(r"\[PG(?:ID\d+PGGUID)?(\w{1,64}?)(\([^()]*\))?Rank(\d{1,6})\]")
_WORK = re.compile(r"(?:atwork:|sequenceid:|atNCCLwork:|SeqNum=)(\d{1,18})")
_PROGRESS = re.compile(
    r"(?i)lastenqueued(?:NCCL)?work:(-?\d{1,18}),lastcompleted(?:NCCL)?work:(-?\d{1,18})"
)
_SIGNAL = re.compile(r"duetoacollectivetimeoutfromrank(\d{1,6})")
_HEARSAY = re.compile(r"dumpsignalfromanotherrank")
_UNEVEN = re.compile(r"ALLTOALL|^GATHER|^SCATTER")
_COUNTED_APART = re.compile(r"SEND|RECV|^COALESCED")


def signalled_by(line: str) -> int | None:
    """Return the rank whose time-out another rank reports in this line."""
    found = _SIGNAL.search(line.replace(" ", ""))
    return int(found[1]) if found else None


def is_hearsay(line: str) -> bool:
    """Return whether a rank says only that some other rank has timed out."""
    return bool(_HEARSAY.search(line.replace(" ", "")))


class Call(NamedTuple):
    """A collective that timed out, as the watchdog describes it."""

    sequence: int
    op: str
    elements_in: int | None
    elements_out: int | None
    timeout_ms: int | None

    def __str__(self) -> str:
        size = "" if self.elements_in is None else f" of {self.elements_in} elements"
        after = f", after {self.timeout_ms / 1000:g} s" if self.timeout_ms else ""
        return f"call {self.sequence}, {self.op}{size}{after}"


@dataclass
class _Timeout:
    """The first time-out of one rank. A line that was cut may leave out any part."""

    call: Call | None = None
    group: str = _UNNAMED
    rank_in_group: int | None = None


@dataclass
class Watchdog:
    """The watchdog's reports of all ranks. Only the first of each is kept, to bound the memory."""

    timeouts: dict[int, _Timeout] = field(default_factory=dict)
    progress: dict[tuple[str, int], tuple[int, int]] = field(default_factory=dict)
    """By group and rank: the last call that it enqueued, and the last that it completed."""
    signallers: dict[int, int] = field(default_factory=dict)
    """By each rank that heard of a time-out: the rank that had it."""
    size: int = 0
    """The job has at least so many ranks."""
    is_size_stated: bool = False
    is_folded: bool = False
    """Ray has printed one line for several ranks, so a rank with no line may have timed out too."""

    def __bool__(self) -> bool:
        return bool(self.timeouts or self.signallers)

    def read(self, line: str, rank: int | None) -> None:
        """Record the time-outs and the progress that one line reports."""
        flat = line.replace(" ", "")
        self.is_folded |= "xacrosscluster]" in flat
        for index, found in enumerate(_TIMEOUT.finditer(flat)):
            # Old releases put no mark on a line, so a second report on it has only its own number.
            if index and found[1] and "[rank" not in line:
                self._add(int(found[1]), found)
            elif rank is not None:
                self._add(rank, found)
        if (new := _NEW_TIMEOUT.search(flat)) and rank is not None:
            self.timeouts.setdefault(rank, _Timeout(None, new[2], int(new[1])))
        label = _GROUP.search(flat)
        if rank is None and label:
            rank = int(label[3])
        if rank is not None:
            self._read_status(flat, rank, label)

    def _add(self, rank: int, found: re.Match[str]) -> None:
        timeout = self.timeouts.setdefault(rank, _Timeout())
        if timeout.call is None and found[2]:
            numbers = (None if number is None else int(number) for number in found.groups()[3:])
            timeout.call = Call(int(found[2]), found[3], *numbers)
        if timeout.rank_in_group is None and found[1]:
            timeout.rank_in_group = int(found[1])
            if timeout.rank_in_group != rank and timeout.group == _UNNAMED:
                timeout.group = _A_SUBGROUP

    def _read_status(self, flat: str, rank: int, label: re.Match[str] | None) -> None:
        """Read a line that names a group, or says how far a rank has come in one."""
        # Only the default group's monitor listens for other ranks, whichever group timed out.
        group = _DEFAULT if "dumpsignal" in flat else _UNNAMED
        if label:
            group = _DEFAULT if label[2] == "(default_pg)" else label[1]
        if (signaller := signalled_by(flat)) is not None:
            self.signallers.setdefault(rank, signaller)
        if label and (work := _WORK.search(flat)):
            timeout = self.timeouts.setdefault(rank, _Timeout())
            is_unnamed = timeout.group in (_UNNAMED, _A_SUBGROUP)
            if is_unnamed and (timeout.call is None or timeout.call.sequence == int(work[1])):
                timeout.group, timeout.rank_in_group = group, int(label[3])
        if progress := _PROGRESS.search(flat):
            self.progress.setdefault((group, rank), (int(progress[1]), int(progress[2])))

    def set_size(self, seen: int, stated: int) -> None:
        """Work out the job's size from the ranks seen, a stated size and the calls' shapes."""
        # An all-gather's output, or a reduce-scatter's input, has a part for each member.
        members = (
            max(sizes) // min(sizes)
            for call in (timeout.call for timeout in self.timeouts.values())
            if call
            and re.search("ALLGATHER|REDUCE_SCATTER", call.op)
            and all(sizes := (call.elements_in or 0, call.elements_out or 0))
        )
        stated = max([stated, *(count for count in members if 1 < count < 1 << 20)])
        self.size = max(seen, stated, max(self._timed_out, default=-1) + 1)
        self.is_size_stated = stated == self.size

    @property
    def _timed_out(self) -> set[int]:
        return {*self.timeouts, *self.signallers.values()}

    def _groups(self) -> dict[str, dict[Call, list[int]]]:
        """Sort the ranks that timed out by their group, and then by their call."""
        known = {rank: (one.group, one.call) for rank, one in self.timeouts.items() if one.call}
        named: dict[Call, set[str]] = {}
        for group, call in known.values():
            if group not in (_UNNAMED, _A_SUBGROUP):
                named.setdefault(call, set()).add(group)
        groups: dict[str, dict[Call, list[int]]] = {}
        for rank, (group, call) in sorted(known.items(), key=lambda item: item[1][1].sequence):
            if group == _UNNAMED and len(named.get(call, ())) == 1:
                (group,) = named[call]  # The line that names its group is missing.
            groups.setdefault(group, {}).setdefault(call, []).append(rank)
        return groups

    def _by_progress(self, group: str) -> dict[tuple[int, int], list[int]]:
        found: dict[tuple[int, int], list[int]] = {}
        for (name, rank), progress in sorted(self.progress.items(), key=lambda item: item[::-1]):
            if name == group:
                found.setdefault(progress, []).append(rank)
        return found

    def _behind(self, group: str, calls: dict[Call, list[int]]) -> list[int]:
        """List the ranks which say that they never enqueued the group's first call to time out."""
        first = next(iter(calls))
        if _COUNTED_APART.search(first.op) or group not in (_DEFAULT, _UNNAMED):
            return []
        return sorted(
            rank
            for (enqueued, _), ranks in self._by_progress(_DEFAULT).items()
            # A group with no name is the default one if its count goes on from that one's.
            if enqueued == first.sequence - 1 or (group == _DEFAULT and enqueued < first.sequence)
            for rank in ranks
            if rank not in self.timeouts or group == _DEFAULT
        )

    def sentences(self, is_whole_log: bool) -> Iterator[str]:
        """Describe the reports for a person: each group's calls, and then the silent ranks."""
        groups = self._groups()
        for group, calls in list(groups.items())[:_MOST_SHOWN]:
            yield from self._of_a_group(group, calls)
        if len(groups) > _MOST_SHOWN:
            yield f"Other ranks timed out in {len(groups) - _MOST_SHOWN} other groups."
        if len(groups.keys() - {_UNNAMED}) > 1:
            yield "These are different groups, so their call numbers cannot be compared."
        if cut := [rank for rank, timeout in self.timeouts.items() if timeout.call is None]:
            yield f"Timed out on {name_ranks(cut)}, in a call that the log does not show."
        for rank in sorted(self._timed_out - self.timeouts.keys())[:_MOST_SHOWN]:
            witnesses = [other for other, named in self.signallers.items() if named == rank]
            yield f"Timed out on rank {rank}, by the word of {name_ranks(witnesses)}."
        if heard := self.signallers.keys() - self._timed_out:
            yield f"Only heard of another rank's time-out: {name_ranks(heard)}."
        # One pasted line says nothing of the ranks that it leaves out.
        if is_whole_log or len(self.timeouts) > 1:
            yield from self._attendance(groups)

    def _of_a_group(self, group: str, calls: dict[Call, list[int]]) -> Iterator[str]:
        names = {_DEFAULT: "", _UNNAMED: "", _A_SUBGROUP: " in a subgroup"}
        where = names.get(group, f" in group {group}")
        for call, ranks in list(calls.items())[:_MOST_SHOWN]:
            yield f"Timed out{where} on {name_ranks(ranks)}: {call}."
        if len(calls) > _MOST_SHOWN:
            yield f"Other ranks timed out{where} in {len(calls) - _MOST_SHOWN} other calls."
        for (enqueued, done), ranks in list(self._by_progress(group).items())[:_MOST_SHOWN]:
            yield f"On {name_ranks(ranks)}: last enqueued {enqueued}, last completed {done}."
        if verdict := self._verdict(group, calls):
            yield verdict
        if behind := self._behind(group, calls):
            yield f"Never made the call: {name_ranks(behind)}. Look there first."

    def _verdict(self, group: str, calls: dict[Call, list[int]]) -> str:
        """Say how the calls of one group differ, or return "" if they show nothing."""
        members = [self.timeouts[rank].rank_in_group for ranks in calls.values() for rank in ranks]
        numbered = [member for member in members if member is not None]
        # Old releases give one name to several groups, whose members then share their numbers.
        if group == _A_SUBGROUP or len(set(numbered)) < len(numbered):
            doubt = "They may be in different groups, so their call numbers cannot be compared."
            return doubt if len(calls) > 1 else ""
        collectives = [call for call in calls if not _COUNTED_APART.search(call.op)]
        if not collectives:
            return ""
        first = collectives[0]
        alike = {call[1:4] for call in collectives if call.sequence == first.sequence}
        ops = {op for op, *_ in alike}
        if len(ops) > 1 or (len(alike) > 1 and not _UNEVEN.search(first.op)):
            verdict = (
                f"Call {first.sequence} is not the same call, or of the same size, on all ranks."
            )
        elif collectives[-1].sequence != first.sequence:
            verdict = "The ranks are at different calls: look at what the earliest left out."
        elif first.sequence <= 1:
            return "It is the group's first call, so the ranks may never have connected."
        else:
            return ""
        if group == _UNNAMED:
            verdict += " That holds if they are in one group, which the log does not say."
        return verdict

    def _attendance(self, groups: dict[str, dict[Call, list[int]]]) -> Iterator[str]:
        """Say which ranks never reported a time-out."""
        if self.is_folded:
            yield (
                "Ray has folded the lines of several ranks into one, so the log does not show "
                "which ranks were silent. Set RAY_DEDUP_LOGS=0."
            )
            return
        calls = [ranks for calls in groups.values() for ranks in calls.values()]
        if silent := [rank for rank in self._silent() if rank not in self.signallers]:
            sentence = f"Never reported a time-out: {name_ranks(silent)}."
        elif self.is_size_stated and [len(ranks) for ranks in calls] == [self.size]:
            sentence = f"All {self.size} ranks made this call, so suspect a link or a GPU."
        else:
            sentence = "Every rank in the log reported a time-out, or heard of one."
        if not self.is_size_stated:
            sentence += f" The log does not say if there are over {self.size} ranks."
        yield sentence
        if self._is_in_a_subgroup():
            yield "It is on a subgroup, which counts its own calls and may have only some ranks."

    def _silent(self) -> list[int]:
        if self.is_folded:
            return []
        return sorted(set(range(self.size)) - self._timed_out)

    def _is_in_a_subgroup(self) -> bool:
        return any(one.group not in (_DEFAULT, _UNNAMED) for one in self.timeouts.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the `watchdog` part of the JSON form."""
        groups = self._groups()
        names = {group: None if group in (_UNNAMED, _A_SUBGROUP) else group for group in groups}
        return {
            "calls": [
                {**call._asdict(), "ranks": sorted(ranks), "group": names[group]}
                for group, calls in groups.items()
                for call, ranks in calls.items()
            ],
            "progress": [
                {"last_enqueued": enqueued, "last_completed": done, "ranks": ranks, "group": group}
                for group in dict.fromkeys(name for name, _ in self.progress)
                for (enqueued, done), ranks in self._by_progress(group).items()
            ],
            "timed_out": sorted(self._timed_out),
            "never_reported": self._silent(),
            "never_made_the_call": sorted(
                {rank for group, calls in groups.items() for rank in self._behind(group, calls)}
            ),
            "world_size": self.size if self.is_size_stated else None,
            "in_subgroup": self._is_in_a_subgroup(),
        }
