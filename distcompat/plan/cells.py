"""The names of what can be asked of a backend: collectives, ops, dtypes and tensor traits.

A `Cell` is one combination of these, and so one kind of call. The probe gives each cell a verdict,
and the plan gives a route of fallbacks to those that need one.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Name(str, Enum):
    """An enum that prints, hashes and serializes as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Collective(Name):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    REDUCE_SCATTER_TENSOR = "reduce_scatter_tensor"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    ALL_GATHER_TENSOR = "all_gather_into_tensor"
    GATHER = "gather"
    GATHER_TENSOR = "gather_into_tensor"
    SCATTER = "scatter"
    ALL_TO_ALL = "all_to_all"
    ALL_TO_ALL_SINGLE = "all_to_all_single"
    SEND = "send"
    RECV = "recv"
    BARRIER = "barrier"
    ALL_REDUCE_COALESCED = "all_reduce_coalesced"
    REDUCE_SCATTER_TENSOR_COALESCED = "reduce_scatter_tensor_coalesced"
    ALL_GATHER_COALESCED = "all_gather_coalesced"
    ALL_GATHER_TENSOR_COALESCED = "all_gather_into_tensor_coalesced"
    PERMUTE = "collective_permute"
    """Only XLA has this collective."""


class Op(Name):
    SUM = "SUM"
    AVG = "AVG"
    PREMUL_SUM = "PREMUL_SUM"
    PRODUCT = "PRODUCT"
    MIN = "MIN"
    MAX = "MAX"
    BAND = "BAND"
    BOR = "BOR"
    BXOR = "BXOR"


class TensorTrait(Name):
    """A property of a call's tensors, other than their dtype, that a backend may get wrong."""

    STRIDED = "strided"
    """A view with gaps, such as a matrix's column."""
    TRANSPOSED = "transposed"
    """Dense, but not in row-major order, and perhaps in another order on another rank."""
    STACKED = "stacked"
    """The parts are stacked on a new dimension, not concatenated on the first."""
    UNEVEN = "uneven"
    """The parts differ in size."""
    SUBGROUP = "subgroup"
    """The call is on a subgroup. Used only on XLA, where the group is an argument of the call."""


class Kind(Name):
    """A family of dtypes that have the same meaningful ops."""

    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    COMPLEX = "complex"
    PACKED = "packed"
    """Dtypes that hold several numbers in one byte. torch has no arithmetic for them."""


class DType(NamedTuple):
    kind: Kind
    size: int
    mantissa: int = 0
    real: str = ""
    """For a complex dtype, the dtype of its two parts."""


