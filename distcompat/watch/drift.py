"""Finding parameters that torch means to be equal on several ranks, and that are not."""

import math
from collections.abc import Iterator

from distcompat.errors import counted, name_ranks
from distcompat.watch.census import Census
from distcompat.watch.findings import Finding, FindingId, minority
from distcompat.watch.snapshot import FIGURES, Measure

_ROUNDING = 2e-6
"""Of a parameter's norm, for each square root of a step. Ranks need not round alike."""
_NORM_ROUNDING = 1e-3
"""On a CPU, a norm's error depends on the number of threads."""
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
    if found := different_replicas(census) or _never_reduced(census):
        yield found


def different_replicas(census: Census, only_checked: bool = False) -> Finding | None:
    """``only_checked``: go by what ``check()`` has just measured, and by nothing earlier."""
    by_key: dict[str, dict[int, str]] = {}
    for rank in sorted(census.snapshots):
        for key, digest in census.snapshots[rank].replicas.items():
            if not only_checked or key in census.snapshots[rank].checked_replicas:
                by_key.setdefault(key, {})[rank] = digest
    unequal = [key for key, digests in by_key.items() if len(set(digests.values())) > 1]
    # A rank can name only its own parameters. Within its own keys, the earliest comes first.
    unequal.sort(key=lambda key: census.rank not in by_key[key])
    for key in unequal[:_MOST_OPENED] + unequal[_MOST_OPENED:][-_MOST_OPENED:]:
        if found := _compare(census, key, by_key[key]):
            return found
    return None


def _compare(census: Census, key: str, digests: dict[int, str]) -> Finding | None:
    one_of_each = {digest: rank for rank, digest in reversed(digests.items())}
    opened = (
        (digest, census.details(rank).measures.get(key)) for digest, rank in one_of_each.items()
    )
    measures = {digest: measure for digest, measure in opened if measure}
    if len({len(measure.figures) for measure in measures.values()}) != 1:
        return None
    first, *rest = measures.values()
    # In a large job, the ranks' measures seldom all meet in one round. Three show the odd one.
    if not census.is_complete(digests, min(first.replicas, 3)):
        return None
    indices = range(len(first.figures) // FIGURES)
    apart = [index for index in indices if not all(_is_close(first, one, index) for one in rest)]
    if not apart:
        return None
    index, sides, values = apart[0], list[Measure](), {}
    for digest, measure in reversed(measures.items()):
        close = (side for side, one in enumerate(sides) if _is_close(one, measure, index))
        values[digest] = next(close, len(sides))
        if values[digest] == len(sides):
            sides.append(measure)
    by_rank = {rank: values[digest] for rank, digest in digests.items() if digest in values}
    name = census.parameter_name(key, index) or f"number {index + 1}"
    more = f", and so do {len(apart) - 1} more" if apart[1:] else ""
    when = f"after {counted(first.steps, 'step')}" if first.steps else "before the first step"
    causes = (cause for one in sides for cause in (one.causes.get(index), one.causes.get(-1)))
    return census.finding(
        FindingId.REPLICAS_DIFFER,
        "",
        minority(by_rank),
        f"the parameter {name} differs between its replicas {when}{more}.",
        {rank: f"value {side + 1} of {len(sides)}" for rank, side in by_rank.items()},
        next(filter(None, causes), _LATER if first.steps else _FROM_THE_START),
        is_proved=True,
    )


def _is_close(one: Measure, other: Measure, index: int) -> bool:
    (*ours, our_norm), (*theirs, their_norm) = (
        measure.figures[index * FIGURES : (index + 1) * FIGURES] for measure in (one, other)
    )
    scale = max(map(abs, [our_norm, their_norm, *ours, *theirs]))
    allowed = _ROUNDING * math.sqrt(max(one.steps, 0) + 1) * scale
    sums_agree = all(abs(a - b) <= allowed for a, b in zip(ours, theirs, strict=True))
    return sums_agree and abs(our_norm - their_norm) <= max(allowed, _NORM_ROUNDING * scale)


def _never_reduced(census: Census) -> Finding | None:
    """Local SGD sends nothing for many steps, so a job that goes on is given time."""
    snapshots = census.snapshots
    families = {family for snapshot in snapshots.values() for family in snapshot.families}
    if len(snapshots) < census.size or families - {"broadcast"}:
        return None
    if any(snapshot.has_unseen_calls for snapshot in snapshots.values()):
        return None
    enough = math.inf if families else _STEPS_WHILE_RUNNING  # It has begun from shared weights.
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
