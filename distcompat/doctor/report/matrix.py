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
    """Return each collective's worst mark in each column, before and after the fallbacks."""
    table: dict[str, tuple[list[str], list[str]]] = {}
    for row in verdicts:
        name = "coalesced forms" if row["collective"] in UNCOALESCED else row["collective"]
        before = _BEFORE.get(row["status"], "??")
        after = before.replace("BAD", "NO")  # A wrong call that has no fallback raises.
        if row["fallbacks"] and before not in ("ok", "-"):
            after = "fix"
        sides = table.setdefault(name, ([""] * len(COLUMNS), [""] * len(COLUMNS)))
        column = COLUMNS.index(_column(row))
        for side, mark in zip(sides, (before, after), strict=True):
            side[column] = max(side[column], mark, key=_ORDER.index)
    return table


def _column(row: dict[str, Any]) -> str:
    op = row["op"] or "SUM"
    if row["trait"]:
        return "LAY"
    is_bitwise = op.startswith("B")
    usual_dtype = "int32" if is_bitwise else "float32"
    if row["dtype"] not in (None, usual_dtype):
        return "TYP"
    return "BIT" if is_bitwise else _OPS.get(op, "any")
