"""Naming ranks and their hosts in a finding."""

from collections.abc import Callable, Collection, Mapping

from distcompat.doctor.run.progress import Progress
from distcompat.errors import name_ranks

Ranks = Mapping[int, Progress]


def grouped(ranks: Ranks, key: Callable[[Progress], str]) -> dict[str, list[int]]:
    """Return the ranks by the value that ``key`` gives for each."""
    groups: dict[str, list[int]] = {}
    for rank, progress in ranks.items():
        groups.setdefault(key(progress), []).append(rank)
    return groups


def where(members: Collection[int], ranks: Ranks) -> str:
    """Name some ranks and their hosts, as in "rank 1 (on n01)"."""
    hosts = list(dict.fromkeys(filter(None, (host_of(rank, ranks) for rank in members))))
    shown = ", ".join(hosts[:8])
    if len(hosts) > 8:
        shown += f", {len(hosts) - 8} more"
    return f"{name_ranks(members)} ({f'on {shown}' if hosts else 'host unknown'})"


def host_of(rank: int, ranks: Ranks) -> str:
    """Return a rank's host.

    For a rank that never reported, use the host of a neighbour that the launcher put beside it.
    """
    neighbours = (ranks[r] for r in range(rank - 16, rank + 17) if r in ranks)
    return ranks[rank].host or next(
        (p.host for p in neighbours if rank in p.hello.get("node", ())), ""
    )
