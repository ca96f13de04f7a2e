"""One command for real hardware. One GPU is enough, and it ends within eight minutes.

    python tests/hardware.py [BACKEND:DEVICE ...] [-- pytest's arguments]

It runs the accelerator's tests and the doctor on several ranks, and writes hardware-report.md.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401
import torch
from ranks import ROOT, free_port

REPORT = Path("hardware-report.md")
SECONDS, FOR_THE_DOCTOR = 460, 90


def default_targets():
    if torch.cuda.is_available():
        return ["nccl:cuda", "gloo:cuda"]
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return ["xccl:xpu"]
    sys.exit("This torch sees no GPU. To try the command itself, name gloo:cpu.")


def run(commands, seconds):
    """Whether all succeeded, and their output. Each is a list of arguments and its variables."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | variables,
                cwd=ROOT,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            for arguments, variables in commands
        ]
        end, note = time.monotonic() + seconds, ""
        try:
            for process in processes:
                process.wait(max(0, end - time.monotonic()))
        except subprocess.TimeoutExpired:
            note = f"\nStopped after {seconds:.0f} s."
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return all(process.wait() == 0 for process in processes), output.read() + note


def doctor(backend):
    """As a job of two ranks, so that on one GPU each can claim a host of its own."""
    arguments = ["-m", "distcompat", "doctor", "--backend", backend, "--verbose"]
    arguments += ["--timeout", str(FOR_THE_DOCTOR - 10)]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    commands = []
    for rank in map(str, range(2)):
        variables = job | {"RANK": rank, "LOCAL_RANK": rank}
        if torch.cuda.device_count() == 1:
            variables |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        commands.append((arguments, variables))
    return commands


def tests(target, extra):
    files = ["tests/fallbacks/test_accelerator.py", "tests/project/test_hardware.py"]
    arguments = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *files, *extra]
    return [(arguments, {"TEST_HARDWARE": target})]


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    targets, extra = arguments[:split] or default_targets(), arguments[split + 1 :]
    end = time.monotonic() + SECONDS
    devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    sections = [f"# distcompat on real hardware\n\ntorch {torch.__version__}; devices: {devices}\n"]
    all_passed = True

    def step(title, commands, seconds):
        nonlocal all_passed
        print(f"{title}... ", end="", flush=True)
        has_passed, output = run(commands, seconds)
        all_passed &= has_passed
        print(outcome := "passed" if has_passed else "FAILED")
        indented = "".join(f"    {line}\n" for line in output.splitlines())
        sections.append(f"## {title}: {outcome}\n\n{indented}")
        REPORT.write_text("\n".join(sections), encoding="utf-8")

    backend = targets[0].partition(":")[0]
    step(f"The doctor on {backend}", doctor(backend), FOR_THE_DOCTOR)
    for index, target in enumerate(targets):
        share = (end - time.monotonic()) / (len(targets) - index)
        step(f"The tests on {target}", tests(target, extra), share)
    print(f"Please send us {REPORT.resolve()}.")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
