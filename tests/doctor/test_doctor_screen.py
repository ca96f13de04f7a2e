"""The doctor's one screen: what comes first, what is folded, and what --strict fails."""

import json

import pytest
from ranks import ROOT

from distcompat.cli import main
from distcompat.faults import catalogue

pytestmark = pytest.mark.stack_independent

NVIDIA = "torch==2.9.0 nvidia-nccl-cu12==2.27.5"
AURORA = "torch==2.8.0a0+gitba56102 intel-extension-for-pytorch==2.8.10+xpu oneccl==2021.16.1"
HEALTHY = {
    NVIDIA: "nccl-bf16-premul-sum-zeros nccl-gh200-ll128 nccl-needs-contiguous-tensors",
    "torch==2.8.0 nvidia-nccl-cu12==2.27.3": "nccl-one-rank-tail",
    "torch==2.13.0+cu130 nvidia-nccl-cu13==2.29.7": "nccl-bf16-premul-sum-zeros",
    "torch==2.9.1+rocm6.4": "rccl-reduce-scatter-ignores-op",
    "torch==2.12.0+xpu oneccl==2021.17.2": "xccl-integer-min-max",
    "torch==2.8.0 torch-xla==2.8.0 libtpu==0.0.17": "xla-barrier-does-nothing",
    "torch==2.1.2 torch-xla==2.1.4 neuronx-cc==2.15.141.0": "neuron-groups-ignored",
    "torch==2.7.1 torch-npu==2.7.1.post4": "hccl-premul-sum-emulation",
    "torch==2.8.0+cpu": "gloo-reduce-scatter-ignores-op",
}
"""Some of the silent faults of each stack's own backend."""


@pytest.fixture
def doctor(tmp_path, capsys):
    def doctor(packages, *flags, env=None):
        for flag, text in (("packages", packages.replace(" ", "\n")), ("env", env)):
            if text:
                (tmp_path / flag).write_text(text)
                flags += (f"--{flag}", str(tmp_path / flag))
        return main(["doctor", *flags]), capsys.readouterr().out

    return doctor


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize("packages", HEALTHY)
def test_a_healthy_stack_passes_on_one_screen_that_has_its_silent_faults(doctor, packages):
    code, text = doctor(packages, "--strict")
    assert code == 0 and text.startswith("Passed. Checked the versions. No collective was checked.")
    assert len(text.splitlines()) <= 40 and max(map(len, text.splitlines())) <= 80
    silent = text.split("\nSilently wrong\n")[1].split("\n\n")[0]
    assert set(HEALTHY[packages].split()) <= set(silent.split())
    assert "import distcompat.auto" in flat(silent)
    assert "dtensor-" not in text and "-no-" not in silent
    assert ("gloo-" in text) == packages.endswith("+cpu")


@pytest.mark.parametrize("packages", [*HEALTHY, AURORA])
def test_verbose_and_markdown_keep_every_finding(doctor, packages):
    findings = json.loads(doctor(packages, "--json")[1])["findings"]
    verbose, markdown = flat(doctor(packages, "--verbose")[1]), doctor(packages, "--markdown")[1]
    for finding in findings:
        assert finding["message"] in verbose and finding["id"] in markdown
        assert catalogue.BY_ID[finding["id"]].cure in verbose if finding["link"] else True


def test_what_is_folded_is_counted(doctor):
    findings = json.loads(doctor(NVIDIA, "--json")[1])["findings"]
    text = flat(doctor(NVIDIA)[1])
    assert "set_force_sum_reduction_for_comms(True)" in text and "NCCL_LL128_C2C=0." in text
    assert "6 loud faults that distcompat repairs" in text
    assert "5 faults only with DTensor, FSDP1 or nn.functional (4 not repaired)" in text
    assert sum(finding["id"] not in text for finding in findings) == 6 + 5


def test_the_verdict_comes_first_then_errors_then_what_is_silently_wrong(doctor):
    code, text = doctor(NVIDIA, env="export MASTER_PORT=none NCCL_P2P_DISABLE=1")
    assert code == 1 and flat(text).startswith(
        "Failed with 1 error (rendezvous-invalid) and 1 warning (nccl-transport-disabled). "
        "Checked the versions and the variables."
    )
    marks = "error rendezvous", "warning nccl-bf16", "warning nccl-transport", "--verbose also"
    assert sorted(marks, key=text.index) == list(marks) and len(text.splitlines()) <= 40


def test_strict_fails_on_a_known_hang_and_on_a_setting_and_puts_them_first(doctor):
    code, text = doctor(AURORA, "--strict")
    assert code == 1 and text.startswith("Failed under --strict with 1 warning (oneccl-multinode")
    assert text.index("Upgrade to oneCCL") < text.index("Silently wrong")
    assert "xccl-point-to-point-hang" in text and len(text.splitlines()) <= 40
    assert doctor(AURORA)[0] == 0
    assert doctor(NVIDIA, "--strict", env="export CCL_WORKER_COUNT=2")[0] == 1


def test_a_report_that_an_earlier_release_saved_is_folded_too(capsys):
    assert (
        main(["doctor", "--from", str(ROOT / "tests" / "data" / "reports" / "schema-1.json")]) == 0
    )
    text = capsys.readouterr().out
    assert text.startswith("Passed") and len(text.splitlines()) <= 40


def test_a_comparison_begins_with_its_verdict_and_fits_a_screen(doctor, tmp_path):
    (tmp_path / "old.json").write_text(doctor(NVIDIA, "--json")[1])
    flags = "--compare", str(tmp_path / "old.json")
    text, verbose = doctor(AURORA, *flags)[1], doctor(AURORA, *flags, "--verbose")[1]
    assert text.startswith("Nothing became wrong or refused.") and "more (--verbose)" in text
    assert len(text.splitlines()) <= 40 < len(verbose.splitlines())
    assert "xccl-integer-min-max" in text and "nccl-no-bitwise-ops" in verbose
