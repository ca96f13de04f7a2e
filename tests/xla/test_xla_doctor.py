"""The doctor on XLA's CPU replicas, with a compiler's faults injected."""

import json
import os
import subprocess
import sys

import pytest
import replicas
from on_xla import CROSSED, on_device, xla
from ranks import ROOT, SUPPORT
from replicas import needs_replicas, run, values

import distcompat
from distcompat.cli import main
from distcompat.doctor.checks import timing_findings
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.xla import settings

pytestmark = pytest.mark.stacks("2.1", "2.9")

INJECT = """
import os, replicas, torch_xla
for name in os.environ["INJECTED"].split():
    replicas.FAULTS[name](torch_xla._XLAC)
"""


def python(folder, faults, *arguments, **env):
    (folder / "inject.py").write_text(INJECT)
    path = os.pathsep.join(map(str, [folder, SUPPORT, ROOT]))
    env = os.environ | {"PYTHONPATH": path, "INJECTED": faults} | env
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)


def doctor(folder, faults, *flags, **env):
    """Return the report, which is also saved in the folder, its findings by id, and its checks."""
    options = [
        "--backend",
        "xla",
        "--json",
        "--import",
        "inject",
        "--repeats",
        "1",
        "--timeout",
        "200",
    ]
    done = python(folder, faults, "-m", "distcompat", "doctor", *options, *flags, **env)
    (folder / "report.json").write_text(done.stdout)
    report, findings = json.loads(done.stdout), {}
    for finding in report["findings"]:
        findings.setdefault(finding["id"], []).append(finding)
    assert done.returncode == any(one["severity"] == "error" for one in report["findings"])
    return report, findings, {check["name"]: check["status"] for check in report["checks"]}


def wrong_verdicts(report):
    rows = report["capabilities"][0]["backends"][0]["verdicts"]
    return {row["collective"]: row["fallbacks"] for row in rows if row["status"] == "wrong"}


@needs_replicas
def test_neurons_faults_are_found_repaired_and_reproduced(tmp_path, capsys):
    report, findings, checks = doctor(tmp_path, "dropped backwards", "--max-size", "28")
    assert checks["sweep"] == checks["probe"] == "passed"
    assert wrong_verdicts(report) == {
        "all_reduce": ["xla_expand_groups"],
        "collective_permute": ["xla_permute"],
    }
    (wrong,) = findings["wrong-values"]
    assert wrong["repaired"] and wrong["message"].startswith("xla, in subgroups: all_reduce")
    assert not any(row["wrong_calls"] for row in report["sweep"]["rows"])
    assert len({row["collective"] for row in report["subgroup_sweep"]["rows"]}) == 4
    assert [timing["rank"] for timing in report["timings"]] == [0, 1, 2, 3]

    main(["doctor", "--from", str(tmp_path / "report.json"), "--reproducer", "--import", "inject"])
    (script := tmp_path / "script.py").write_text(capsys.readouterr().out)
    assert "distcompat" not in script.read_text()
    faulty, cured = (python(tmp_path, faults, script) for faults in ("dropped backwards", ""))
    assert (faulty.returncode, cured.returncode) == (1, 0), faulty.stderr
    assert "replica 0: collective_permute of float32 in all: WRONG" in faulty.stdout


def a_large_sum(rank):
    total = xla().all_reduce("sum", on_device([1.0] * 2000), groups=CROSSED)
    return set(values(total)[0]), distcompat.capabilities().verdict("all_reduce", trait="subgroup")


@needs_replicas
def test_a_fault_that_only_the_sweep_can_see_is_repaired_in_a_job_from_the_report(tmp_path, capsys):
    report, findings, checks = doctor(tmp_path, "large", "--max-size", "16KiB")
    (wrong,) = findings["wrong-values"]
    assert wrong["severity"] == "error" and "DISTCOMPAT_FROM" in wrong["fix"]
    assert checks["sweep"] == "failed" and not wrong_verdicts(report)
    assert run(a_large_sum, 4, fault="large")[0][0] == {4}
    env = {"DISTCOMPAT_FROM": str(tmp_path / "report.json")}
    for sums, verdict in run(a_large_sum, 4, fault="large", env=env):
        assert sums == {2} and "DISTCOMPAT_FROM" in verdict.detail

    for row in report["subgroup_sweep"]["rows"]:
        row["wrong_calls"] = 0
    (tmp_path / "old.json").write_text(json.dumps(report))
    files = "--from", str(tmp_path / "report.json"), "--compare", str(tmp_path / "old.json")
    assert main(["doctor", *files]) == 1
    assert "all_reduce SUM float32 in subgroups" in capsys.readouterr().out


