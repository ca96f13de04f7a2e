"""Summarizes the hundreds of calls that a backend may refuse or get wrong in a few words."""

from collections.abc import Iterator
from typing import Any

from distcompat.errors import counted
from distcompat.plan.cells import DTYPES, Kind

SILENT = "silently wrong"
_STATUSES = {SILENT: ("wrong",), "refused or unsafe": ("refused", "distrusted")}
_TRAITS = {"stacked": "stacked parts", "uneven": "uneven parts", "subgroup": "subgroups"}
_MOST_TOPICS = 6
_USUAL = 20
"""The weight of a call on float32 or bfloat16, which every job uses. Other calls weigh 1."""


def summary(verdicts: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield each outcome, such as "silently wrong, repaired", with the calls that have it."""
    for words, statuses in _STATUSES.items():
        for is_repaired in (False, True):
            rows = [
                row
                for row in verdicts
                if row["status"] in statuses and bool(row["fallbacks"]) == is_repaired
            ]
            if rows:
                outcome = "repaired" if is_repaired else "not repaired"
                yield f"{words}, {outcome}", named(rows, verdicts)


def named(rows: list[dict[str, Any]], verdicts: list[dict[str, Any]]) -> str:
    """Describe ``rows`` by a few topics, such as "AVG" or "reducing float8".

    A wide topic is used only if no call in ``verdicts`` that falls under it is native or untested.
    The topics that cover the most rows come first.
    """
    others = [row for row in verdicts if row["status"] in ("native", "untested")]
    working = {topic for row in others for topic in _topics(row)}
    members: dict[str, set[int]] = {}
    for index, row in enumerate(rows):
        *wider, own = _topics(row)
        for topic in [topic for topic in wider if topic not in working] + [own]:
            members.setdefault(topic, set()).add(index)
    weights = [_USUAL if row["dtype"] in ("float32", "bfloat16") else 1 for row in rows]
    left, chosen = set(range(len(rows))), list[str]()
    while left and len(chosen) < _MOST_TOPICS:
        chosen.append(
            max(members, key=lambda topic: sum(weights[at] for at in members[topic] & left))
        )
        left -= members[chosen[-1]]
    return ", ".join(chosen) + (f" and {counted(len(left), 'other call')}" if left else "")


def _topics(row: dict[str, Any]) -> list[str]:
    """Return the topics that a row falls under, from the widest to the narrowest.

    A trait's narrowest topic is the trait itself, which is worth naming even if some collectives
    handle it.
    """
    collective, op, dtype, trait = (row[key] for key in ("collective", "op", "dtype", "trait"))
    if trait:
        return [collective, _TRAITS.get(trait, f"{trait} tensors")]
    if not dtype:
        return [collective]
    kind = DTYPES[dtype].kind if dtype in DTYPES else None
    if dtype.startswith("float8"):
        family = "float8"
    elif kind is Kind.COMPLEX:
        family = "complex"
    else:
        family = dtype
    dtypes = ["integers"] if kind in (Kind.SIGNED, Kind.UNSIGNED) else []
    dtypes += [family, dtype]
    verb = "reducing" if op else "moving"
    topics = [collective, *([op] if op else []), *dtypes, *(f"{verb} {name}" for name in dtypes)]
    if op:
        topics += [*(f"{op} on {name}" for name in dtypes), f"{op} in {collective}"]
    if op not in (None, "SUM"):
        topics.append(f"every op but SUM in {collective}")
    whole = f"{op} on {dtype} in {collective}" if op else f"{dtype} in {collective}"
    return [*topics, f"{dtype} in {collective}", whole]
