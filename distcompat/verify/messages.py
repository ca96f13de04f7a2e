"""Builds the errors that report a wrong result."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distcompat.errors import WrongResultError, counted, name_ranks
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.verify.check import Checked
from distcompat.verify.outcome import Outcome
from distcompat.verify.roll import Entry

_NEXT = (
    "Do not trust what the job has computed since that call. Run `distcompat doctor` on the same "
    "nodes, to find the sizes and the rank, host or link at fault."
)


class Place(NamedTuple):
    """The group, backend and global ranks that a checked call ran on."""

    group: str
    backend: str
    members: list[int]

    def __str__(self) -> str:
        return f"group {self.group} ({self.backend}, {name_ranks(self.members)})"


def describe(call: Checked, place: Place) -> str:
    size = call.elements * TORCH_DTYPES[str(call.cell.dtype)].itemsize
    line = f", at {call.line}" if call.line else ""
    return (
        f"{call.cell} of {counted(call.elements, 'element')} ({_size_name(size)}), "
        f"call {call.number} on {place}{line}"
    )


def wrong_result(
    call: Checked, outcome: Outcome, place: Place, hosts: Mapping[int, str | None]
) -> WrongResultError:
    """Build the error for a failed check. ``hosts`` maps each suspect's global rank to its host."""
    lines = [f"distcompat found a wrong result: {describe(call, place)}.", outcome.text]
    if outcome.suspects:
        names = sorted({host for host in hosts.values() if host})
        where = f", on host {', '.join(names[:8])}" if names else ""
        lines.append(f"At fault: {name_ranks(outcome.suspects)}{where}.")
    else:
        lines.append("No one rank can be blamed, so it may be the backend itself.")
    return WrongResultError("\n".join([*lines, _NEXT]), outcome.suspects)


def damaged_exchange(first: int, last: int, place: Place) -> WrongResultError:
    """Build the error for records of calls ``first`` to ``last`` that were damaged in transit."""
    return WrongResultError(
        f"distcompat found a wrong result: its own all_gather uint8 on {place}, which held the "
        f"checks of calls {first} to {last}. A member got other data than was sent, "
        f"where the same was expected. The job's own calls may have gone wrong too.\n{_NEXT}"
    )


def different_calls(
    number: int, line: str, entries: Sequence[Entry], place: Place
) -> WrongResultError:
    """Build the error for ranks that made different calls as call ``number``.

    ``entries`` has one entry for each rank. ``line`` is this rank's source line, or empty.
    """
    by_call: dict[str, list[int]] = {}
    for rank, entry in zip(place.members, entries, strict=True):
        call = f"{entry.cell} of {counted(entry.elements, 'element')}"
        by_call.setdefault(call, []).append(rank)
    calls = sorted(by_call.items(), key=lambda item: -len(item[1]))
    has_majority = len(calls[0][1]) > len(calls[1][1])
    lines = [
        f"distcompat found a wrong result: the ranks disagree about call {number} on {place}"
        f"{f', at {line}' if line else ''}.",
        *(f"  {name_ranks(ranks)}: {call}" for call, ranks in calls[:8]),
        "All must pass the same op, dtype and size. This is a fault of the script, and not of the "
        "backend. Do not trust what the job has computed since that call.",
    ]
    suspects = sorted(set(place.members) - set(calls[0][1])) if has_majority else []
    return WrongResultError("\n".join(lines), suspects)


def _size_name(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return counted(size, "byte")
