"""The sweep's results, as a report keeps them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from distcompat.doctor.loading import Count, Measure, Positive
from distcompat.plan.cells import DTYPES, Cell, Collective, Name, Op

_WITH_PARTS = (
    Collective.REDUCE_SCATTER_TENSOR,
    Collective.ALL_GATHER_TENSOR,
    Collective.ALL_TO_ALL_SINGLE,
)
_OPS: dict[Collective, tuple[Op | None, ...]] = {
    Collective.ALL_REDUCE: (Op.SUM, Op.AVG),
    Collective.REDUCE_SCATTER_TENSOR: (Op.SUM, Op.AVG),
    Collective.ALL_GATHER_TENSOR: (None,),
    Collective.BROADCAST: (None,),
    Collective.ALL_TO_ALL_SINGLE: (None,),
}
CELLS = tuple(
    Cell(collective, op, dtype)
    for collective, ops in _OPS.items()
    for dtype in ("float32", "bfloat16")
    for op in ops
)
"""The calls that the sweep makes."""


def parts_in(collective: Collective, ranks: int) -> int:
    """Return how many ranks' parts the call's largest tensor holds."""
    return ranks if collective in _WITH_PARTS else 1


def bytes_of(cell: Cell, part: int, ranks: int) -> int:
    """Return the size of the call's largest tensor, if each part has ``part`` elements."""
    return part * parts_in(cell.collective, ranks) * DTYPES[str(cell.dtype)].size


def bus_bandwidth(collective: Collective, size: int, ranks: int, seconds: float) -> float:
    """Return what each link must carry, in GB/s, as nccl-tests defines it."""
    share = 1.0 if collective is Collective.BROADCAST else (ranks - 1) / ranks
    return size * share * (2 if collective is Collective.ALL_REDUCE else 1) / seconds / 1e9


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 0.9995 * (1 << shift):
            number = size / (1 << shift)
            return f"{round(number, 0 if number >= 10 else 1):g} {unit}"
    return f"{size} B"


@dataclass(frozen=True)
class Row:
    """One call at one size, on the stock backend."""

    collective: Collective
    op: Op | None
    dtype: str
    bytes: Positive
    """The size of the call's largest tensor."""
    calls: Count
    """The calls that came back, which is 0 if all were refused."""
    wrong_calls: Count
    """The calls with a wrong value on any rank."""
    wrong_values: Count = 0
    """The wrong values of all calls and ranks."""
    time_us: Measure | None = None
    """Each rank's median, averaged over the ranks."""
    best_us: Measure | None = None
    """The slowest rank's fastest call, which other load on the machine hardly changes."""
    bus_gb_per_s: Measure | None = None
    example: str = ""
    """The first wrong value."""
    refused: str = ""
    """The error, if a call raised."""

    def __post_init__(self) -> None:
        if self.cell not in CELLS:
            raise ValueError(f"the sweep has no call such as {self.cell}")
        if self.wrong_calls > self.calls:
            raise ValueError("a row of the sweep has more wrong calls than calls")

    @property
    def cell(self) -> Cell:
        return Cell(self.collective, self.op, self.dtype)


@dataclass
class Sweep:
    backend: str
    device: str
    ranks: Positive
    rows: list[Row] = field(default_factory=list)


def by_cell(rows: Iterable[Row]) -> dict[Cell, list[Row]]:
    """Return each call's rows, from the smallest size to the largest."""
    series: dict[Cell, list[Row]] = {cell: [] for cell in CELLS}
    for row in sorted(rows, key=lambda row: row.bytes):
        series[row.cell].append(row)
    return {cell: found for cell, found in series.items() if found}


def wrong_span(series: list[Row]) -> list[Row]:
    """Return the rows from the first wrong size to the last."""
    wrong = [index for index, row in enumerate(series) if row.wrong_calls]
    return series[wrong[0] : wrong[-1] + 1] if wrong else []


def calls_to_see_again(series: list[Row]) -> int:
    """Return how many calls should show a fault a dozen times.

    If all of those are right, the fault has been cured.
    """
    span = wrong_span(series)
    return min(600, 12 * sum(row.calls for row in span) // sum(row.wrong_calls for row in span))


class Where(Name):
    RANK = "rank"
    HOST = "host"
    LINK = "link"
    """Between two ranks."""
    HOST_LINK = "link between hosts"
    NETWORK = "network"
    """Between any two hosts."""
    EVERYWHERE = "everywhere"
    ONLY_PAIR = "the only pair"
    """The job has two ranks, and each is sound by itself."""
    GROUPS = "groups"
    """Several pairs with nothing in common, or a larger group whose pairs are all sound."""
    NOWHERE = "nowhere"


@dataclass(frozen=True)
class Place:
    """What the isolation found for one call."""

    is_slow: bool
    """Whether the call is slow. Otherwise it is wrong."""
    call: str
    where: Where
    sides: list[list[int]]
    """The ranks at fault: one list, one for each end of a link, or one for each group."""
    evidence: str
