"""The sizes up to which the doctor's sweep has found a call right, where it is wrong above."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from distcompat.plan.cells import ALL_TO_ALLS, DTYPES, REDUCE_SCATTERS, Cell, Collective

_ALL_GATHERS = (
    *(Collective.ALL_GATHER_TENSOR, Collective.ALL_GATHER),
    *(Collective.ALL_GATHER_TENSOR_COALESCED, Collective.ALL_GATHER_COALESCED),
)
_SWEPT = {
    **dict.fromkeys(
        (Collective.ALL_REDUCE, Collective.ALL_REDUCE_COALESCED), Collective.ALL_REDUCE
    ),
    **dict.fromkeys(REDUCE_SCATTERS, Collective.REDUCE_SCATTER_TENSOR),
    **dict.fromkeys(_ALL_GATHERS, Collective.ALL_GATHER_TENSOR),
    **dict.fromkeys(ALL_TO_ALLS, Collective.ALL_TO_ALL_SINGLE),
    Collective.BROADCAST: Collective.BROADCAST,
}
"""The form that is swept for each. A backend runs them with the same kernels."""

_WITHOUT_PARTS = (Collective.ALL_REDUCE, Collective.BROADCAST)


@dataclass(frozen=True)
class SizeLimits:
    swept: Mapping[Cell, int] = field(default_factory=dict)
    """The elements in the largest tensor. 0 for a call that was right at every size."""
    ranks: int = 1
    """Of the sweep."""

    def __bool__(self) -> bool:
        return any(self.swept.values())

    @property
    def collectives(self) -> set[Collective]:
        limited = {cell.collective for cell, most in self.swept.items() if most}
        return {collective for collective, form in _SWEPT.items() if form in limited}

    def longest_part(self, cell: Cell, size: int) -> int | None:
        """In elements, on a group of this size. None if there is no limit."""
        form = _SWEPT.get(cell.collective)
        if form is None or not self:
            return None
        most = self.swept.get(Cell(form, cell.op, cell.dtype))
        if most is None:
            # Nobody knows whether the fault goes by elements or by bytes, so both count.
            width = DTYPES[str(cell.dtype)].size
            limits = [
                min(limit, limit * DTYPES[str(like.dtype)].size // width)
                for like, limit in self.swept.items()
                if like.collective is form and limit
            ]
            most = min(limits, default=0)
        if not most:
            return None
        # Nor whether it goes by the whole or by a part.
        return max(1, most if form in _WITHOUT_PARTS else most // max(size, self.ranks))
