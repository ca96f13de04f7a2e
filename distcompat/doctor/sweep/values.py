"""The values in the sweep's calls, and their right results. Pure.

It needs only torch and `parts`, because the reproducer carries a copy of its text.
"""

import functools

import torch
from torch import Tensor

from distcompat.probe.parts import Part, parts_of

PERIOD = 4099
PREMUL_FACTOR = 2.0
_BY_RANK = 611
"""How far apart in the pattern two neighbouring ranks are."""
_FOLDS = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_NEUTRAL = {"SUM": 0, "AVG": 0, "PREMUL_SUM": 0, "BXOR": 0, "PRODUCT": 1}


class Values:
    """One rank's inputs and right results: whole numbers, whose sum is exact in any order.

    Every tensor repeats a short pattern. Its length is prime, so data that lands in the wrong place
    does not fit, and it moves on with each call's `number`, so a stale result does not either.
    `rank` and `size` are those within the group, and `op` is None for a call that only moves data.
    """

    def __init__(
        self, dtype: torch.dtype, op: str | None, rank: int, size: int, device: torch.device
    ) -> None:
        self._op, self._rank, self._size = op, rank, size
        is_float = dtype.is_floating_point or dtype.is_complex
        # In a large group, only this many ranks hold a value at each position.
        most = 6 if op == "PRODUCT" else 16
        terms = min(size, most) if op else 1
        if is_float:
            terms = min(terms, int(1 / torch.finfo(dtype).eps))
        noise = _noise(dtype, op, terms)
        at = torch.arange(PERIOD, device="cpu")
        sign = 1 - 2 * (at % 3 == 2) if _has_a_sign(dtype) else 1
        columns = torch.stack([sign * noise.roll(-_BY_RANK * slot) for slot in range(terms)])
        slot = (rank + terms * at) % size
        held = columns[slot % terms, at]
        if op in _NEUTRAL:
            held = torch.where(slot < terms, held, _NEUTRAL[op])
        reduced = functools.reduce(_FOLDS.get(op or "", torch.add), columns.unbind())
        if op == "AVG" and is_float:
            reduced = reduced.double() / size
        elif op == "AVG":
            reduced = reduced.div(size, rounding_mode="trunc")
        elif op == "PREMUL_SUM":
            reduced = reduced * PREMUL_FACTOR
        # Each twice over, so that a period may start anywhere.
        self._held, self._reduced = (p.repeat(2).to(dtype).to(device) for p in (held, reduced))
        self.tolerance = 0.0
        """The relative error that a right result may have."""
        if op == "AVG" and is_float and size & (size - 1):
            # Only here is there rounding: NCCL multiplies each term by a rounded 1 / size.
            self.tolerance = (terms + 3) * torch.finfo(dtype).eps / 2

    def parts(self, collective: str, number: int) -> tuple[list[Part], list[Part]]:
        """Return the parts of this rank's input, and those of its right result."""
        return parts_of(collective, self._rank, self._size, self.root(number))

    def root(self, number: int) -> int:
        return number % self._size

    def period(self, part: Part, length: int, number: int) -> Tensor:
        """Return the pattern that a part of `length` elements repeats."""
        pattern = self._reduced if part.source is None else self._held
        start = number + part.target * length
        if part.source and not self._op:
            start += _BY_RANK * part.source
        return pattern[start % PERIOD :][:PERIOD]

    def tensors(self, collective: str, length: int, number: int) -> list[list[Tensor]]:
        """Return this rank's input and its right result, each as a new tensor for each part."""
        periods = -(-length // PERIOD)
        return [
            [torch.cat([self.period(part, length, number)] * periods)[:length] for part in parts]
            for parts in self.parts(collective, number)
        ]


def _noise(dtype: torch.dtype, op: str | None, terms: int) -> Tensor:
    """Return a period of random numbers, of which `terms` can be reduced without a loss."""
    seeded = torch.Generator().manual_seed(0)
    noise = torch.randint(1 << 62, [PERIOD], generator=seeded, device="cpu")
    if dtype == torch.bool:
        return (noise % 4).clamp(max=1)
    if op == "PRODUCT":
        return 1 + noise % 2
    if (op, dtype) == ("AVG", torch.float16):  # Their mean fits the dtype, and their sum does not.
        return 1024 * (33 + noise % 31)
    if dtype.is_floating_point or dtype.is_complex:
        # float32 could hold more, but would then round a small error away.
        return 1 + noise % (int(min(2 / torch.finfo(dtype).eps, 1 << 16)) // terms)
    return 1 + noise % (torch.iinfo(dtype).max // 2 // terms)


def _has_a_sign(dtype: torch.dtype) -> bool:
    return bool(torch.tensor(-1, device="cpu").to(dtype).to(torch.complex128).real == -1)
