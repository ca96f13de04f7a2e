"""The doctor as a gate for one host: its limits, its exit code, its metrics and its recipes."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from commands import call
from doctor_command import with_torch
from ranks import ROOT

from distcompat.c10d import no_device
from distcompat.cli import main
from distcompat.doctor.checks import gate
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep.table import CELLS, Row, Sweep

pytestmark = pytest.mark.stack_independent

NO_GPU = "This torch is built for cuda devices, and sees none."


def swept(*ids, ranks=2, largest=4.0, failed=None, severity=Severity.WARNING):
    """A report whose all-reduce has ``largest`` GB/s at 1 MiB. Every other row is faster."""
    rows = [
        Row(*cell[:3], size, 25, 0, time_us=1.0, bus_gb_per_s=50.0)
        for cell in CELLS[:2]
        for size in (1 << 20, 1 << 10)
    ]
    rows[0] = replace(rows[0], bus_gb_per_s=largest)
    report = DoctorReport("a test", sweep=Sweep("nccl", "cuda", ranks, rows))
    report.checks = [Check(s, Outcome.FAILED if s is failed else Outcome.PASSED) for s in Stage]
    report.add(*(Finding(id, severity, "Trouble.", "Mend it.") for id in ids))
    return report


@pytest.fixture
def doctor(tmp_path, capsys):
    def doctor(report, *flags):
        (tmp_path / "report.json").write_text(json.dumps(report.to_dict()))
        code = main(["doctor", "--from", str(tmp_path / "report.json"), *flags])
        return code, "".join(capsys.readouterr())

    return doctor


def errors(report):
    return {one.id: one.message for one in report.findings if one.severity is Severity.ERROR}


def rank_0(**device):
    return {0: Progress("n01", results={Stage.DEVICE: device} if device else {})}


@pytest.mark.parametrize(
    ("report", "device", "words"),
    [
        (swept(ranks=4), {"device": "cuda", "devices": 4}, None),
        (swept(ranks=8), {"device": "cuda", "devices": 8}, None),
        (swept(ranks=3), {"device": "cuda", "devices": 3}, "sees only 3 cuda devices"),
        (swept(ranks=4), {"device": "cuda", "devices": 1}, "sees only 1 cuda device"),
        (swept(ranks=2), {"device": "cuda", "devices": 4}, "only 2 of 4 got a rank"),
        (swept(ranks=4), {"device": "cpu", "devices": 0}, "CPU, which does not count"),
        (swept(ranks=4, failed=Stage.SWEEP), {"device": "cuda", "devices": 4}, "`sweep` failed"),
        (swept(ranks=4, failed=Stage.WITHIN), {"device": "cuda", "devices": 4}, "node` failed"),
        (DoctorReport("a test"), {"skipped": "no replicas"}, "the sweep did not run"),
        (DoctorReport("a test"), {}, "the sweep did not run"),
    ],
)
def test_only_a_device_whose_own_rank_has_passed_the_sweep_counts(report, device, words):
    gate.judge_devices(report, rank_0(**device), 4)
    assert report.checks[-1].status is (Outcome.FAILED if words else Outcome.PASSED)
    assert words in errors(report)["too-few-devices"] if words else not errors(report)


@pytest.mark.parametrize(("least", "code"), [("3.99", 0), ("4", 0), ("4.01", 1), ("1e9", 1)])
def test_the_bandwidth_is_that_of_the_largest_all_reduce(doctor, least, code):
    found, text = doctor(swept(), "--min-bandwidth", least)
    assert (found, "low-bandwidth" in text) == (code, code)
    assert "4 GB/s in an all-reduce of 1 MiB" in " ".join(text.split())


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (DoctorReport("a test"), "the sweep did not run"),
        (swept(failed=Stage.SWEEP), "the stage `sweep` failed"),
        (swept("sweep-cut-short"), "did not reach --max-size"),
        (swept(ranks=1, largest=0.0), "there is one rank"),
        (swept(largest=None), "no all-reduce of the largest size"),
        (swept("no-device"), "no accelerator was found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bandwidth_that_was_not_measured_fails(doctor, report, words):
    code, text = doctor(report, "--min-bandwidth=1e-9", "--ignore=low-bandwidth", "--json")
    assert code == 1 and words in json.loads(text)["findings"][0]["message"]


def test_the_cpus_bandwidth_counts_once_their_backend_is_named(doctor):
    assert doctor(swept("no-device"), "--min-bandwidth=1", "--backend=gloo")[0] == 0


def test_an_ignored_finding_is_still_shown_and_no_longer_decides(doctor):
    report = swept("rank-died", "stage-stuck", severity=Severity.ERROR)
    report.add(Finding("long-tail", Severity.WARNING, "Slow.", ""))
    both = "--ignore", "rank-died", "--ignore", "stage-stuck"
    assert doctor(report, *both[:2])[0] == doctor(report, *both, "--strict")[0] == 1
    assert doctor(report, *both, "--strict", "--ignore", "long-tail")[0] == 0
    code, text = doctor(report, *both)
    assert code == 0 and "error rank-died (ignored)" in text
    assert text.startswith("Passed with 1 warning (long-tail). Ignored rank-died, stage-stuck.")
    assert json.loads(doctor(report, *both, "--json")[1]) == json.loads(doctor(report, "--json")[1])


def test_an_accelerators_build_says_why_it_has_no_device(monkeypatch):
    def refuse():
        raise RuntimeError("The driver is too old.\nA stack trace")

    monkeypatch.setattr(no_device.devices, "is_available", lambda kind: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, name, None, raising=False)
    assert no_device.of_this_build() == ""
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    why = no_device.of_this_build()
    assert why.startswith(f"{NO_GPU} CUDA_VISIBLE_DEVICES is set to ''.")
    assert why.endswith("Starting one raises RuntimeError: The driver is too old.")
    monkeypatch.setattr(no_device.devices, "is_available", lambda kind: True)
    assert no_device.of_this_build() == ""


def test_a_jobs_host_with_no_device_is_named_and_is_never_a_plain_pass(doctor):
    ranks = rank_0(device="cuda", no_device="")
    ranks[1] = Progress("n02", results={Stage.DEVICE: {"no_device": NO_GPU}})
    report = swept()
    report.add(*gate.missing_devices(ranks))
    code, text = doctor(report)
    assert code == 0 and text.startswith("Passed with 1 warning (no-device).")
    assert f"{NO_GPU} So rank 1 (on n02) ran on the CPU." in " ".join(text.split())
    assert doctor(report, "--strict")[0] == 1


def test_local_takes_no_notice_of_a_launchers_variables(monkeypatch):
    for name, value in {"RANK": "9", "WORLD_SIZE": "4", "MASTER_PORT": "none"}.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--no-probe"]) == 1
    assert main(["doctor", "--no-probe", "--local"]) == 0


@pytest.mark.parametrize(
    "arguments",
    [f"--devices={value}" for value in ("0", "-1", "1.5", "nan", "", "all", "99999")]
    + [f"--min-bandwidth={value}" for value in ("0", "-1", "nan", "inf", "1e999", "", "9GB/s")],
)
def test_a_bad_limit_is_refused(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", arguments])
    assert f"{arguments.partition('=')[2]!r} is not a number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ignore no-devices", "Did you mean no-device?"),
        ("--ignore=", "no finding has the id ''"),
        ("--no-probe --devices 1", "--devices cannot be combined with --no-probe"),
        ("--no-probe --min-bandwidth 1", "--min-bandwidth cannot be combined with --no-probe"),
        ("--packages a --local", "--local cannot be combined with --packages"),
        ("--env a --min-bandwidth 1", "--min-bandwidth cannot be combined with --env"),
        ("--from a --devices 1", "--devices cannot be combined with --from"),
        ("--compare a --min-bandwidth 1", "--min-bandwidth cannot be combined with --compare"),
        ("--compare a --prometheus", "--prometheus cannot be combined with --compare"),
        ("--devices 8", "Add --local"),
    ],
)
def test_what_could_not_be_answered_is_refused_at_once(capsys, monkeypatch, arguments, words):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["doctor", *arguments.split()]) == 2
    output, error = capsys.readouterr()
    assert words in error and not output


def metrics(text):
    """Each metric's labels and values, as the official client reads them."""
    from prometheus_client.parser import text_string_to_metric_families

    found = {}
    for family in text_string_to_metric_families(text):
        assert family.type == "gauge" and family.documentation
        samples = [(sample.labels, sample.value) for sample in family.samples]
        assert len({str(labels) for labels, _ in samples}) == len(samples), "A series is repeated."
        assert not any(sample.timestamp for sample in family.samples)
        found[family.name.removeprefix("distcompat_doctor_")] = samples
    return found


