"""Checks a collective that only moves data, by comparing digests of what was sent and received."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from distcompat.errors import name_ranks
from distcompat.plan.calls import Call
from distcompat.plan.cells import Collective
from distcompat.verify.digests import digests, weights
from distcompat.verify.outcome import Outcome

_SPLIT_INPUTS = (Collective.SCATTER, Collective.ALL_TO_ALL, Collective.ALL_TO_ALL_SINGLE)
_ONE_SOURCE = (Collective.BROADCAST, Collective.SCATTER)
_ONE_TARGET = (Collective.GATHER, Collective.GATHER_TENSOR)


def record_sent(call: Call, into: Tensor) -> None:
    """Add to ``into`` the digest of what this rank sends to each rank."""
    for index, single in enumerate(call.uncoalesced()):
        if single.inputs and single.collective in _SPLIT_INPUTS:
            _fold(_by_peer(single.inputs, single.input_splits, call.size), index, into)
        elif single.inputs:
            only = single.peer if single.collective in _ONE_TARGET else None
            _fold(_spread(digests(single.inputs[0]), call.size, only), index, into)


def record_received(call: Call, into: Tensor) -> None:
    """Add to ``into`` the digest of what this rank received from each rank."""
    for index, single in enumerate(call.uncoalesced()):
        if single.collective in _ONE_SOURCE:
            # A broadcast's root has no output, and its tensor must stay as it was.
            (own,) = single.outputs or single.inputs
            _fold(_spread(digests(own), call.size, single.peer), index, into)
        elif single.outputs:
            _fold(_by_peer(single.outputs, single.output_splits, call.size), index, into)


def _by_peer(tensors: list[Tensor], splits: tuple[int, ...], size: int) -> Tensor:
    """Return one digest for each rank, from a list of tensors or from one tensor's splits."""
    if len(tensors) == size:
        return torch.cat([digests(tensor) for tensor in tensors])
    if len(set(splits)) <= 1:
        return digests(tensors[0], size)
    ends = itertools.pairwise([0, *itertools.accumulate(splits)])
    return torch.cat([digests(tensors[0], rows=slice(*pair)) for pair in ends])


def _spread(digest: Tensor, size: int, only: int | None) -> Tensor:
    """Repeat one digest for every rank, or give it to rank ``only`` and zero to the rest."""
    if only is None:
        return digest.expand(size)
    spread = digest.new_zeros(size)
    spread[only : only + 1] = digest
    return spread


def _fold(by_peer: Tensor, index: int, into: Tensor) -> None:
    """Add the digests of a call's tensor number ``index`` to the record.

    A coalesced call's tensors share the record's words, and so do the ranks of a very large group.
    """
    into.add_(_folded(by_peer, len(into)), alpha=2 * index + 1)


def _folded(by_rank: Tensor, classes: int) -> Tensor:
    """Shrink dimension 0 to ``classes`` by a weighted sum of the ranks equal modulo ``classes``."""
    if len(by_rank) == classes:
        return by_rank
    rounds, rest = -(-len(by_rank) // classes), by_rank.shape[1:]
    padded = by_rank.new_zeros(rounds * classes, *rest)
    padded[: len(by_rank)] = by_rank
    odd = torch.arange(1, 2 * rounds, 2, device=by_rank.device) * weights(by_rank.device)[0]
    return (padded.view(rounds, -1) * odd[:, None]).sum(0).view(classes, *rest)


def judge(sent: Tensor, received: Tensor, ranks: Sequence[int]) -> Outcome | None:
    """Return what differs between ``sent`` and ``received``, which have a row for each rank."""
    classes = sent.shape[1]
    expected, got = _folded(sent, classes), _folded(received, classes).t()
    pairs = (expected != got).nonzero().tolist()
    if not pairs:
        return None
    source, target = pairs[0]
    values = (
        f"digest {int(got[source, target]) % (1 << 64):016x}, "
        f"expected {int(expected[source, target]) % (1 << 64):016x}"
    )
    if classes < len(ranks):
        return Outcome(True, f"What arrived is not what was sent: got {values}.")
    sources, targets = ({ranks[pair[side]] for pair in pairs} for side in (0, 1))
    text = (
        f"What {name_ranks(targets)} received from {name_ranks(sources)} is not what was sent. "
        f"Rank {ranks[target]} got {values}."
    )
    # If several ranks got wrong data from one sender, blame the sender. If one rank got it, blame
    # that rank, and also the sender if it sent to nobody else.
    if len(targets) == 1:
        is_ambiguous = len(sources) == 1 and int((expected[source] != 0).sum()) == 1
        return Outcome(True, text, tuple(sorted(targets | sources if is_ambiguous else targets)))
    return Outcome(True, text, tuple(sources) if len(sources) == 1 else ())
