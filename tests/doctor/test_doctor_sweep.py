"""The doctor's sweep by value: what it covers, what it catches, and what it then says."""

import itertools
import re
from pathlib import Path

import on_device
import pytest
import torch
import torch.distributed as dist
from accelerator import build
from doctor_ranks import KIB, MIB, examine, found, status
from ranks import TORCH, init, needs_torch, run
from vendors import VENDORS

from distcompat.doctor.checks import probe_findings
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep import calls, schedule, table, witnesses
from distcompat.doctor.sweep.orders import Reading, Series
from distcompat.doctor.sweep.values import Values
from distcompat.errors import ProbeError
from distcompat.plan.cells import Collective
from distcompat.probe.in_place import InPlaceProbe

one_stack = pytest.mark.stack_independent

REDUCTIONS = itertools.product(("all_reduce", "reduce_scatter_tensor"), ("SUM", "AVG"))
MOVES = [(name, None) for name in ("all_gather_into_tensor", "broadcast", "all_to_all_single")]
CALLS = {(*call, dtype) for call in [*REDUCTIONS, *MOVES] for dtype in ("float32", "bfloat16")}


def test_stock_gloo_is_right_in_every_call_that_it_takes():
    report, _ = examine(3, "gloo", Stage.SWEEP, max_size=48 * KIB, repeats=2)
    sweep = report.to_dict()["sweep"]
    assert (sweep["backend"], sweep["device"], sweep["ranks"]) == ("gloo", "cpu", 3)
    assert {(row["collective"], row["op"], row["dtype"]) for row in sweep["rows"]} == CALLS
    assert max(row["bytes"] for row in sweep["rows"]) == 48 * KIB
    wrong = {(row["collective"], row["op"]) for row in sweep["rows"] if row["wrong_calls"]}
    # gloo-reduce-scatter-ignores-op
    assert wrong == ({("reduce_scatter_tensor", "AVG")} if (2, 3) <= TORCH < (2, 9) else set())
    for row in sweep["rows"]:
        assert row["calls"] == (0 if row["refused"] else 2)
        assert TORCH < (2, 9) or not row["refused"]


@one_stack
@pytest.mark.parametrize("ranks", [1, 2, 3, 12, 1024])
def test_the_sizes_run_from_one_element_to_the_limit_and_some_are_odd(ranks):
    steps = schedule.steps(schedule.MAX_SIZE, ranks)
    for cell in table.CELLS:
        parts = [step[cell] for step in steps if cell in step]
        whole = ranks if cell.collective not in ("all_reduce", "broadcast") else 1
        unit = whole * {"float32": 4, "bfloat16": 2}[cell.dtype]
        assert parts[0] == 1 and 64 * MIB - 16 * unit < parts[-1] * unit <= 64 * MIB
        assert parts == sorted(set(parts))
        assert {part % 2 for part in parts if part * unit > MIB} == {0, 1}


@one_stack
@pytest.mark.parametrize("ranks", [2, 3, 17, 300])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_inputs_differ_and_their_sum_is_exact_in_either_order(dtype, ranks):
    place = ranks, torch.device("cpu")
    made = [Values(getattr(torch, dtype), "SUM", rank, *place) for rank in range(ranks)]
    inputs, results = zip(*(one.tensors("all_reduce", 5000, 3) for one in made), strict=True)
    operands = [operand for (operand,) in inputs]
    exact = torch.stack(operands).double().sum(0)
    assert all(torch.equal(sum(order).double(), exact) for order in (operands, operands[::-1]))
    assert all(torch.equal(result.double(), exact) for (result,) in results)
    assert len({tuple(operand.tolist()) for operand in operands}) == ranks
    assert len(exact.unique()) > 50


@one_stack
def test_bus_bandwidth_is_that_of_nccl_tests():
    factors = {"all_reduce": 1.5, "broadcast": 1, "all_gather_into_tensor": 0.75}
    factors |= {"reduce_scatter_tensor": 0.75, "all_to_all_single": 0.75}
    for name, factor in factors.items():
        assert table.bus_bandwidth(Collective(name), 6 * 10**9, 4, 2.0) == 3 * factor


@one_stack
@needs_torch(2, 9)
def test_faults_of_size_of_chance_and_of_one_ranks_result_are_each_named():
    faults = [
        "method == 'allreduce' and size > 8192",
        "method == 'broadcast' and number % 25 == 0",
        "method == '_allgather_base' and dtype == 'bfloat16' and rank == 1",
        "method == 'alltoall_base' and size > 1000 and size % 16 and dtype == 'float32'",
    ]
    env = {"CORRUPT": " or ".join(faults), "RAISE": "'scatter' in method and size > 10000"}
    report, _ = examine(2, until=Stage.SWEEP, env=env, max_size=32 * KIB, repeats=6)
    said = {one.message.split()[1]: one for one in found(report, "wrong-values")}
    assert all(one.severity == "error" for one in said.values()) and len(said) == 4
    assert "from 8 KiB to 32 KiB, and right ones up to 4 KiB" in said["all_reduce"].message
    assert "DISTCOMPAT_FROM" in said["all_reduce"].fix
    got, expected = re.search(r"is (\S+), expected (\S+)\.", said["all_reduce"].message).groups()
    assert float(got) == float(expected) + 3
    broadcasts = [row for row in report.sweep.rows if row.collective == "broadcast"]
    # The stage before the sweep has made two.
    assert sum(r.wrong_calls for r in broadcasts) == (2 + sum(r.calls for r in broadcasts)) // 25
    assert re.search("in bfloat16. For example, on rank 1", said["all_gather_into_tensor"].message)
    assert "DISTCOMPAT_FROM" not in said["all_gather_into_tensor"].fix
    assert "at odd lengths only" in said["all_to_all_single"].message
    (refused,) = found(report, "sweep-refused")
    assert "reduce_scatter_tensor works at times, but has raised from 16 KiB" in refused.message
    assert status(report, "sweep") == "failed" and report.exit_code(strict=False) == 1


