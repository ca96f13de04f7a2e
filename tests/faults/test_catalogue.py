"""Each fault is complete, and applies to the stacks that its source names and to no others."""

import re
from collections import Counter

import catalogue_page
import pytest
import torch

from distcompat.c10d.spelling import LOCAL_GRID
from distcompat.fallbacks import executor
from distcompat.fallbacks.pending import Pending
from distcompat.faults import catalogue
from distcompat.faults.fault import Condition, Situation
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import Cell
from distcompat.plan.plan import make_plan
from distcompat.plan.verdicts import NATIVE
from distcompat.probe.cases import Case, Trial
from distcompat.xla.probe import CELLS as XLA_CELLS

pytestmark = pytest.mark.stack_independent

IPEX = "intel-extension-for-pytorch"
EVERY_CONDITION = frozenset(Condition)


def stack(backend, versions, conditions=EVERY_CONDITION):
    pairs = dict(pair.split("=") for pair in versions.split())
    device = {"xccl": "xpu", "hccl": "npu", "nccl": "cuda"}.get(backend, "cpu")
    return Situation(backend, device, {"torch": "2.10.0", **pairs}, conditions)


def test_every_fault_is_complete_and_has_an_id_of_its_own():
    listed = [fault for family in catalogue.FAMILIES.values() for fault in family]
    assert len(listed) == len(catalogue.BY_ID)
    for fault in listed:
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", fault.id)
        assert fault.symptom.endswith(".") and fault.cure.endswith("."), fault.id
        assert re.fullmatch(r"https://\S+", fault.link), fault.id
        assert not fault.covers or any(map(fault.covers, (*LOCAL_GRID.cells(), *XLA_CELLS))), (
            fault.id
        )
        assert not fault.escapes_probe or fault.covers, fault.id


def test_the_page_matches_the_code():
    assert catalogue_page.PAGE.read_text() == catalogue_page.page()


# The id, the backend, then the stacks that have the fault and those that do not.
BOUNDARIES = [
    ("xccl-no-premul-sum", "xccl", "torch=2.8.0|torch=2.11.1+xpu|torch=odd", "torch=2.12.0a0+git1"),
    ("xccl-premul-sum-scales-input", "xccl", "torch=2.12|torch=9.0", "torch=2.11.0"),
    ("xccl-avg-refused-on-some-paths", "xccl", "torch=2.8.0|torch=9.0", "torch=2.7.1"),
    ("xccl-async-premul-sum-race", "xccl", "torch=2.12|torch=9.0", "torch=2.11.0"),
    ("xccl-point-to-point-hang", "xccl", "torch=2.8.0", "torch=2.9.0"),
    ("xccl-blocking-wait", "xccl", "torch=2.8.0|torch=2.11.0", "torch=2.12.0"),
    ("oneccl-b60-all-reduce-hang", "xccl", "oneccl=2022.0.0|oneccl=2022.1.1", "oneccl=2021.17.2"),
    ("nccl-gh200-ll128", "nccl", "nccl=2.27.3|nccl=2.30.7", "nccl=2.26.6|rccl=2.27.7"),
    ("xccl-no-split", "xccl", "torch=2.13.0", "torch=2.10.0|torch=2.16.0"),
    ("oneccl-multinode-fsdp2-hang", "xccl", "oneccl=2021.16.1|oneccl=2021.9", "oneccl=2021.17|"),
    ("gloo-reduce-scatter-ignores-op", "gloo", "torch=2.8.1", "torch=2.1.2|torch=2.9.0a0+git4"),
    (
        "fsdp2-double-division",
        "any",
        "torch=2.10.0a0+git449b176|torch=2.13.0",
        "torch=2.9.1|torch=2.16",
    ),
    ("nccl-bf16-premul-sum-zeros", "nccl2", "torch=2.9.0|torch=2.15.0", "torch=2.8.0|torch=2.16"),
    (
        "nccl-one-rank-tail",
        "nccl",
        "nccl=2.19.3|nccl=2.29.3|nccl=unknown",
        "nccl=2.18.1|nccl=2.29.7|rccl=2.27.7",
    ),
    ("rccl-one-rank-tail", "nccl", "rccl=2.20.5|rccl=2.30.4", "rccl=2.18.6|nccl=2.27.5"),
    (
        "neuron-groups-ignored",
        "xla",
        "neuronx-cc=2.15.128.0+56dc5a86|neuronx-cc=2.15.143.0",
        "neuronx-cc=2.16.345.0|neuronx-cc=2.0.103529.0a0|",
    ),
    ("neuron-permute-as-all-reduce", "xla", "neuronx-cc=2.15.128.0|neuronx-cc=2.26.6360.0", ""),
    ("xla-no-coalesced-reduce-scatter", "xla", "torch-xla=2.1.6", "torch-xla=2.2.0"),
    ("hccl-no-premul-sum", "hccl", "torch-npu=2.7.1.post3", "torch-npu=2.10.0"),
    ("ipex-mismatch", "gloo", f"{IPEX}=2.8.0", f"{IPEX}=2.10.10+xpu|{IPEX}=unknown|"),
]


