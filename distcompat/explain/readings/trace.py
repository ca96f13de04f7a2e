"""The first call at which ranks differ, in the trace that NCCL_DEBUG_SUBSYS=COLL prints.

Every rank of a communicator must make the same collectives in the same order. Its address differs
by process, so the lines that NCCL prints as it creates one tell which addresses belong together.
"""

import bisect
import re
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.explain import ranks
from distcompat.explain.lines import Block
from distcompat.explain.readings.sides import Comparison, Process, sides_of

_DEVICE = re.compile(r"(?<![\w.-])([\w.-]+):(\d+):\d+ \[(\d{1,4})\] NCCL INFO ")
# Sends and receives differ by rank in any job, so they are left out.
_CALL = re.compile(
    r"(?:\[\d+\] )?(AllReduce|AllGather|ReduceScatter|Broadcast|Reduce): opCount ([\da-f]{1,15}) "
    r"sendbuff \S+ recvbuff \S+ (?:acc \S+ )?count (\d{1,18}) datatype (\d\d?) op (\d{1,10}) "
    r"root (\d{1,6}) comm (\w+) \[nranks=(\d{1,6})\]"
)
_CREATED = re.compile(r"comm (\w+) rank (\d{1,6}) nranks (\d{1,6}) .* Init (?:START|COMPLETE)")
_ID = re.compile(r"commId (\w+)")
_SPLIT = re.compile(r"parent (\w+) (?:split|child)Count (\d+) color (-?\d+)")
# NCCL's ncclDataType_t and ncclRedOp_t. A higher op is a PREMUL_SUM, whose number is a handle.
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"
_OPS = {"0": "SUM", "1": "PRODUCT", "2": "MAX", "3": "MIN", "4": "AVG"}


class _Device(NamedTuple):
    host: str
    pid: str
    gpu: str


class _Kind(NamedTuple):
    """A call without its size."""

    name: str
    dtype: str
    op: str
    root: str

    def describe(self, count: int) -> str:
        dtypes = dict(enumerate(_DTYPES.split()))
        dtype = dtypes.get(int(self.dtype), f"of datatype {self.dtype}")
        op = f" {_OPS.get(self.op, 'PREMUL_SUM')}" if "Reduce" in self.name else ""
        root = f", root {self.root}" if self.name in ("Broadcast", "Reduce") else ""
        return f"{self.name}{op} of {count} {dtype}{root}"


@dataclass
class _Member:
    """One device's part in a communicator. Its calls are in arrays, as a log may have millions."""

    device: _Device
    size: int
    communicator: Hashable = None
    rank: int | None = None
    """The rank in the communicator. Both are known only if the log shows its creation."""
    op_counts: "array[int]" = field(default_factory=lambda: array("Q"))
    kinds: "array[int]" = field(default_factory=lambda: array("I"))
    counts: "array[int]" = field(default_factory=lambda: array("Q"))
    lines: "array[int]" = field(default_factory=lambda: array("I"))


