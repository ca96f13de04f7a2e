"""``DISTCOMPAT_FROM``: a job takes the verdicts and the sizes that a saved report has."""

import json
import os

import on_device
import oracle
import pytest
import ranks
import standins
import torch
import torch.distributed as dist
import vendors
from ranks import SUPPORT, run, run_script
from torch.nn.parallel import DistributedDataParallel

import distcompat
from distcompat.plan.advice import advice_in, right_up_to

pytestmark = pytest.mark.stack_independent

SWEPT = [("all_reduce", "SUM"), ("all_reduce", "AVG"), ("reduce_scatter_tensor", "SUM")]
SWEPT += [(name, None) for name in ("all_gather_into_tensor", "broadcast", "all_to_all_single")]
LIMIT = 512


def saved(path, backend="faulty", device="cpu", limit=LIMIT, version=torch.__version__, gaps=()):
    rows = [
        {"collective": name, "op": op, "dtype": "float32", "bytes": size, "calls": 25}
        | {"wrong_calls": 25 * (size > limit)}
        for name, op in SWEPT
        for size in (4, 128, 512, 4096)
    ]
    verdicts = [
        {"collective": name, "op": op, "dtype": dtype, "trait": None, "status": "wrong"}
        for name, op, dtype in gaps
    ]
    report = {
        "schema": 1,
        "facts": {"versions": {"torch": version}},
        "capabilities": [
            {"backends": [{"backend": backend, "device": device, "verdicts": verdicts}]}
        ],
        "sweep": {"backend": backend, "device": device, "ranks": 3, "rows": rows},
    }
    path.write_text(json.dumps(report), encoding="utf-16")  # As PowerShell saves it.
    return str(path)


def wrong_when_large(call):
    work = vendors.healthy(call)
    is_swept = call.method not in ("reduce", "gather", "scatter", "send", "recv")
    if is_swept and max((tensor.nbytes for tensor in call.tensors), default=0) > LIMIT:
        work.wait()
        call.tensors[0].view(-1).view(torch.uint8)[-1:] ^= 64
        return standins.done(call)
    return work


def start(rank, paths, device="cpu"):
    os.environ["DISTCOMPAT_FROM"] = paths[rank]
    if device == "cpu":
        standins.register("faulty", wrong_when_large, extra=vendors.COALESCED)
        ranks.init("faulty")
    else:
        on_device.start(rank, vendors.Vendor("faulty", wrong_when_large, torch.__version__))


def large_calls(rank, paths, device):
    start(rank, paths, device)
    names = *oracle.REDUCTIONS, *oracle.MOVEMENTS, *oracle.COALESCED
    cases = [
        oracle.Case(
            name,
            ("SUM", "AVG", "MAX")[seed] if oracle.reduces(name) else None,
            ("float32", "int64", "int16")[seed],
            (67, 5),
            layouts=("contiguous", "strided", "transposed")[: seed + 1],
            uneven=seed == 1 and name in ("all_gather", "reduce_scatter", "all_to_all_single"),
            mode=("sync", "wait", "future")[seed],
            seed=seed,
        )
        for name in names
        if name not in ("all_gather_coalesced", "send")
        for seed in range(3)
    ]
    found = oracle.failures(cases, device=device)
    model = DistributedDataParallel(torch.nn.Linear(300, 1, bias=False).to(device))
    model(torch.full((300,), float(rank), device=device)).sum().backward()
    return found, model.module.weight.grad.cpu().unique().tolist(), distcompat.report().warnings


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=on_device.simulated)])
@pytest.mark.slow
def test_large_calls_go_in_pieces_although_the_ranks_read_different_reports(tmp_path, device):
    paths = [
        saved(tmp_path / "a", device=device, limit=4096),
        "",
        saved(tmp_path / "b", device=device),
    ]
    found = (run if device == "cpu" else on_device.run)(large_calls, 3, paths, device)
    assert not oracle.listing(failures for failures, _, _ in found)
    for _, gradient, (warning,) in found:
        assert gradient == [1] and "DISTCOMPAT_FROM names differs" in warning


