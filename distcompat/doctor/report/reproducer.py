"""A script that shows a report's wrong results with torch alone. Pure.

Of the report, only numbers and names from this file's own lists reach the script, and the names of
the backend and the device type, which must be plain words.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distcompat.doctor.report import script_parts
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.table import Sweep
from distcompat.errors import InputError
from distcompat.faults.traits import traits_of
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    MEANINGFUL,
    REDUCTIONS,
    SUMS,
    UNCOALESCED,
    Collective,
    Kind,
    Op,
)

_MOST_CASES = 12
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:,-]{0,79}")
_PROBES_REPEATS = 12


class Case(NamedTuple):
    collective: str
    op: str | None
    dtype: str
    trait: str | None
    """A layout, or "large" for values near the dtype's limit."""
    elements: int
    """In each rank's part."""
    repeats: int

    @property
    def is_a_corner(self) -> bool:
        """Stock gloo has always had these wrong. With them, a script for another fault would go on
        failing after its cure, so they are shown only when there is nothing else.
        """
        return bool(self.trait) or (self.op, self.dtype) == ("SUM", "bool")


def script(report: DoctorReport, modules: Sequence[str]) -> str:
    """``modules`` come from the command line: to import what a report names would be to run it."""
    backend, device, verdicts = next(report.verdicts(), ("", "", []))
    ranks, swept = 2, []
    if sweep := report.sweep:
        backend, device, ranks, swept = sweep.backend, sweep.device, sweep.ranks, _of_a_sweep(sweep)
    wrong = [row for row in verdicts if row["status"] == "wrong"]
    probed = [case for row in wrong for case in _of_a_verdict(row, swept)]
    every = [*swept, *probed]
    cases = _varied([case for case in every if not case.is_a_corner] or every)
    if not cases:
        return "# The report has no wrong result that a script could show."
    for name in (backend, device):
        if not _NAME.fullmatch(name):
            raise InputError(f"The report is damaged: {name[:80]!a} is no backend or device type.")
    launch = f"torchrun --nproc-per-node {ranks}"
    if not traits_of(backend).has_store:
        launch = f"mpiexec -n {ranks} python"
    needs = {word for case in cases for word in _needs(case)}
    needs |= set() if device == "cpu" else {"device"}
    start = _only(needs, script_parts.START).format(
        omitted=" The report has others too." if set(every) - set(cases) else "",
        launch=launch,
        imports="".join(f"\nimport {module}" for module in modules),
        backend=backend,
        device=device,
        ranks=ranks,
    )
    calls = (script_parts.CALLS[name] for name in dict.fromkeys(c.collective for c in cases))
    rows = "\n".join(f"    ({c.collective}, {', '.join(map(repr, c[1:]))})," for c in cases)
    return "\n\n\n".join([start, *calls, _only(needs, script_parts.END).replace("CASES", rows)])


def _needs(case: Case) -> Iterator[str]:
    """The words by which `script_parts` marks the lines that this case cannot do without."""
    yield from filter(None, (case.op, case.dtype, case.trait))
    if case.op:
        yield "op"
    if case.op and case.op not in SUMS:
        yield "fold"
    if DTYPES[case.dtype].kind not in (Kind.FLOAT, Kind.COMPLEX):
        yield "integer"
    if case.collective.startswith(("reduce_scatter", "all_gather", "all_to_all")):
        yield "parts"


def _only(needs: set[str], text: str) -> str:
    lines = (line.partition("  #: ") for line in text.split("\n"))
    return "\n".join(code for code, _, word in lines if not word or word in needs)


def _of_a_sweep(sweep: Sweep) -> list[Case]:
    cases = []
    for cell, series in table.by_cell(sweep.rows).items():
        if span := table.wrong_span(series):
            part = max(1, span[0].bytes // table.bytes_of(cell, 1, sweep.ranks))
            names = str(cell.collective), cell.op and str(cell.op), str(cell.dtype)
            cases.append(Case(*names, None, part, table.calls_to_see_again(series)))
    return cases


def _of_a_verdict(row: dict[str, str], swept: list[Case]) -> Iterator[Case]:
    """At the probe's lengths."""
    collective = "send" if row["collective"] == "recv" else row["collective"]
    op, dtype, layout = row["op"], row["dtype"] or "float32", row["trait"]
    if (
        collective not in script_parts.CALLS
        or dtype not in DTYPES
        or layout not in (None, *LAYOUTS)
    ):
        return
    ops: tuple[Op | None, ...] = (None,)
    if collective in REDUCTIONS:
        op, ops = op or "SUM", MEANINGFUL[DTYPES[dtype].kind]
    if op not in ops or DTYPES[dtype].kind is Kind.PACKED:
        return
    # Another dtype or form of a call that the sweep has caught is the same fault.
    single = UNCOALESCED.get(Collective(collective), collective)
    if not any(case[:2] == (single, op) for case in swept):
        # The probe's mean of float16 is one whose sum overflows: gloo-float16-avg-overflows.
        trait = layout or ("large" if (op, dtype) == ("AVG", "float16") else None)
        for elements in (8,) if trait else (7, 1):
            yield Case(collective, op, dtype, trait, elements, _PROBES_REPEATS)


def _varied(cases: list[Case]) -> list[Case]:
    """A few, with one of each collective before a second of any."""
    seen: dict[str, list[Case]] = {}
    for case in dict.fromkeys(cases):
        seen.setdefault(case.collective, []).append(case)
    chosen = sorted(dict.fromkeys(cases), key=lambda case: seen[case.collective].index(case))
    return sorted(chosen[:_MOST_CASES], key=cases.index)
