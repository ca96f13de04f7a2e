"""Finds calls whose arguments match, but that carry different values on different ranks.

Either the ranks made the same calls in different orders, or FSDP2 gathered different modules.
"""

from collections.abc import Iterator, Mapping

from distcompat.watch.census import Census, Made
from distcompat.watch.findings import Finding, FindingId, call_at, minority
from distcompat.watch.snapshot import Origin

_LONGEST_RUN = 32
_SAME_ORDER = (
    "The backend pairs calls by their order alone, so these values have been mixed. Make the calls "
    "in the same order on every rank, for example by sorting a dictionary's keys."
)
_SAME_MODULES = (
    "Each rank has been given shards of another module's weights. Under FSDP2 every rank must run "
    "the same modules in the same order, or such modules must be sharded together, as one."
)

History = Mapping[int, Made]


def different_sites(census: Census, name: str, histories: Mapping[int, History]) -> Finding | None:
    """Find matching calls that the ranks made in different orders or for different modules.

    ``histories`` holds those of a few ranks, no two of which have the same digest.
    """
    (_, first), *others = histories.items()
    for _, other in others:
        for index in sorted(first.keys() & other.keys()):
            one, another = first[index], other[index]
            modules = {one.origin.module, another.origin.module}
            if len(modules) > 1 and all(modules) and one.at == another.at:
                return _finding(census, name, range(index, index + 1), "module", _SAME_MODULES)
        for label in ("names", "context"):
            if run := next(_reordered(first, other, label), None):
                return _finding(census, name, run, label, _SAME_ORDER)
    return None


def _reordered(one: History, other: History, label: str) -> Iterator[range]:
    """Yield each run of like calls that two ranks made from the same statements in two orders.

    ``label`` names the field of `Origin` that identifies a statement.
    """
    for start in sorted(one.keys() & other.keys()):
        if getattr(one[start].origin, label) == getattr(other[start].origin, label):
            continue
        ours, theirs = [], []
        for index in range(start, start + _LONGEST_RUN):
            if index not in one or index not in other:
                break
            if not _goes_on(one, start, index) or not _goes_on(other, start, index):
                break
            ours.append(getattr(one[index].origin, label))
            theirs.append(getattr(other[index].origin, label))
            if sorted(ours) == sorted(theirs):
                yield range(start, index + 1)
                break


def _goes_on(history: History, start: int, index: int) -> bool:
    """Whether a call is like the run's first, and follows it with no branch or other call between.

    Ranks that take turns at the two branches of an ``if`` also make the same calls in two orders,
    and that is correct.
    """
    first, made = history[start], history[index]
    is_alike = made.call.signature == first.call.signature and made.at - first.at <= index - start
    # A future's callback runs on the script's thread or on the backend's, where it has no path.
    return is_alike and bool(made.origin.path) and _is_straight(first.origin, made.origin)


def _is_straight(one: Origin, other: Origin) -> bool:
    """Whether no branch lies between two calls.

    That is so if their stacks diverge within one basic block, or into two different functions.
    """
    for ours, theirs in zip(one.path.split(), other.path.split(), strict=False):
        if ours != theirs:
            (*our_code, our_block, _), (*their_code, their_block, _) = (
                f"..{step}".split(".") for step in (ours, theirs)
            )
            return our_code != their_code or our_block == their_block
    return True


def _finding(census: Census, name: str, run: range, label: str, advice: str) -> Finding | None:
    """Build the finding for a run of calls, or return None until enough ranks have made them."""
    if not census.have_all_made(name, run[-1]):
        return None
    histories = ((rank, census.history(rank, name)) for rank in census.tracks[name])
    runs = {r: [history[i] for i in run] for r, history in histories if set(run) <= history.keys()}
    labels = {
        rank: tuple(getattr(one.origin, label) for one in made) for rank, made in runs.items()
    }
    common = set.intersection(*(set(text.split()) for made in labels.values() for text in made))

    def describe(made: Made) -> str:
        words = [word for word in getattr(made.origin, label).split() if word not in common]
        return call_at(made.call) + (f" ({' '.join(words)})" if label != "module" else "")

    states = {rank: "; then ".join(map(describe, made[:3])) for rank, made in runs.items()}
    what = (
        "gathered different modules" if label == "module" else "made the same calls in two orders"
    )
    summary = f"the ranks of group {census.any_of(name).label} {what}, at its call {run[0]:,}."
    odd = minority(labels)
    return census.finding(FindingId.CALL_SITES_DIFFER, name, odd, summary, states, advice)
