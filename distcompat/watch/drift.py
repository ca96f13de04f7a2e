"""Finds replicated parameters whose values differ between ranks."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from distcompat.errors import counted, name_ranks
from distcompat.watch.census import Census
from distcompat.watch.findings import Finding, FindingId, minority
from distcompat.watch.snapshot import Measure

Row = tuple[float, ...]

_ROUNDING = 2e-6
"""The drift allowed for rounding, as a share of a parameter's norm.

It is multiplied by the square root of the number of steps. Ranks need not round alike.
"""
_NORM_ROUNDING = 1e-3
"""The relative error allowed in a norm, which on a CPU depends on the number of threads."""
_MOST_OPENED = 8
_STEPS_WHILE_RUNNING, _STEPS_AT_CHECK, _STEPS_AT_THE_END = 100, 10, 2

_FROM_THE_START = (
    "They differed before the first step, so the ranks began from different seeds or checkpoints. "
    "Give every rank the same seed before the model is built, or broadcast its weights."
)
_LATER = (
    "Look for code that changes the weights, the gradients or the learning rate on some ranks "
    "only, such as a skipped optimizer step, or clipping by a norm that differs by rank."
)


def drifts(census: Census) -> Iterator[Finding]:
    """Yield a finding if replicas differ, or if the ranks train without ever communicating."""
    if found := different_replicas(census) or _never_reduced(census):
        yield found


def different_replicas(census: Census, only_checked: bool = False) -> Finding | None:
    """Find parameters that differ now, and report the earliest measure since which they have.

    With ``only_checked``, use only what ``check()`` has just measured.
    """
    by_key: dict[str, dict[int, str]] = {}
    for rank in sorted(census.snapshots):
        for key, digest in census.snapshots[rank].replicas.items():
            if not only_checked or key in census.snapshots[rank].checked_replicas:
                by_key.setdefault(key, {})[rank] = digest
    series = _in_order(census, {key for key, digests in by_key.items() if len(digests) > 1})
    # Only the latest measure decides, because a script may step once and then load a checkpoint.
    unequal = [keys for keys in series if len(set(by_key[keys[-1]].values())) > 1]
    # Take the judging rank's own parameters first, because it knows their names.
    unequal.sort(key=lambda keys: census.rank not in by_key[keys[-1]])
    for keys in unequal[:_MOST_OPENED]:
        latest = _compare(census, keys[-1], by_key[keys[-1]])
        if latest and (latest.steps or census.is_checking):
            earlier = (_compare(census, key, by_key[key]) for key in reversed(keys[:-1]))
            *_, first = latest, *itertools.takewhile(bool, earlier)
            return _finding(census, first or latest)
    return None


def _in_order(census: Census, keys: set[str]) -> list[list[str]]:
    """Return, for each set of parameters, the keys of its measures from earliest to latest.

    Each rank lists its last few measures in order, but some lists go further back than others.
    """
    series: dict[str, list[str]] = {}
    for rank in sorted(census.snapshots):
        following: dict[str, str] = {}
        for key in filter(keys.__contains__, reversed(census.snapshots[rank].replicas)):
            name = key.partition("/")[0]
            known = series.setdefault(name, [])
            if key not in known:
                known.insert(known.index(following[name]) if name in following else len(known), key)
            following[name] = key
    return list(series.values())


class _Drift(NamedTuple):
    """How one measure differs between ranks."""

    key: str
    steps: int
    apart: list[int]
    """The indices of the parameters that differ."""
    sides: list[Measure]
    """One measure for each distinct value of the first parameter that differs."""
    by_rank: dict[int, int]
    """Each rank's index into ``sides``."""


