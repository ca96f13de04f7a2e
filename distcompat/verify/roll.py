"""The roll of a turn: which calls a member has made, and which of them it has checked.

Members whose calls differ would also choose different ones to check, and then not agree on what to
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
    cell: Cell
    elements: int
    """In the call's largest tensor."""
    is_checked: bool

    @property
    def bytes(self) -> int:
        return self.elements * DTYPES[str(self.cell.dtype)].size


@functools.lru_cache(maxsize=1024)
def encode(entry: Entry) -> tuple[int, int]:
    """As two words. In an all-to-all each member has its own size, and an empty one any dtype."""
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
    """Whether the members' entries for one call leave it with no right result.

    A move may give the same bytes another dtype, or fill only a part of a buffer. NCCL lets one
    member pass a list where another passes a tensor. A call that is empty has any dtype.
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
