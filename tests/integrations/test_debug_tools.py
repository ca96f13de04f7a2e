"""torch's own tools for debugging work as they do on stock torch, or better."""

import functools
import pickle
import re
import time
from datetime import timedelta

import on_nccl
import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import TORCH, init, needs_torch, on_ranks, run
from torch.nn.parallel import DistributedDataParallel

import distcompat

pytestmark = pytest.mark.stacks("2.16")


def recorded(rank, on):
    """Rank 1 stalls before the last call."""
    init(on=on)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    if rank != 1:
        dist.all_reduce(torch.ones(4), async_op=True)
    return trace_of(rank, torch._C._distributed_c10d._dump_fr_trace)


def trace_of(rank, dump):
    trace = pickle.loads(dump(True, False, False))
    return {**trace, "rank": rank, "entries": [{**e, "frames": []} for e in trace["entries"]]}


def culprits(traces, caplog):
    """What the analyser logs of each call that it finds fault with."""
    from torch.distributed.flight_recorder.components.builder import build_db
    from torch.distributed.flight_recorder.components.config_manager import JobConfig

    caplog.clear()
    build_db(dict(enumerate(traces)), JobConfig().parse_args([]), traces[0]["version"])
    return re.findall(r"missing ranks: .*|Culprit.*|Too many.*|.*mismatch.*", caplog.text)


@needs_torch(2, 16)
def test_the_flight_recorder_holds_only_the_jobs_calls_and_names_the_stalled_rank(caplog):
    def calls(traces):
        keys = "record_id", "process_group", "collective_seq_id", "profiling_name"
        return [[[entry[key] for key in keys] for entry in one["entries"]] for one in traces]

    stock, ours = (run(recorded, 4, on) for on in (False, True))  # The fourth rank does not probe.
    assert calls(ours) == calls(stock)
    assert culprits(ours, caplog) == culprits(stock, caplog) == ["missing ranks: {1}"]


def without_nans():
    """Random calls on data with no NaN, in a mode in which torch fills new tensors with NaN."""
    draw = oracle.Run.draw

    def finite(run, generator):
        value = draw(run, generator)
        return bytes(byte & 0x3F for byte in value) if isinstance(value, bytes) else value

    oracle.Run.draw = finite
    torch._C._set_deterministic_algorithms(True)
    # torch itself cannot fill or check the other formats.
    rare = [name for name in oracle.MOVABLE if re.search("float4|e8m0|fnu", name)]
    cases = [case for case in oracle.random_cases(1, 150) if case.dtype not in rare]
    return oracle.listing([oracle.failures(cases)])


@needs_torch(2, 16)
@on_ranks(2, env={"TORCH_DIST_NAN_CHECK": "1"})
def test_the_nan_check_leaves_the_probe_alone_and_still_guards_the_job(rank):
    init(timeout=timedelta(seconds=20))
    assert not (failed := without_nans()), failed
    with pytest.raises(RuntimeError, match=r"(?i)nan"):
        dist.all_reduce(torch.tensor([float("nan")]))
    assert distcompat.report().warnings == ()


def recorded_on_nccl(rank):
    on_nccl.start(rank, timeout=timedelta(seconds=30))
    for group in (None, dist.new_group([0, 1]), dist.new_group([1, 2])):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(torch.ones(4, device="cuda"), group=group)
    torch.cuda.synchronize()
    bindings = torch._C._distributed_c10d
    if TORCH >= (2, 16):
        dump = functools.partial(bindings._dump_fr_trace, backend="nccl2")
    else:
        dump = bindings._dump_nccl_trace
    # torch's watchdog marks a call as completed a little later.
    for _ in range(100):
        trace = trace_of(rank, dump)
        if trace["entries"][-1]["state"] == "completed":
            break
        time.sleep(0.05)
    return trace, distcompat.report().warnings


@needs_torch(2, 10)
@on_nccl.marks[0]
@on_nccl.marks[1]
def test_a_probe_in_place_gives_the_analyser_no_culprit(caplog):
    env = {"TORCH_FR_BUFFER_SIZE": "2000"}
    traces, warnings = zip(*on_nccl.run(recorded_on_nccl, 3, env=env), strict=True)
    assert all(len(trace["entries"]) > 20 for trace in traces) and not any(warnings)
    assert not culprits(traces, caplog)


def trained_in_debug_mode(rank, on):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    init(on=on)
    gradients = []
    for group in (None, dist.new_group()):
        model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        for _ in range(3):  # DDP rebuilds its buckets, and logs, in the later steps.
            model.zero_grad()
            model(torch.full((2,), 2.0 * rank)).sum().backward()
        gradients.append(model.module.weight.grad.tolist())
    with pytest.raises(RuntimeError, match="Detected mismatch"):
        dist.all_reduce(torch.ones(1 + rank))
    return gradients


def test_ddp_trains_on_gloo_in_debug_mode_which_still_compares_calls():
    assert run(trained_in_debug_mode, 2, True) == [[[[1, 1]]] * 2] * 2


@pytest.mark.skipif(TORCH != (2, 13), reason="the crash depends on the layout of memory")
def test_stock_ddp_crashes_on_gloo_in_debug_mode():
    with pytest.raises(pytest.fail.Exception, match="exit code -11"):
        run(trained_in_debug_mode, 1, False)


def wrong_gathers(rank, on):
    from torch.distributed import _functional_collectives as functional

    init(on=on)
    gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)

    def gathered(tensor, dim):
        return gather(tensor, dim, dist.group.WORLD) + 0

    ways = [gathered]
    if on and TORCH >= (2, 11):
        ways.append(torch.compile(gathered, backend="eager", fullgraph=True, dynamic=False))
    wrong = []
    for shape, dim in [((1, 3), -1), ((1, 3), -2), ((2, 3), -1), ((1, 2, 3, 4), -2), ((1, 3), 1)]:
        parts = [torch.arange(float(torch.Size(shape).numel())).view(shape) + r for r in (0, 100)]
        for way in ways:
            try:
                if not torch.equal(way(parts[rank], dim), torch.cat(parts, dim)):
                    wrong.append("silently")
            except RuntimeError as error:
                wrong.append(str(error))
    return wrong


def test_a_functional_gather_takes_a_negative_dim():
    assert run(wrong_gathers, 2, True) == [[], []]
    if TORCH == (2, 13):
        stock = run(wrong_gathers, 2, False)[0]
        assert "silently" in stock and "is invalid for input" in stock[0]
