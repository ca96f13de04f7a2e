"""The catalogue of known faults, which covers what the probe cannot see or has not tried."""

from collections.abc import Collection, Iterable

from distcompat.faults import (
    ccl,
    gloo,
    hccl,
    mooncake,
    mpi,
    nccl,
    other_vendors,
    pytorch,
    ucc,
    xccl,
    xla,
)
from distcompat.faults.fault import Fault, Situation
from distcompat.plan.cells import Cell, TensorTrait
from distcompat.plan.verdicts import CATALOGUE, UNTESTED, Status, Verdict, Verdicts

FAMILIES: dict[str, tuple[Fault, ...]] = {
    "torch itself": pytorch.FAULTS,
    "gloo": gloo.FAULTS,
    "NCCL and RCCL": nccl.FAULTS,
    "XCCL and oneCCL": xccl.FAULTS,
    "ccl (oneccl_bindings_for_pytorch) and IPEX": ccl.FAULTS,
    "XLA and Neuron": xla.FAULTS,
    "MPI": mpi.FAULTS,
    "UCC": ucc.FAULTS,
    "HCCL (Ascend and Gaudi)": hccl.FAULTS,
    "TorchTPU, native Neuron, MUSA and MLU": other_vendors.FAULTS,
    "mooncake": mooncake.FAULTS,
}
BY_ID = {fault.id: fault for family in FAMILIES.values() for fault in family}


def affecting(situations: Collection[Situation]) -> list[Fault]:
    return [fault for fault in BY_ID.values() if any(map(fault.affects, situations))]


def hangs(situations: Collection[Situation]) -> list[Fault]:
    """Return the known hangs that the backends and versions allow, whatever else they need."""
    return [one for one in BY_ID.values() if one.hangs and any(map(one.may_affect, situations))]


def judge(
    cells: Iterable[Cell], measured: Verdicts, situations: Collection[Situation]
) -> dict[Cell, Verdict]:
    """Return each cell's verdict: the measured one, unless a known fault overrules it.

    A fault that affects any of the situations makes an untested cell distrusted. A cell that passed
    the probe is distrusted only for a fault that escapes the probe.
    """
    covering = [(fault, fault.covers) for fault in affecting(situations) if fault.covers]
    applying = {
        Status.UNTESTED: covering,
        Status.NATIVE: [(fault, covers) for fault, covers in covering if fault.escapes_probe],
    }
    verdicts = {}
    for cell in cells:
        verdicts[cell] = measured.get(cell, UNTESTED)
        for fault, covers in applying.get(verdicts[cell].status, ()):
            if covers(cell):
                verdicts[cell] = Verdict(Status.DISTRUSTED, fault.id, CATALOGUE)
                break
    return verdicts


def cleared(verdicts: Verdicts, situation: Situation) -> set[str]:
    """Return the ids of the faults that may apply, but whose calls have all been judged native."""
    ids = set()
    for fault in BY_ID.values():
        if fault.covers and fault.may_affect(situation):
            statuses = {verdict.status for cell, verdict in verdicts.items() if fault.covers(cell)}
            if statuses == {Status.NATIVE} and not fault.escapes_probe:
                ids.add(fault.id)
    return ids


def sure_gaps(cells: Iterable[Cell], situation: Situation) -> dict[Cell, Verdict]:
    """Return the verdicts for a group whose ranks have not agreed on a plan.

    A peer may run stock torch there, so a cell is distrusted only if it is certain to fail. A
    transposed tensor never is, since it arrives intact if the peer has the same strides.
    """
    sure = [fault for fault in BY_ID.values() if fault.is_sure(situation)]
    verdicts = dict.fromkeys(cells, UNTESTED)
    for cell in verdicts:
        fault = next((fault for fault in sure if fault.covers and fault.covers(cell)), None)
        if fault and cell.trait is not TensorTrait.TRANSPOSED:
            verdicts[cell] = Verdict(Status.DISTRUSTED, fault.id, CATALOGUE)
    return verdicts
