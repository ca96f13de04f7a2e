"""What the user is told of a wrong result."""

from collections.abc import Mapping
from typing import NamedTuple

from distcompat.errors import WrongResultError, counted, name_ranks
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.verify.check import Checked
from distcompat.verify.outcome import Outcome

_NEXT = (
    "Do not trust what the job has computed since that call. Run `distcompat doctor` on the same "
    "nodes, to find the sizes and the rank, host or link at fault."
)


class Place(NamedTuple):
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
    """``hosts``: by global rank, for the suspects."""
    lines = [f"distcompat found a wrong result: {describe(call, place)}.", outcome.text]
    if outcome.suspects:
        names = sorted({host for host in hosts.values() if host})
        where = f", on host {', '.join(names[:8])}" if names else ""
        lines.append(f"At fault: {name_ranks(outcome.suspects)}{where}.")
    else:
        lines.append("No one rank can be blamed, so it may be the backend itself.")
    return WrongResultError("\n".join([*lines, _NEXT]), outcome.suspects)


def damaged_exchange(first: Checked, last: Checked, place: Place) -> WrongResultError:
    return WrongResultError(
        f"distcompat found a wrong result: its own all_gather uint8 on {place}, which held the "
        f"checks of calls {first.number} to {last.number}. A member got other data than was sent, "
        f"where the same was expected. The job's own calls may have gone wrong too.\n{_NEXT}"
    )


def _size_name(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return counted(size, "byte")