@pytest.mark.parametrize(("name", "backend", "affected", "spared"), BOUNDARIES)
def test_who_is_affected(name, backend, affected, spared):
    fault = catalogue.BY_ID[name]
    for versions in affected.split("|"):
        assert fault.affects(stack(backend, versions)), versions
        assert fault.affects(stack(backend, versions, frozenset())) == (fault.when is None)
        assert fault.affects(stack("other", versions)) == (not fault.backends)
    for versions in spared.split("|"):
        assert not fault.affects(stack(backend, versions)), versions


def test_only_a_fault_beyond_the_probes_sight_overrules_it():
    unseen, seen = (
        Cell.of("all_reduce", "AVG", "float32", None),
        Cell.of("reduce", "BOR", "int8", None),
    )
    xccl = [stack("xccl", "")]
    assert catalogue.judge([seen], {}, xccl)[seen].detail == "xccl-no-bitwise-ops"
    probed = catalogue.judge([unseen, seen], dict.fromkeys([unseen, seen], NATIVE), xccl)
    assert (probed[unseen].status, probed[seen].status) == ("distrusted", "native")


def unprobed_plan(backend, versions):
    return make_plan(
        backend, "cuda", catalogue.judge(LOCAL_GRID.cells(), {}, [stack(backend, versions)])
    )


@pytest.mark.parametrize(
    "backend",
    [
        "gloo",
        "nccl",
        "xccl",
        "ccl",
        "mpi",
        "ucc",
        "hccl",
        "mooncake",
        "tpu_dist",
        "neuron",
        "mccl",
        "cncl",
    ],
)
def test_every_call_that_the_catalogue_distrusts_has_a_fallback(backend):
    plan = unprobed_plan(backend, "torch=unknown nccl=unknown oneccl-bind-pt=unknown")
    distrusted = [cell for cell, v in plan.verdicts.items() if v.is_gap and cell.trait is None]
    assert distrusted
    assert [cell for cell in distrusted if cell not in plan.routes] == []


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:BComplex")
def test_nccls_fallbacks_never_read_a_value_on_the_host():
    """A CUDA graph cannot capture that. Meta tensors have no values, so a read raises."""
    plan, meta = unprobed_plan("nccl", "rccl=unknown"), torch.device("meta")
    cells = [cell for cell in plan.routes if cell.dtype in TORCH_DTYPES]
    sent = []

    def send(call):
        assert all(tensor.is_meta for tensor in call.tensors)
        sent.append(call.cell)
        return Pending()

    for cell in cells:
        call = Case(Trial(cell, 7), 1, 3, meta).call
        if cell.op == "PREMUL_SUM":
            call.factor = torch.ones(1, device=meta)
        executor.repair(plan, call, send, Counter()).finish()
    assert len(sent) >= len(cells) > 500
    assert not [cell for cell in sent if plan.touches(cell)]
