"""The doctor with real children: on this machine, and on broken stacks."""

import contextlib
import importlib.util
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from commands import call, until
from doctor_command import DOCTOR, WATCHED, examined, with_torch
from ranks import TORCH

import distcompat
from distcompat.cli import main

one_stack = pytest.mark.stack_independent


@pytest.mark.slow
def test_as_a_gate_on_this_stack_under_a_launchers_variables(tmp_path, capsys):
    flags = "--local", "--backend", "gloo", "--min-bandwidth", "1e-12", "--timeout", "110"
    report, checks, errors = examined(*flags, RANK="5", WORLD_SIZE="4", MASTER_PORT="none")
    has_bad_ipex = importlib.util.find_spec("intel_extension_for_pytorch") and TORCH != (2, 8)
    assert set(errors) - {"import-failed"} == ({"ipex-mismatch"} if has_bad_ipex else set())
    assert not has_bad_ipex or "no attribute 'exit'" in errors["import-failed"]
    assert checks["sweep"] == checks["probe"] == checks["timing"] == checks["bandwidth"] == "passed"
    assert checks["FSDP2 gradients"] == ("passed" if TORCH >= (2, 8) else "skipped")
    assert checks["collectives across nodes"] == "skipped"
    found = {finding["id"] for finding in report["findings"]}
    assert not [id for id in found if id.startswith("faulty-")]
    assert ("gloo-reduce-scatter-ignores-op" in found) == ((2, 3) <= TORCH < (2, 9))
    verdicts = report["capabilities"][0]["backends"][0]["verdicts"]
    assert all(row["fallbacks"] for row in verdicts if row["op"] == "PREMUL_SUM")
    assert ("no-device" in found) == bool(torch.version.cuda and not torch.cuda.is_available())
    if not errors:
        (tmp_path / "report.json").write_text(json.dumps(report))
        excused = (f"--ignore={id}" for id in found if id.startswith(("slow", "no-device")))
        assert main(["doctor", "--from", str(tmp_path / "report.json"), "--strict", *excused]) == 0
        assert len(capsys.readouterr().out.splitlines()) <= 40


@one_stack
def test_without_a_probe_it_imports_no_torch_and_nothing_skipped_looks_passed():
    script = "import sys; from distcompat.cli import main; main(['doctor', '--no-probe'])\n"
    done = call(sys.executable, "-c", script + "assert 'torch' not in sys.modules")
    assert done.code == 0, done.errors
    assert "No collective was checked." in " ".join(done.output.split())
    assert re.search(r"skipped [^:]*probe[^:]*: --no-probe", done.output)
    assert "\x1b" not in done.output


@one_stack
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_in_a_terminal_unless_it_is_turned_off(capsys, monkeypatch, no_color):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    main(["doctor", "--no-probe"])
    assert ("\x1b[" in capsys.readouterr().out) == (not no_color)


@one_stack
def test_in_a_terminal_progress_is_one_line_that_the_report_replaces(tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | with_torch(tmp_path, "import time; time.sleep(0.5); raise OSError('no')")
    with subprocess.Popen(DOCTOR, env=env | {"TERM": "xterm"}, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    progress, title, _ = shown.decode().partition("\r\x1b[K\x1b[31mFailed")
    assert title and re.fullmatch(r"(\r\[ *\d+ s\] import torch\.\.\.\x1b\[K)+", progress)


@one_stack
@pytest.mark.parametrize(
    "arguments",
    ["--max-size 0", "--max-size 1TiB", "--max-size big", "--repeats 0", "--import os;x"],
)
def test_a_bad_option_is_refused(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments.split()])
    assert f"{arguments.split()[1]!r} is not a" in capsys.readouterr().err


@pytest.mark.skipif(dist.is_nccl_available(), reason="needs a torch without NCCL")
def test_a_backend_that_the_build_lacks_is_missing_though_a_job_would_get_another():
    _, checks, errors = examined("--backend", "nccl", "--nproc", "1", DISTCOMPAT="1")
    assert "no backend 'nccl'" in errors["backend-missing"]
    assert (checks["device"], checks["sweep"]) == ("failed", "skipped")


@one_stack
def test_a_report_that_a_job_saved_opens_too(tmp_path, capsys):
    (tmp_path / "report.json").write_text(distcompat.report().to_json())
    assert main(["doctor", "--from", str(tmp_path / "report.json")]) == 0
    assert "a job's own report" in capsys.readouterr().out
    repair = {"call": "all_reduce AVG", "fallbacks": ["avg"], "line": "train.py:7", "times": 3}
    busy = distcompat.report().to_dict() | {"repairs": [repair], "verified": {"wrong": 2}}
    (tmp_path / "report.json").write_text(json.dumps(busy))
    assert main(["doctor", "--from", str(tmp_path / "report.json"), "--verbose"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "3 x all_reduce AVG by avg at train.py:7" in text and "failed verify: wrong: 2" in text


HANGS = """
import os, signal, time

def hanging():
    os.kill(os.getppid(), signal.SIGUSR2)  # The time is up: see watched_doctor.py.
    time.sleep(600)

hanging()
"""


@one_stack
@pytest.mark.parametrize(
    ("source", "id", "words"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "torch-missing", "No module"),
        ("import os; raise OSError(os.environ['MY_TOKEN'])", "torch-broken", "OSError: ***"),
        ("import os; print('bye', flush=True); os._exit(0)", "torch-broken", "bye"),
        ("import ctypes; ctypes.string_at(0)", "torch-broken", "SIGSEGV"),
        ("import os; os.abort()", "torch-broken", "SIGABRT"),
        (HANGS, "stage-stuck", "in time"),
    ],
    ids=["missing", "raising", "exiting", "segfault", "abort", "hang"],
)
def test_it_survives_its_worker_and_the_other_checks_still_run(tmp_path, source, id, words):
    report, checks, errors = examined(doctor=WATCHED, **with_torch(tmp_path, source))
    assert words in errors[id]
    assert (checks["import torch"], checks["probe"]) == ("failed", "skipped")
    assert "ccl-scheduler-path" in [finding["id"] for finding in report["findings"]]
    assert id != "stage-stuck" or "in hanging" in next(iter(report["stacks"].values()))


@one_stack
def test_a_module_that_does_not_import_is_named(tmp_path):
    _, checks, errors = examined("--import", "no_such_backend", **with_torch(tmp_path, ""))
    assert "No module named 'no_such_backend'" in errors["import-failed"]
    assert (checks["import no_such_backend"], checks["probe"]) == ("failed", "skipped")


def is_alive(pid):
    with contextlib.suppress(OSError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


@one_stack
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_no_child_is_left_behind(tmp_path, how):
    source = f"import os, time; open('{tmp_path}/%d.pid' % os.getpid(), 'w'); time.sleep(600)"
    doctor = subprocess.Popen(
        DOCTOR,
        env=os.environ | with_torch(tmp_path, source),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        until(lambda: len(list(tmp_path.glob("*.pid"))) >= 2)
        doctor.send_signal(how)
        assert b"Traceback" not in doctor.communicate(timeout=30)[0]
    finally:
        doctor.kill()
    until(lambda: not any(is_alive(path.stem) for path in tmp_path.glob("*.pid")), 10)