def with_no_report(rank):
    with pytest.raises(distcompat.SettingsError, match="DISTCOMPAT_FROM: Cannot read"):
        xla().all_reduce("sum", on_device([1.0]))


@needs_replicas
def test_a_report_that_cannot_be_read_raises_on_every_replica(tmp_path):
    run(with_no_report, 4, env={"DISTCOMPAT_FROM": str(tmp_path / "none.json")})


@needs_replicas
@pytest.mark.stacks()
def test_a_call_that_aborts_is_named_and_left_out(tmp_path):
    report, findings, _ = doctor(tmp_path, "aborts", "--max-size", "8", "--nproc", "2")
    assert "all_to_all_single" in findings["backend-aborts"][0]["message"]
    assert [row["calls"] > 0 for row in report["sweep"]["rows"]] == [True] * 6 + [False] * 2


@needs_replicas
@pytest.mark.stacks()
def test_a_compile_that_never_ends_is_named(tmp_path):
    report, findings, _ = doctor(tmp_path, "stuck", "--timeout", "40")
    assert "`sweep` (reduce_scatter_tensor" in findings["stage-stuck"][0]["message"]
    assert "in reduce_scatter" in "".join(report["stacks"].values())


@needs_replicas
@pytest.mark.stacks()
def test_a_launchers_processes_on_a_cpu_are_no_job(tmp_path):
    command = "-m torch.distributed.run --standalone --nproc-per-node 2 -m distcompat doctor"
    done = python(tmp_path, "", *command.split(), "--backend", "xla", "--timeout", "100")
    assert done.returncode and "joined 1 of the job's 2 processes" in " ".join(done.stdout.split())


@pytest.mark.skipif(replicas.VERSION != "2.1", reason="needs torch_xla 2.1")
def test_a_release_that_cannot_run_replicas_on_a_cpu_does_not_pass(tmp_path):
    _, findings, _ = doctor(tmp_path, "")
    assert "cannot run several replicas" in findings["stage-failed"][0]["message"]


@pytest.mark.stack_independent
@pytest.mark.parametrize(
    ("platform", "permute", "pause", "ids"),
    [
        ("NEURON", 0.1, 1, []),
        ("NEURON", 1.0, 1, ["slow-permute"]),
        ("CPU", 1.0, 1, []),
        ("CPU", 4.0, 1, ["slow-permute"]),
        ("TPU", 0.1, 50, ["long-tail"]),
    ],
)
def test_a_costly_permute_and_a_replica_with_a_long_tail(platform, permute, pause, ids):
    times = [{"rank": rank, "all_reduce": 1, "permute": permute, "pause": 1} for rank in range(4)]
    times[2]["pause"] = pause
    timing = {**times[0], "replicas": times, "costs": {"all_reduce": 1.0, "permute": permute}}
    report = DoctorReport("a test")
    results = {"device": {"platform": platform}, "timing": timing}
    timing_findings.judge(report, {0: Progress("node0", results=results)})
    assert [finding.id for finding in report.findings] == ids
    assert pause == 1 or report.findings[0].message.startswith("On rank 2 (on node0)")


@pytest.mark.stack_independent
def test_xla_is_the_default_only_where_an_accelerator_is_meant():
    plain, tpu = {"torch-xla": "2.9.0"}, {"torch-xla": "2.9.0", "libtpu": "0.0.21"}
    assert settings.has_an_accelerator(tpu, {})
    assert settings.has_an_accelerator(plain, {"PJRT_DEVICE": "NEURON"})
    assert not settings.has_an_accelerator(tpu, {"PJRT_DEVICE": "CPU"})
    assert not settings.has_an_accelerator({"libtpu": "0.0.21"}, {})
    assert settings.for_the_child(plain, {"XLA_USE_BF16": "1"}, 8) == {
        "PJRT_DEVICE": "CPU",
        "CPU_NUM_DEVICES": "8",
        "XLA_THREAD_POOL_SIZE": "16",
    }
