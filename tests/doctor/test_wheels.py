"""Wheels that overwrite each other are named, and those that can share a folder are not."""

import json

import pytest

from distcompat.cli import main
from distcompat.doctor.checks import wheel_findings

pytestmark = pytest.mark.stack_independent


@pytest.fixture
def overwriting(tmp_path, capsys):
    def run(lines):
        (tmp_path / "list").write_text(f"torch==2.12.0+cu130\n{lines}\n")
        main(["doctor", "--json", "--packages", str(tmp_path / "list")])
        findings = json.loads(capsys.readouterr().out)["findings"]
        return [one["message"] for one in findings if one["id"] == "wheels-overwrite"]

    return run


@pytest.mark.parametrize("form", ["{}=={}", "[pip3] {}=={}", "{:30}{}", "{}  {}  pypi_0  pypi"])
@pytest.mark.parametrize(
    "wheels",
    [
        {"nvidia-nccl-cu12": "2.29.3", "nvidia-nccl-cu13": "2.29.7"},
        {"nvidia-nccl-cu11": "2.21.5", "nvidia-nccl-cu12": "2.21.5"},
        {"nvidia-cudnn-cu12": "9.10.2.21", "nvidia-cudnn-cu13": "9.20.0.48"},
        {"triton": "3.4.0", "pytorch-triton": "3.5.0+git1234567"},
        {"triton": "3.4.0", "pytorch-triton-rocm": "3.4.0"},
        {"libtpu": "0.0.17", "libtpu-nightly": "0.1.dev20240916"},
    ],
)
def test_both_wheels_are_named(overwriting, form, wheels):
    (message,) = overwriting("\n".join(form.format(*wheel) for wheel in wheels.items()))
    assert all(f"{name} {version}" in message for name, version in wheels.items())


@pytest.mark.parametrize(
    "lines",
    [
        "nvidia-nccl-cu13==2.29.7\nnvidia-cudnn-cu12==9.10.2.21\ntriton==3.7.1",
        "nvidia-cudnn-cu11==8.5.0.96\nnvidia-cudnn-cu12==9.1.0.70",
        "nvidia-cusparselt-cu12==0.6.2\nnvidia-cusparselt-cu13==0.8.1",
        "libtpu==0.0.17\nlibtpu-nightly==0.1.dev20241010+nightly.cleanup",
        "[pip3] nvidia-nccl-cu13==2.29.7\n[conda] nvidia-nccl-cu12  2.27.3  pypi_0  pypi",
        "nvidia-nccl-cu13==2.29.7\nIt worked with:\ntorch==2.8.0\nnvidia-nccl-cu12==2.27.3",
        "nvidia-nccl-cu13==2.29.7 ; extra == 'a'\nnvidia-nccl-cu12==2.27.3 ; extra == 'b'",
    ],
)
def test_wheels_that_may_not_collide_are_left_alone(overwriting, lines):
    assert overwriting(lines) == []


@pytest.mark.parametrize(("folders", "count"), [("aa", 1), ("ab", 0)])
def test_on_this_machine_only_wheels_in_one_folder_collide(tmp_path, monkeypatch, folders, count):
    for folder, name in zip(folders, ["nvidia_nccl_cu12", "nvidia_nccl_cu13"], strict=True):
        record = tmp_path / folder / f"{name}-2.29.3.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 2.29.3\n")
        monkeypatch.syspath_prepend(record.parent)
    assert len(list(wheel_findings.of_this_machine())) == count