class Trace:
    """A reader that collects each device's collectives from NCCL's trace."""

    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._by_address: dict[tuple[tuple[str, ...], str], _Member] = {}
        self._kinds: dict[tuple[str, ...], int] = {}
        self._labels: dict[_Device, int | None] = {}
        self._has_the_start = False

    def read(self, block: Block) -> None:
        if "NCCL " not in block.text:
            return
        if not self._kinds and "NCCL version" in block.text.partition("opCount")[0]:
            self._has_the_start = True
        if "nranks" not in block.text:
            return
        for number, line in zip(block.numbers, block.lines, strict=True):
            if "nranks" not in line or not (device := _DEVICE.search(line)):
                continue
            if call := _CALL.match(line, device.end()):
                name, op_count, count, dtype, op, root, address, size = call.groups()
                member = self._by_address.get((device.groups(), address))
                member = member or self._add(device, address, size)
                member.op_counts.append(int(op_count, 16))
                member.kinds.append(
                    self._kinds.setdefault((name, dtype, op, root), len(self._kinds))
                )
                member.counts.append(int(count))
                member.lines.append(number)
            elif created := _CREATED.search(line, device.end(), device.end() + 300):
                address, rank, size = created.groups()
                member = self._by_address.get((device.groups(), address))
                if member is None or member.lines:  # An address can be used again.
                    member = self._add(device, address, size)
                member.rank, member.communicator = int(rank), self._communicator(device, line)

    def _add(self, found: re.Match[str], address: str, size: str) -> _Member:
        member = _Member(_Device(*found.groups()), int(size))
        self._by_address[found.groups(), address] = member
        self._members.append(member)
        self._labels[member.device] = ranks.rank_of(found.string[: found.start()])
        return member

    def _communicator(self, device: re.Match[str], line: str) -> Hashable:
        """Return what all members of a new communicator have in common, if the line shows it."""
        if split := _SPLIT.search(line):
            parent = self._by_address.get((device.groups(), split[1]))
            if parent and parent.communicator:
                return parent.communicator, split[2], split[3]
        elif (id := _ID.search(line)) and " parent " not in line:
            return id[1]
        return None

    def comparison(self, job_size: int) -> Comparison | None:
        """Return the earliest difference within any one communicator."""
        job_size = max(job_size, len(self._labels))
        groups: dict[Hashable, list[_Member]] = {}
        for member in self._members:
            # With no id, only a communicator of the whole job can be told from the others.
            if member.lines and (member.communicator or member.size >= job_size):
                groups.setdefault(member.communicator, []).append(member)
        found = (
            self._difference(members)
            for members in groups.values()
            if 1 < len(members) == len({member.device for member in members})
        )
        return min(filter(None, found), key=lambda one: one.line, default=None)

    def _difference(self, members: list[_Member]) -> Comparison | None:
        """Find the first call at which the members of one communicator differ."""
        is_whole = self._has_the_start or all(member.rank is not None for member in members)
        starts = [0] * len(members) if is_whole else _common_starts(members)
        if starts is None:
            return None
        kinds = [_Kind(*kind) for kind in self._kinds]
        pairs = list(zip(members, starts, strict=True))
        for step in range(max(len(member.lines) - start for member, start in pairs)):
            places = [(one, start + step) for one, start in pairs if start + step < len(one.lines)]
            if len({(one.kinds[at], one.counts[at]) for one, at in places}) == 1:
                continue
            if len({one.op_counts[at] for one, at in places} - {0}) > 1:
                return None  # Lines are missing, so these are not the same call.
            calls = [kinds[one.kinds[at]].describe(one.counts[at]) for one, at in places]
            if len(set(calls)) > 1:
                return self._described(places, calls)
        return None

    def _described(self, places: list[tuple[_Member, int]], calls: list[str]) -> Comparison:
        names, note = self._names()
        states = {names[one.device]: call for (one, _), call in zip(places, calls, strict=True)}
        sides = sides_of(states)
        member, at = places[calls.index(sides[0].state)]
        where = f"opCount {member.op_counts[at]:x}" if member.op_counts[at] else f"call {at + 1}"
        is_sure = bool(member.communicator) or len(self._labels) == member.size
        if not is_sure:
            note += " The log has only some of the ranks, and does not say that they share a group."
        return Comparison(
            kind="trace",
            title=f"NCCL's trace: the ranks first differ at {where}, in a group of {member.size}",
            sides=sides,
            has_odd_one=sides[0].count < sides[1].count,
            line=member.lines[at],
            sure=is_sure,
            note=note.strip(),
        )

    def _names(self) -> tuple[dict[_Device, Process], str]:
        """Name each device by its rank, from the best evidence that gives each its own."""
        devices = list(self._labels)
        size = max(len(devices), *(member.size for member in self._members))
        created = {one.device: one.rank for one in reversed(self._members) if one.size == size}
        indices = {one: int(one.gpu) for one in devices}
        is_one_host = len({one.host for one in devices}) == 1 and len(devices) == size
        for evidence, note in (
            (self._labels, ""),
            (created, ""),
            (indices if is_one_host else {}, "The ranks are taken to be their GPUs' numbers."),
        ):
            names: dict[_Device, Process] = {
                device: rank for device, rank in evidence.items() if rank is not None
            }
            if len(set(names.values())) == len(devices):
                return names, note
        return {one: f"{one.host}:{one.pid} (GPU {one.gpu})" for one in devices}, ""


def _common_starts(members: list[_Member]) -> list[int] | None:
    """Find the first call that all have in a part of a log, by NCCL's own count.

    That count stays 0 on one node in some releases, and calls that are launched together share it.
    """
    if not all(member.op_counts[-1] for member in members):
        return None
    first = max(member.op_counts[0] for member in members)
    if any(member.op_counts.count(first) > 1 for member in members):
        first += 1
    return [bisect.bisect_left(member.op_counts, first) for member in members]
