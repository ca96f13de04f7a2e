"""Finding the one rank, host or link that explains all the bad pairs. Pure."""

from collections import Counter
from collections.abc import Collection, Sequence

from distcompat.doctor.sweep.orders import Members
from distcompat.doctor.sweep.table import Where

Nodes = Sequence[Sequence[int]]
Blame = tuple[Where, list[list[int]]]

_NEARLY_ALL = 0.75
"""A fault that comes and goes may spare a pair by chance."""


def of_pairs(bad: Collection[Members], tried: Collection[Members], nodes: Nodes) -> Blame:
    """Return the place that explains why the ``bad`` pairs are bad, and the others not."""
    host = {rank: index for index, node in enumerate(nodes) for rank in node}
    if len(bad) == len(tried):
        return Where.EVERYWHERE, []
    if len(bad) == 1:
        return Where.LINK, [[rank] for rank in next(iter(bad))]
    if common := set.intersection(*map(set, bad)):
        return Where.RANK, [sorted(common)]
    ends = [{host[rank] for rank in pair} for pair in bad]
    if shared := sorted(set.intersection(*ends)):
        where = Where.HOST if len(shared) == 1 else Where.HOST_LINK
        return where, [list(nodes[index]) for index in shared]
    across = [pair for pair in tried if host[pair[0]] != host[pair[1]]]
    if set(bad) == set(across):
        return Where.NETWORK, []
    if len(bad) >= _NEARLY_ALL * len(tried):
        return Where.EVERYWHERE, []
    met, failed = (Counter(rank for pair in pairs for rank in pair) for pairs in (tried, bad))
    always = {rank for rank, count in failed.items() if count == met[rank]}
    if all(always.intersection(pair) for pair in bad):
        return Where.RANK, [sorted(always)]
    return Where.GROUPS, [list(pair) for pair in sorted(bad)]


def of_lone_ranks(bad: Collection[int], nodes: Nodes) -> Blame | None:
    """Blame the ranks that are bad when they run alone. Return None if none is, or all are."""
    ranks = sorted(bad)
    if not 0 < len(ranks) < sum(map(len, nodes)):
        return None
    is_a_host = len(ranks) > 1 and any(ranks == sorted(node) for node in nodes)
    return Where.HOST if is_a_host else Where.RANK, [ranks]
