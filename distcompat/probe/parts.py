"""Describes what each collective takes from a rank, and what it must give back.

The probe, the doctor's sweep and its reproducer all build their inputs and expected results from
this module. It must import nothing from distcompat, because the reproducer includes a copy of it.
"""

from typing import NamedTuple


class Part(NamedTuple):
    """The values that rank `source` holds for rank `target`, which is 0 if all ranks get them."""

    source: int | None
    """None stands for the reduction of what all the ranks hold."""
    target: int = 0


def parts_of(collective: str, rank: int, size: int, root: int) -> tuple[list[Part], list[Part]]:
    """Return the parts of a rank's input, and the parts of its expected result."""
    own, ranks, is_root = [Part(rank)], range(size), rank == root
    match collective:
        case "all_reduce":
            return own, [Part(None)]
        case "reduce":
            return own, ([Part(None)] if is_root else [])
        case "reduce_scatter" | "reduce_scatter_tensor":
            return [Part(rank, target) for target in ranks], [Part(None, rank)]
        case "broadcast":
            return own, [Part(root)]
        case "all_gather" | "all_gather_into_tensor":
            return own, [Part(source) for source in ranks]
        case "gather" | "gather_into_tensor":
            return own, [Part(source) for source in ranks if is_root]
        case "scatter":
            return [Part(rank, target) for target in ranks if is_root], [Part(root, rank)]
        case "all_to_all" | "all_to_all_single":
            return [Part(rank, other) for other in ranks], [Part(other, rank) for other in ranks]
        case "send" | "recv":  # From rank 0 to rank 1. Other ranks take no part.
            sent = [Part(0, 1)] if rank == 0 else []
            received = [Part(0, 1)] if rank == 1 else []
            return sent, received
    raise ValueError(f"{collective} has no parts")
