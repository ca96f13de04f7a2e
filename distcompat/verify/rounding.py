"""Distinguishes a rank with a wrong result from a backend that rounds differently on each rank."""

import torch

from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import DTYPES, Collective, Op
from distcompat.verify.check import Checked
from distcompat.verify.digests import bits, constant
from distcompat.verify.exchange import HEAD, Link

_FEWEST, _MOST = 256, 1 << 18


def differs_by_rank(link: Link, checked: Checked) -> bool:
    """Whether the backend rounds an all-reduce differently on each rank. All ranks must call this.

    It all-reduces numbers that nearly always need rounding. A different order of addition then
    changes the last bits of many results, whereas a fault changes few results, or all their bits.
    """
    _, op, name, _ = checked.cell
    dtype = TORCH_DTYPES[DTYPES[str(name)].real or str(name)]
    generator = torch.Generator().manual_seed(link.rank)
    length = min(max(checked.elements, _FEWEST), _MOST)
    numbers = torch.rand(length, generator=generator, dtype=torch.float64, device="cpu")
    numbers = 1 + (numbers - 0.5) / link.size if op is Op.PRODUCT else numbers
    call = Call(Collective.ALL_REDUCE, link.rank, link.size, [], [], op, 0.3)
    result = link.result(link.sum(constant(numbers.to(dtype), link.device), call))
    own = constant(bits(result)[:: length // _FEWEST][:_FEWEST].long().contiguous(), link.device)
    rows = link.rows(link.gather(link.row([own], turn=0)), turn=0)
    found = rows.words[:, HEAD:]
    # For positive floats, subtracting the bits gives the distance in units of the last place.
    apart = found.amax(0) - found.amin(0)
    is_rounding = (apart > 0) & (apart <= 2 * link.size)
    return bool(rows.is_intact.all() and is_rounding.sum() >= _FEWEST // 32)