DTYPES: dict[str, DType] = {
    "float32": DType(Kind.FLOAT, 4, 23),
    "bfloat16": DType(Kind.FLOAT, 2, 7),
    "float16": DType(Kind.FLOAT, 2, 10),
    "float64": DType(Kind.FLOAT, 8, 52),
    "float8_e4m3fn": DType(Kind.FLOAT, 1, 3),
    "float8_e4m3fnuz": DType(Kind.FLOAT, 1, 3),
    "float8_e5m2": DType(Kind.FLOAT, 1, 2),
    "float8_e5m2fnuz": DType(Kind.FLOAT, 1, 2),
    "float8_e5m3fnu": DType(Kind.FLOAT, 1, 3),
    "float8_e8m0fnu": DType(Kind.FLOAT, 1, 0),
    **{f"int{8 * size}": DType(Kind.SIGNED, size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": DType(Kind.UNSIGNED, size) for size in (1, 2, 4, 8)},
    "bool": DType(Kind.BOOL, 1),
    "bcomplex32": DType(Kind.COMPLEX, 4, real="bfloat16"),
    "complex32": DType(Kind.COMPLEX, 4, real="float16"),
    "complex64": DType(Kind.COMPLEX, 8, real="float32"),
    "complex128": DType(Kind.COMPLEX, 16, real="float64"),
    "float4_e2m1fn_x2": DType(Kind.PACKED, 1),
}

SUMS = (Op.SUM, Op.AVG, Op.PREMUL_SUM)
BITWISE = (Op.BAND, Op.BOR, Op.BXOR)
_ORDERED = (Op.PRODUCT, Op.MIN, Op.MAX)
_INTEGER = (Op.SUM, Op.AVG, *_ORDERED, *BITWISE)

MEANINGFUL: dict[Kind, tuple[Op, ...]] = {
    Kind.BOOL: (Op.SUM, *_ORDERED, *BITWISE),
    Kind.SIGNED: _INTEGER,
    Kind.UNSIGNED: _INTEGER,
    Kind.FLOAT: (*SUMS, *_ORDERED),
    Kind.COMPLEX: SUMS,
    Kind.PACKED: (),
}
"""The ops that have a defined result for each kind of dtype: by torch's docs, or else by NCCL."""

UNCOALESCED = {
    Collective.ALL_REDUCE_COALESCED: Collective.ALL_REDUCE,
    Collective.REDUCE_SCATTER_TENSOR_COALESCED: Collective.REDUCE_SCATTER_TENSOR,
    Collective.ALL_GATHER_COALESCED: Collective.ALL_GATHER,
    Collective.ALL_GATHER_TENSOR_COALESCED: Collective.ALL_GATHER_TENSOR,
}
REDUCE_SCATTERS = (
    Collective.REDUCE_SCATTER,
    Collective.REDUCE_SCATTER_TENSOR,
    Collective.REDUCE_SCATTER_TENSOR_COALESCED,
)
REDUCTIONS = frozenset(
    (Collective.ALL_REDUCE, Collective.REDUCE, Collective.ALL_REDUCE_COALESCED, *REDUCE_SCATTERS)
)
ALL_TO_ALLS = (Collective.ALL_TO_ALL, Collective.ALL_TO_ALL_SINGLE)
COALESCED_GATHERS = (Collective.ALL_GATHER_COALESCED, Collective.ALL_GATHER_TENSOR_COALESCED)
POINT_TO_POINT = (Collective.SEND, Collective.RECV)
LAYOUTS = (TensorTrait.STRIDED, TensorTrait.TRANSPOSED)

MAY_BE_UNEVEN = frozenset((Collective.ALL_GATHER, Collective.REDUCE_SCATTER, *ALL_TO_ALLS))
MAY_BE_STACKED = frozenset(
    (
        Collective.ALL_GATHER_TENSOR,
        Collective.ALL_GATHER_TENSOR_COALESCED,
        Collective.GATHER_TENSOR,
        Collective.REDUCE_SCATTER_TENSOR,
        Collective.REDUCE_SCATTER_TENSOR_COALESCED,
    )
)


class Cell(NamedTuple):
    """A kind of call: a collective with a dtype (and an op, if it reduces), a trait, or both."""

    collective: Collective
    op: Op | None = None
    dtype: str | None = None
    trait: TensorTrait | None = None

    def __str__(self) -> str:
        return " ".join(str(part) for part in self if part is not None)

    @classmethod
    def of(cls, collective: str, op: str | None, dtype: str | None, trait: str | None) -> "Cell":
        """Build a cell from plain strings, such as those in a JSON report."""
        return cls(
            Collective(collective),
            Op(op) if op else None,
            dtype,
            TensorTrait(trait) if trait else None,
        )

    @property
    def has_meaning(self) -> bool:
        if self.op is None or self.dtype is None:
            return True
        return self.op in MEANINGFUL[DTYPES[self.dtype].kind]


@dataclass(frozen=True)
class Grid:
    """The collectives and dtypes that a build of torch has."""

    collectives: tuple[Collective, ...]
    dtypes: tuple[str, ...]

    def cells(self) -> tuple[Cell, ...]:
        """Return every cell that gets a verdict, in a fixed order."""
        return _cells(self)

    def _walk(self) -> Iterator[Cell]:
        for collective in self.collectives:
            if collective is Collective.BARRIER:
                yield Cell(collective)
                continue
            for dtype in self.dtypes:
                ops = MEANINGFUL[DTYPES[dtype].kind] if collective in REDUCTIONS else (None,)
                yield from (Cell(collective, op, dtype) for op in ops)
            yield from (Cell(collective, trait=trait) for trait in LAYOUTS)
            if collective in MAY_BE_STACKED:
                yield Cell(collective, trait=TensorTrait.STACKED)
            if collective in MAY_BE_UNEVEN:
                yield Cell(collective, trait=TensorTrait.UNEVEN)


@functools.lru_cache(maxsize=2)
def _cells(grid: Grid) -> tuple[Cell, ...]:
    return tuple(grid._walk())


def in_subgroups(collective: Collective) -> Cell:
    """Return the cell for whether XLA honours a collective's groups, in any of its forms."""
    return Cell(_ON_LISTS.get(collective, collective), trait=TensorTrait.SUBGROUP)


_ON_LISTS = {
    Collective.ALL_GATHER_TENSOR: Collective.ALL_GATHER,
    Collective.REDUCE_SCATTER_TENSOR: Collective.REDUCE_SCATTER,
    Collective.ALL_TO_ALL_SINGLE: Collective.ALL_TO_ALL,
}
