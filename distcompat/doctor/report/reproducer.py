"""Prints script.py with a report's wrong calls as its cases, to be run with torch alone.

Of the report, only numbers and names from this file's own lists reach the script, and the names of
the backend and the device type, which must be plain words.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.table import Sweep
from distcompat.environment.components import Component
from distcompat.errors import InputError
from distcompat.faults.traits import traits_of
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    MEANINGFUL,
    REDUCTIONS,
    UNCOALESCED,
    Cell,
    Collective,
    Kind,
    Op,
    in_subgroups,
)
from distcompat.xla import replica_groups

_MOST_CASES = 12
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:,-]{0,79}")
_PROBES_REPEATS = 12
_SETTING = re.compile(r"(?m)^([A-Z]+)(?:: .*)? = .*")
_IMPORT = re.compile(r"(?m)^(?:from|import) .*")
_CARRIED = ("probe/parts.py", "doctor/sweep/values.py")
"""What the script imports from distcompat. Each is copied from below its own imports, so the script
must have those too.
"""
_CARRIED_FOR_XLA = ("doctor/xla/calls.py", "xla/cpu_threads.py")
_NOTHING = "# The report has no wrong result that a script could show."
_REPLICAS_WITH_SUBGROUPS, _MOST_REPLICAS = 4, 1 << 16
COLLECTIVES = sorted(
    {str(collective) for collective in Collective}
    - {"recv", "barrier", "collective_permute", "gather_into_tensor", "all_gather_coalesced"}
)
"""The collectives that the script can call."""


class Case(NamedTuple):
    collective: str
    op: str | None
    dtype: str
    layout: str | None
    elements: int
    """The length of each rank's part."""
    repeats: int

    @property
    def is_a_corner(self) -> bool:
        """Whether this is a call that stock gloo has always had wrong.

        With such calls, a script for another fault would go on failing after its cure. So they are
        shown only when there is nothing else.
        """
        return bool(self.layout) or (self.op, self.dtype) in (("SUM", "bool"), ("AVG", "float16"))


def script(report: DoctorReport, modules: Sequence[str]) -> str:
    """Return a script that shows a report's wrong calls.

    ``modules`` come from the command line, since to import what a report names would be to run it.
    """
    backend, device, verdicts = next(report.verdicts(), ("", "", []))
    ranks, swept = 2, []
    if sweep := report.sweep:
        backend, device, ranks, swept = sweep.backend, sweep.device, sweep.ranks, _of_a_sweep(sweep)
    wrong = [row for row in verdicts if row["status"] == "wrong"]
    if backend == "xla":
        return _for_xla(report, wrong, modules)
    probed = [case for row in wrong for case in _of_a_verdict(row, swept)]
    every = [*swept, *probed]
    cases = _varied([case for case in every if not case.is_a_corner] or every)
    if not cases:
        return _NOTHING
    for name in (backend, device):
        if not _NAME.fullmatch(name):
            raise InputError(f"The report is damaged: {name[:80]!a} is no backend or device type.")
    launch = f"torchrun --nproc-per-node {ranks}"
    if not traits_of(backend).has_store:
        launch = f"mpiexec -n {ranks} python"
    rows = "".join(f"    {tuple(case)!r},\n" for case in cases)
    omitted = "    # The report has others too.\n" if set(every) - set(cases) else ""
    settings = {
        "BACKEND": repr(backend),
        "DEVICE": repr(device),
        "MODULES": repr(list(modules)),
        "RANKS": repr(ranks),
        "CASES": f"[\n{rows}{omitted}]",
    }
    text = _filled_in("doctor/report/script.py", settings, _CARRIED)
    return text.replace("torchrun --nproc-per-node 2", launch, 1)


