"""Size limits for calls that the doctor's sweep found right when small and wrong when large."""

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
"""The collective that the sweep tries in place of each. A backend uses the same kernels for both.
"""

_WITHOUT_PARTS = (Collective.ALL_REDUCE, Collective.BROADCAST)


@dataclass(frozen=True)
class SizeLimits:
    """The largest size at which each swept call was still right. False if no call has a limit."""

    swept: Mapping[Cell, int] = field(default_factory=dict)
    """The number of elements in the largest tensor, or 0 for a call that was right at every size.
    """
    ranks: int = 1
    """The number of ranks that ran the sweep."""

    def __bool__(self) -> bool:
        return any(self.swept.values())

    @property
    def collectives(self) -> set[Collective]:
        limited = {cell.collective for cell, most in self.swept.items() if most}
        return {collective for collective, form in _SWEPT.items() if form in limited}

    def longest_part(self, cell: Cell, size: int) -> int | None:
        """Return the most elements that one rank's part may have, or None if there is no limit.

        ``size`` is the number of ranks in the group.
        """
        form = _SWEPT.get(cell.collective)
        if form is None or not self:
            return None
        most = self.swept.get(Cell(form, cell.op, cell.dtype))
        if most is None:
            # This op and dtype were not swept, so borrow the limits of those that were. The fault
            # may depend on the number of elements or of bytes, so respect both.
            width = DTYPES[str(cell.dtype)].size
            limits = [
                min(limit, limit * DTYPES[str(other.dtype)].size // width)
                for other, limit in self.swept.items()
                if other.collective is form and limit
            ]
            most = min(limits, default=0)
        if not most:
            return None
        if form not in _WITHOUT_PARTS:
            # The fault may depend on the whole tensor's size or on one part's, so respect both.
            most //= max(size, self.ranks)
        return max(1, most)