def one_call(rank, paths):
    try:
        start(rank, paths)
    except distcompat.SettingsError as error:
        return str(error)
    dist.all_reduce(tensor := torch.ones(1000))
    verdict = distcompat.capabilities().verdict("all_reduce", "MAX", torch.int32)
    return tensor.unique().tolist() == [2], verdict.evidence, distcompat.report().warnings


def test_its_verdicts_are_taken_too(tmp_path):
    path = saved(tmp_path / "report.json", gaps=[("all_reduce", "MAX", "int32")])
    assert run(one_call, 2, [path] * 2) == [(True, "report", ())] * 2
    assert not run(one_call, 2, [path] * 2, env={"DISTCOMPAT_SKIP": "in_pieces"})[0][0]


@pytest.mark.parametrize(
    ("keywords", "why"),
    [({"version": "2.0.0"}, "another stack"), ({"backend": "nccl"}, "no verdict")],
)
def test_a_report_from_another_stack_is_ignored_with_a_warning(tmp_path, keywords, why):
    for is_right, _, (warning,) in run(one_call, 2, [saved(tmp_path / "r", **keywords)] * 2):
        assert not is_right and "is ignored" in warning and why in warning


@pytest.mark.parametrize(
    ("text", "why"),
    [(None, "Cannot read"), ("[" * 100_000, "nested too deeply"), ('{"schema": 1}', "damaged")],
    ids=["missing", "deep", "cut"],
)
def test_a_bad_report_is_refused_on_every_rank_unless_another_has_a_good_one(tmp_path, text, why):
    bad = tmp_path / "bad.json"
    if text:
        bad.write_text(text)
    for error in run(one_call, 2, ["", str(bad)]):
        assert "DISTCOMPAT_FROM on rank 1" in error and why in error
    for is_right, _, warnings in run(one_call, 2, [saved(tmp_path / "good.json"), str(bad)]):
        assert is_right and why in warnings[0]


def reported(rank, paths):
    start(rank, paths)
    return distcompat.report().to_json()


def test_a_password_in_the_variable_stays_out_of_the_report(tmp_path):
    paths = [saved(tmp_path / "good.json"), "https://me:zebra77@host/report.json"]
    for text in run(reported, 2, paths):
        assert "***@host" in text and "zebra" not in text


def test_a_rare_fault_gives_a_limit_only_with_enough_right_calls_below_it():
    def rows(calls_below):
        below = {"bytes": 1024, "calls": calls_below, "wrong_calls": 0}
        return [below, {"bytes": 2048, "calls": 25, "wrong_calls": 1}]

    assert (right_up_to(rows(25)), right_up_to(rows(200))) == (None, 1024)


JOB = """
import distcompat.auto, faulty, torch, torch.distributed as dist
dist.init_process_group("faulty")
dist.all_reduce(tensor := torch.ones(100_000))
print(tensor.unique().tolist())
"""


@pytest.mark.slow
def test_what_the_doctors_sweep_has_found_is_repaired(tmp_path):
    env = {"PYTHONPATH": str(SUPPORT), "CORRUPT": "method == 'allreduce' and size > 5000"}
    doctor = "-m distcompat doctor --import faulty --backend faulty --max-size 64KiB --repeats 1"
    (code, output), _ = run_script([*doctor.split(), "--json"], 2, env=env)
    assert code == 1, output
    (tmp_path / "report.json").write_text(output)
    env["DISTCOMPAT_FROM"] = str(tmp_path / "report.json")
    for code, output in run_script(["-c", JOB], 2, env=env):
        assert code == 0 and "[2.0]" in output, output


def test_a_sweep_on_a_compound_backend_counts_for_its_own_device(tmp_path):
    saved(tmp_path / "report.json", backend="cpu:gloo,cuda:nccl", device="cuda")
    report = json.loads((tmp_path / "report.json").read_text("utf-16"))
    assert advice_in(report, "nccl", "cuda").limits
    assert advice_in(report, "gloo", "cuda") is advice_in(report, "gloo", "cpu") is None
