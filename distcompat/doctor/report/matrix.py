"""A backend's verdicts in a table small enough for a terminal, before and after the fallbacks."""

from typing import Any

from distcompat.plan.cells import UNCOALESCED

COLUMNS = ("any", "AVG", "PRE", "ORD", "BIT", "TYP", "LAY")
LEGEND = (
    "any: SUM or a plain move, on float32. PRE: PREMUL_SUM. ORD: PRODUCT, MIN, MAX. BIT: bitwise "
    "ops. TYP: other dtypes. LAY: layouts and shapes. NO: refused. BAD: silently wrong. ??: "
    "distrusted. fix: repaired. -: untested."
)

_OPS = {"AVG": "AVG", "PREMUL_SUM": "PRE", "PRODUCT": "ORD", "MIN": "ORD", "MAX": "ORD"}
_BEFORE = {"untested": "-", "native": "ok", "distrusted": "??", "refused": "NO", "wrong": "BAD"}
_ORDER = ("", "-", "ok", "fix", "??", "NO", "BAD")


def rows(verdicts: list[dict[str, Any]]) -> dict[str, tuple[list[str], list[str]]]:
    """For each collective, the worst mark in each column."""
    table: dict[str, tuple[list[str], list[str]]] = {}
    for row in verdicts:
        name = "coalesced forms" if row["collective"] in UNCOALESCED else row["collective"]
        before = _BEFORE.get(row["status"], "??")
        after = (
            before
            if before in ("ok", "-")
            else "fix"
            if row["fallbacks"]
            else before.replace("BAD", "NO")
        )
        sides = table.setdefault(name, ([""] * len(COLUMNS), [""] * len(COLUMNS)))
        column = COLUMNS.index(_column(row))
        for side, mark in zip(sides, (before, after), strict=True):
            side[column] = max(side[column], mark, key=_ORDER.index)
    return table


def _column(row: dict[str, Any]) -> str:
    op = row["op"] or "SUM"
    if row["trait"]:
        return "LAY"
    if row["dtype"] not in (None, "int32" if op.startswith("B") else "float32"):
        return "TYP"
    return "BIT" if op.startswith("B") else _OPS.get(op, "any")
