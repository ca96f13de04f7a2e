"""Ways to split a job into small groups, so that a few rounds reach every rank. Pure."""

import itertools
from collections.abc import Sequence

from distcompat.doctor.sweep.orders import Members

Round = list[Members]
"""Disjoint groups."""


def rings(nodes: Sequence[Sequence[int]]) -> list[Round]:
    """Return up to six rounds of pairs, in which every rank meets two others, and other hosts."""
    by_host = [rank for node in nodes for rank in node]
    across = [rank for tier in itertools.zip_longest(*nodes) for rank in tier if rank is not None]
    seen: set[Members] = set()
    rounds = []
    for order in (by_host, across):
        edges = [tuple(sorted(pair)) for pair in itertools.pairwise([*order, order[0]])]
        odd_one = [edges.pop()] if len(edges) % 2 else []
        for pairs in (edges[::2], edges[1::2], odd_one):
            if new := [pair for pair in pairs if pair not in seen]:
                seen.update(new)
                rounds.append(new)
    return rounds


def halves(members: Members) -> list[Round]:
    """Return three rounds of half-sized groups, of which one holds any two of the members."""
    count = min(4, len(members))
    bounds = [len(members) * index // count for index in range(count + 1)]
    quarters = [members[start:end] for start, end in itertools.pairwise(bounds)]
    matchings = [((0, 1), (2, 3)), ((0, 2), (1, 3)), ((0, 3), (1, 2))]
    return [[quarters[a] + quarters[b] for a, b in pairs if b < count] for pairs in matchings]