def _for_xla(report: DoctorReport, wrong: list[dict[str, str]], modules: Sequence[str]) -> str:
    ranks = report.sweep.ranks if report.sweep else _REPLICAS_WITH_SUBGROUPS
    if ranks > _MOST_REPLICAS:
        raise InputError(f"The report is damaged: it has {ranks} replicas.")
    layouts = replica_groups.to_try(ranks, Component.LIBNEURONXLA in report.versions)
    world: list[list[list[int]]] = [[]]
    cases = [
        (*case[:3], groups, case.elements)
        for sweep, groups in ((report.sweep, world), (report.subgroup_sweep, layouts))
        for case in (_of_a_sweep(sweep) if sweep else ())
    ]
    probed = {Cell.of(*(row[part] for part in Cell._fields)) for row in wrong}
    for cell in (cell for cell in table.CELLS if cell.dtype == "float32" and cell.op is not Op.AVG):
        is_swept = any(case[0] == cell.collective for case in cases)
        if in_subgroups(cell.collective) in probed and not is_swept:
            cases.append((str(cell.collective), cell.op and str(cell.op), "float32", layouts, 7))
    if Cell(Collective.PERMUTE) in probed:
        cases.append((str(Collective.PERMUTE), None, "float32", world, 7))
    if not cases:
        return _NOTHING
    rows = "".join(f"    {case!r},\n" for case in cases)
    settings = {"MODULES": repr(list(modules)), "RANKS": repr(ranks), "CASES": f"[\n{rows}]"}
    return _filled_in("doctor/xla/script.py", settings, (*_CARRIED, *_CARRIED_FOR_XLA))


def _filled_in(script: str, settings: Mapping[str, str], imported: Sequence[str]) -> str:
    """Return a script with these settings, and with the code that it imports from distcompat."""
    text = re.sub(r"(?m)^(from distcompat\..*\n)+\n", "", _source(script))
    text = _SETTING.sub(lambda line: f"{line[1]} = {settings[line[1]]}", text)
    carried = [_IMPORT.split(_source(path))[-1].strip() for path in imported]
    return text.replace("class Case(", "\n\n\n".join([*carried, "class Case("])).rstrip()


def _source(path: str) -> str:
    return resources.files("distcompat").joinpath(path).read_text()


def _of_a_sweep(sweep: Sweep) -> list[Case]:
    cases = []
    for cell, series in table.by_cell(sweep.rows).items():
        if span := table.wrong_span(series):
            part = max(1, span[0].bytes // table.bytes_of(cell, 1, sweep.ranks))
            names = str(cell.collective), cell.op and str(cell.op), str(cell.dtype)
            cases.append(Case(*names, None, part, table.calls_to_see_again(series)))
    return cases


def _of_a_verdict(row: dict[str, str], swept: list[Case]) -> Iterator[Case]:
    """Yield the cases for one wrong verdict, at the lengths that the probe tries."""
    collective = "send" if row["collective"] == "recv" else row["collective"]
    op, dtype, layout = row["op"], row["dtype"] or "float32", row["trait"]
    if collective not in COLLECTIVES or dtype not in DTYPES or layout not in (None, *LAYOUTS):
        return
    ops: tuple[Op | None, ...] = (None,)
    if collective in REDUCTIONS:
        op, ops = op or "SUM", MEANINGFUL[DTYPES[dtype].kind]
    if op not in ops or DTYPES[dtype].kind is Kind.PACKED:
        return
    # Another dtype or form of a call that the sweep has caught is the same fault.
    single = UNCOALESCED.get(Collective(collective), collective)
    if not any(case[:2] == (single, op) for case in swept):
        for elements in (8,) if layout else (7, 1):
            yield Case(collective, op, dtype, layout, elements, _PROBES_REPEATS)


def _varied(cases: list[Case]) -> list[Case]:
    """Choose a few cases, with one of each collective before a second of any."""
    seen: dict[str, list[Case]] = {}
    for case in dict.fromkeys(cases):
        seen.setdefault(case.collective, []).append(case)
    chosen = sorted(dict.fromkeys(cases), key=lambda case: seen[case.collective].index(case))
    return sorted(chosen[:_MOST_CASES], key=cases.index)
