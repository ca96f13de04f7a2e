"""Encodes and compares rolls. A roll lists a rank's calls in one turn, and which it checked.

Ranks whose calls differ would choose different calls to check, and then disagree on what to
exchange. So at every turn they first compare their rolls, by a vote of a fixed size.
"""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distcompat.plan.cells import ALL_TO_ALLS, DTYPES, Cell, Collective, Op

_COLLECTIVES, _OPS, _DTYPES = list(Collective), [None, *Op], list(DTYPES)
_FIELD = 64


class Entry(NamedTuple):
    """One call in a roll."""

    cell: Cell
    elements: int
    """The number of elements in the call's largest tensor."""
    is_checked: bool

    @property
    def bytes(self) -> int:
        return self.elements * DTYPES[str(self.cell.dtype)].size


@functools.lru_cache(maxsize=1024)
def encode(entry: Entry) -> tuple[int, int]:
    """Encode an entry as two integers.

    An all-to-all's size and dtype are left out, because each rank has its own size, and an empty
    one may have any dtype.
    """
    (collective, op, dtype, _), elements, is_checked = entry
    if collective in ALL_TO_ALLS:
        dtype, elements = "uint8", 0
    code = _COLLECTIVES.index(collective) * _FIELD + _OPS.index(op)
    return 2 * (code * _FIELD + _DTYPES.index(str(dtype))) + is_checked, elements


def decode(code: int, elements: int) -> Entry:
    code, is_checked = divmod(code, 2)
    code, dtype = divmod(code, _FIELD)
    collective, op = divmod(code, _FIELD)
    return Entry(Cell(_COLLECTIVES[collective], _OPS[op], _DTYPES[dtype]), elements, is_checked > 0)


def digest(entries: Iterable[Entry]) -> int:
    return zlib.crc32(repr(list(map(encode, entries))).encode())


def are_at_odds(entries: Sequence[Entry]) -> bool:
    """Whether the ranks' entries for one call differ so much that it has no correct result.

    Some differences are legal. A call that only moves data may give the same bytes another dtype,
    or fill only a part of a buffer. NCCL lets one rank pass a list where another passes a tensor.
    An empty call may have any dtype.
    """
    if not any(entry.elements for entry in entries):
        return False
    ops = {entry.cell.op for entry in entries}
    dtypes_differ = len({entry.cell.dtype for entry in entries}) > 1
    is_one_collective = len({entry.cell.collective for entry in entries}) == 1
    sizes_differ = is_one_collective and len({entry.bytes for entry in entries}) > 1
    if ops == {None}:
        return dtypes_differ and sizes_differ
    return len(ops) > 1 or dtypes_differ or sizes_differ
