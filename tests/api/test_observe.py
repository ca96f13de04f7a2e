"""``DISTCOMPAT=observe``, and the report's account of this job."""

import re

import pytest
import torch
import torch.distributed as dist
from ranks import TORCH, init, premul, premul_works, run, run_script

import distcompat


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error)


def calls_with_gaps(rank, on):
    init(on=on)

    def column():
        dist.all_reduce((matrix := torch.arange(4.0).view(2, 2))[:, 0])
        return matrix.tolist()

    def functional():
        import torch.distributed._functional_collectives as funcol

        return funcol.all_reduce(torch.ones(2, dtype=torch.int16), "sum", dist.group.WORLD).tolist()

    def fsdp2():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        model.set_gradient_divide_factor(3.0)
        model(torch.ones(2)).sum().backward()

    calls = [column, premul_works, functional, fsdp2][: 4 if TORCH >= (2, 9) else 3]
    return list(map(outcome, calls)), distcompat.report().to_dict(), str(distcompat.report())


def test_it_counts_what_it_would_repair_and_every_call_stays_stock():
    found, data, text = run(calls_with_gaps, 2, True, env={"DISTCOMPAT": "observe"})[0]
    assert found == run(calls_with_gaps, 2, False)[0][0] != run(calls_with_gaps, 2, True)[0][0]
    assert {"contiguous", "premul_sum", "widen"} <= data["fallback_counts"].keys()
    assert data["settings"]["observe"] and "Repairs that would have run" in text
    assert re.match(r"Found \d+ unrepaired calls", text) and "distcompat repairs" not in text


def mixed(rank):
    import os

    os.environ["DISTCOMPAT"] = "observe" if rank else "1"
    init()
    return outcome(premul_works) is not True, distcompat.report().warnings[0]


@pytest.mark.stack_independent
def test_one_rank_that_observes_makes_all_do_so():
    for is_stock, warning in run(mixed, 2):
        assert is_stock and "observe on rank 1" in warning


SCRIPT = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(3):
    dist.all_reduce(torch.ones(2, 2)[:, 0])
dist.destroy_process_group()
"""


@pytest.mark.stack_independent
@pytest.mark.slow
def test_rank_0_lists_them_at_exit(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command, env = ["-m", "distcompat", "run", "job.py"], {"DISTCOMPAT": "observe"}
    (code, first), (_, second) = run_script(command, 2, env=env, cwd=tmp_path)
    assert code == 0 and "would have been repaired" in first and "would have" not in second
    assert "3 x all_reduce SUM float32 by contiguous at " in first and "job.py:4" in first


def many_repairs(rank):
    init()
    for length in range(30):
        call = compile("\n" * length + "dist.all_reduce(tensor, op)", "step.py", "exec")
        for _ in range(length):
            exec(call, {"dist": dist, "tensor": torch.ones(1), "op": premul(2.0)})
    return (
        str(distcompat.report()),
        str(distcompat.report(full=True)),
        distcompat.report().to_dict(),
    )


@pytest.mark.stack_independent
def test_a_healthy_jobs_report_begins_with_its_verdict_and_fits_a_screen():
    text, full, data = run(many_repairs, 1)[0]
    lines = text.splitlines()
    assert text.startswith("No trouble found.") and "has tried gloo on cpu" in lines[1]
    assert "strided tensors" in text and "distcompat repairs these" in " ".join(text.split())
    assert not re.search(r"\d+ (refused|wrong)", text) and re.search(r"\d+ refused", full)
    first = lines[lines.index("Repairs that ran on this rank") + 1]
    assert first.strip() == "29 x all_reduce PREMUL_SUM float32 by premul_sum at step.py:30"
    assert len(lines) <= 24 and len(full.splitlines()) > 60 and "and 21 more" in text
    assert data["repairs"][0] == {
        "call": "all_reduce PREMUL_SUM float32",
        "fallbacks": ["premul_sum"],
        "line": "step.py:30",
        "times": 29,
    }