@one_stack
@needs_torch(2, 9)
@pytest.mark.slow
def test_a_wrong_value_is_a_warning_only_if_distcompat_repairs_it_by_itself():
    env = {
        "CORRUPT": "method == 'allreduce' and op == 'AVG' or method == 'broadcast' and size > 999"
    }
    report, _ = examine(2, until=Stage.PROBE, env=env, max_size=2 * KIB, repeats=2)
    said = {f.message.split()[1]: (f.severity, f.repaired) for f in found(report, "wrong-values")}
    assert said == {"all_reduce": ("warning", True), "broadcast": ("error", False)}
    assert [one.severity for one in found(report, "faulty-everywhere")] == ["info"]


def register_rccl():
    VENDORS["rccl healthy"].register_on_the_accelerator()


@pytest.mark.parametrize("backend", [pytest.param("sim:nccl", marks=on_device.simulated)])
def test_on_an_accelerator_every_result_is_waited_for_before_it_is_judged(backend):
    build.library()
    report, _ = examine(2, backend, Stage.SWEEP, prepare=register_rccl, max_size=64, repeats=2)
    assert report.sweep.device == "sim"
    assert {(row.calls, row.wrong_calls) for row in report.sweep.rows} == {(2, 0)}


def break_the_probe():
    def fail(*_):
        raise ProbeError("no memory for the trials")

    InPlaceProbe.run = fail


@one_stack
def test_a_probe_that_fails_does_not_show_as_passed():
    report, ranks = examine(2, until=Stage.PROBE, prepare=break_the_probe, max_size=4, repeats=1)
    assert status(report, "probe") == "failed"
    judged = DoctorReport("a test")
    probe_findings.judge_capabilities(judged, ranks[0].results[Stage.PROBE])
    (finding,) = found(judged, "probe-failed")
    assert finding.severity == "error" and "no memory for the trials" in finding.message


def seem_slow_and_refuse_to_send():
    def refuse(*_):
        raise RuntimeError("no send here")

    witnesses.seconds_a_call = lambda rows: 1.0
    dist.batch_isend_irecv = refuse


@one_stack
def test_with_no_time_for_the_probe_no_later_stage_fails_for_want_of_its_repairs():
    slow = {"prepare": seem_slow_and_refuse_to_send, "max_size": 4, "repeats": 1}
    report, _ = examine(2, "gloo", Stage.TIMING, **slow)
    assert [status(report, stage) for stage in (Stage.PROBE, Stage.FSDP2)] == ["skipped"] * 2
    assert len(report.timings) == 2 and report.exit_code(strict=False) == 0


def simulated_sweep(seconds, cost, repeats=None):
    """On a clock of its own, where one call takes ``cost(bytes)``. The calls made at each size."""
    left = [seconds]
    plan = schedule.Schedule(schedule.steps(64 * MIB, 2), 2, "cpu", repeats, lambda: left[0], len)
    leader, readings = plan.lead(), None
    try:
        while True:
            (series,) = leader.send(readings).values()
            own = []
            for cell, part, count in series:
                each = cost(table.bytes_of(cell, part, 2))
                own.append(Reading(count, [], 0, each, each, count * each))
                left[0] -= count * each
            readings = {0: own, 1: own}
    except StopIteration as end:
        made = {row.bytes: row.calls for row in plan.rows.values() if row.cell == table.CELLS[0]}
        return end.value, made, left[0]


@one_stack
def test_the_time_goes_first_to_reaching_every_size_and_then_to_repeats():
    def cost(size):
        return 1e-4 + size / 1e9

    is_whole, made, left = simulated_sweep(100, cost)
    assert is_whole and all(count == 25 for size, count in made.items() if size <= MIB)
    assert simulated_sweep(100 - left + 0.01, cost)[:2] == (True, made)
    assert set(simulated_sweep(1000, cost, repeats=40)[1].values()) == {40}
    is_whole, fewer, left = simulated_sweep(3, cost)
    assert not is_whole and fewer.keys() == made.keys() and fewer[4] == 25 and left >= 0
    is_whole, fewest, left = simulated_sweep(10, lambda size: 0.1)
    assert not is_whole and max(fewest) < MIB and left >= 0


def peak_memory(rank, size):
    def kibibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def sweep(size):
        for cell in table.CELLS:
            reading = caller.run(Series(cell, size // table.bytes_of(cell, 1, 2), 1), 0)
            assert reading.calls == 1 and not reading.wrong_calls

    init(on=False)
    caller = calls.Caller(None, [0, 1], calls.Buffers(torch.device("cpu")))
    sweep(MIB)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    sweep(size)
    dist.barrier()
    return (kibibytes("VmHWM") - before) * KIB


@one_stack
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@needs_torch(2, 9)
@pytest.mark.slow
def test_memory_stays_within_four_times_the_largest_size_with_gloos_own_copies():
    # Above 32 MiB, as at the default size, malloc gives a freed block back.
    peaks = run(peak_memory, 2, 33 * MIB)
    assert all(33 * MIB < peak < 4 * 33 * MIB for peak in peaks)