def test_prometheus_reads_the_verdict_the_findings_and_the_bandwidths(doctor):
    report = swept("long-tail")
    report.add(Finding("long-tail", Severity.WARNING, "Another.", ""))
    code, text = doctor(report, "--prometheus", "--min-bandwidth=5", "--ignore=long-tail")
    found = metrics(text)
    assert (code, found["passed"]) == (1, [({}, 0)]) and text.endswith("\n")
    assert [(*labels.values(), value) for labels, value in found["finding"]] == [
        ("low-bandwidth", "error", "false", "false", 1),
        ("long-tail", "warning", "false", "true", 2),
    ]
    assert ({"severity": "info"}, 0) in found["findings"]
    assert ({"check": "bandwidth", "status": "failed"}, 1) in found["check"]
    speeds = found["bus_bandwidth_bytes_per_second"]
    assert [(labels["op"], labels["bytes"], value) for labels, value in speeds] == [
        ("SUM", "1048576", 4e9),
        ("AVG", "1048576", 50e9),
    ]
    assert metrics(doctor(report, "--prometheus")[1])["passed"] == [({}, 1)]


@pytest.mark.parametrize("text", ['a"b', "a\\", "a\\nb", "a\nb 1", '"} 1\n# é,{x="'])
def test_a_label_comes_back_from_prometheus_as_it_was(doctor, text):
    report = swept(text)
    report.sweep.backend = text
    found = metrics(doctor(report, "--prometheus")[1])
    assert found["finding"][0][0]["id"] == text
    assert found["bus_bandwidth_bytes_per_second"][0][0]["backend"] == text