def _compare(census: Census, key: str, digests: dict[int, str]) -> _Drift | None:
    """Compare the ranks' measures under ``key``. Return None if they differ only by rounding."""
    one_of_each: dict[str, int] = {}
    for rank in sorted(digests, key=lambda rank: rank != census.rank):
        one_of_each.setdefault(digests[rank], rank)
    if len(one_of_each) < 2:
        return None
    opened = {
        digest: census.details(rank).measures.get(key) for digest, rank in one_of_each.items()
    }
    measures = {digest: measure for digest, measure in opened.items() if measure}
    if len({len(measure.figures) for measure in measures.values()}) != 1:
        return None
    first, *rest = measures.values()
    # In a large job, one round seldom has every rank's measure. Three are enough to show the odd
    # one.
    apart = next(filter(None, (_apart(first, other) for other in rest)), None)
    if not apart or not census.is_complete(digests, min(first.replicas, 3)):
        return None
    sides, rows, by_digest = list[Measure](), list[Row](), dict[str, int]()
    for digest in filter(measures.__contains__, dict.fromkeys(digests.values())):
        row = measures[digest].rows()[apart[0]]
        close = (side for side, other in enumerate(rows) if _is_close(row, other, first.steps))
        by_digest[digest] = next(close, len(rows))
        if by_digest[digest] == len(rows):
            sides.append(measures[digest])
            rows.append(row)
    by_rank = {rank: by_digest[digest] for rank, digest in digests.items() if digest in by_digest}
    return _Drift(key, first.steps, apart, sides, by_rank)


def _apart(one: Measure, other: Measure) -> list[int]:
    """Return the indices of the parameters in ``one`` that match no parameter in ``other``.

    DTensors have no names, and two ranks' optimizers may list them in different orders.
    """
    pairs = enumerate(zip(one.rows(), other.rows(), strict=True))
    unequal = {index: pair for index, pair in pairs if not _is_close(*pair, one.steps)}
    theirs = sorted(row for _, row in unequal.values())
    apart = []
    for index, (row, _) in unequal.items():
        at = bisect.bisect(theirs, row)
        if not any(_is_close(row, near, one.steps) for near in theirs[max(0, at - 4) : at + 4]):
            apart.append(index)
    return apart


def _finding(census: Census, drift: _Drift) -> Finding:
    key, steps, apart, sides, by_rank = drift
    index = apart[0]
    name = census.parameter_name(key, index) or f"number {index + 1}"
    more = f", and so do {len(apart) - 1} more" if apart[1:] else ""
    when = f"after {counted(steps, 'step')}" if steps else "before the first step"
    causes = (cause for one in sides for cause in (one.causes.get(index), one.causes.get(-1)))
    return census.finding(
        FindingId.REPLICAS_DIFFER,
        "",
        minority(by_rank),
        f"the parameter {name} differs between its replicas {when}{more}.",
        {rank: f"value {side + 1} of {len(sides)}" for rank, side in by_rank.items()},
        next(filter(None, causes), _LATER if steps else _FROM_THE_START),
        is_proved=True,
    )


def _is_close(one: Row, other: Row, steps: int) -> bool:
    """Whether two parameters' sums and norms are equal, up to ``steps`` steps of rounding."""
    (*ours, our_norm), (*theirs, their_norm) = one, other
    scale = max(map(abs, [our_norm, their_norm, *ours, *theirs]))
    allowed = _ROUNDING * math.sqrt(max(steps, 0) + 1) * scale
    sums_agree = all(abs(a - b) <= allowed for a, b in zip(ours, theirs, strict=True))
    return sums_agree and abs(our_norm - their_norm) <= max(allowed, _NORM_ROUNDING * scale)


def _never_reduced(census: Census) -> Finding | None:
    """Find ranks that step their optimizers but have never reduced or sent a tensor.

    Local SGD sends nothing for many steps, so a job that is still running is given more time.
    """
    snapshots = census.snapshots
    families = {family for snapshot in snapshots.values() for family in snapshot.families}
    if len(snapshots) < census.size or families - {"broadcast"}:
        return None
    if any(snapshot.has_unseen_calls for snapshot in snapshots.values()):
        return None
    # A job that has broadcast began from shared weights, so it is reported only once it ends.
    enough = math.inf if families else _STEPS_WHILE_RUNNING
    if all(snapshot.ended and not snapshot.error for snapshot in snapshots.values()):
        enough = _STEPS_AT_THE_END
    elif not families and all(snapshot.checks for snapshot in snapshots.values()):
        enough = _STEPS_AT_CHECK
    ranks = [rank for rank, snapshot in sorted(snapshots.items()) if snapshot.steps >= enough]
    if len(ranks) < 2:
        return None
    return census.finding(
        FindingId.REPLICAS_DIFFER,
        "never reduced",
        ranks,
        f"{name_ranks(ranks)} step optimizers, but nothing has been reduced or sent between them.",
        {rank: f"optimizer.step, at {snapshots[rank].step_site}" for rank in ranks},
        "Each trains a model of its own. If they are meant to train one together, wrap it in DDP "
        "or fully_shard, and call the wrapper.",
    )