def test_the_slurm_prolog_fails_a_broken_node_and_replaces_its_metrics(tmp_path, capsys):
    env = with_torch(tmp_path, "raise OSError('no libcuda')")
    env["PYTHONPATH"] += f":{ROOT}"
    env |= {"GATE_METRICS": str(tmp_path), "GATE_REPORTS": str(tmp_path), "SLURM_JOB_ID": "7"}
    env |= {"GATE_BIN": str(Path(sys.executable).parent)}
    (tmp_path / "distcompat.prom").write_text("distcompat_doctor_passed 1\n")
    prolog = ROOT / "examples" / "slurm-prolog.sh"
    assert call(prolog, env=env).code == 0, "A job with no GPU needs no check."
    assert call(prolog, env=env | {"SLURM_JOB_GPUS": "2,3"}).code == 1
    found = metrics((tmp_path / "distcompat.prom").read_text())
    assert found["passed"] == [({}, 0)]
    ids = {labels["id"] for labels, _ in found["finding"]}
    assert {"torch-broken", "too-few-devices", "bandwidth-unmeasured"} <= ids
    assert main(["doctor", "--from", str(tmp_path / "distcompat-7.json")]) == 1
    assert "asks for 2 working devices" in capsys.readouterr().out


def test_the_init_container_checks_its_host_alone_under_an_operators_variables(tmp_path):
    manifest = (ROOT / "examples" / "kubernetes-gate.yaml").read_text()
    command = json.loads(re.search(r'command: (\["distcompat".*)', manifest)[1])
    env = with_torch(tmp_path, "raise OSError('no libcuda')") | {"RANK": "3", "WORLD_SIZE": "4"}
    done = call(sys.executable, "-m", *command, env=os.environ | env, cwd=ROOT)
    assert done.code == 1 and done.output.startswith("Failed with 3 errors (torch-broken, too-few")
