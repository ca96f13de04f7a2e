"""``make demo``: repair an FSDP2 job that fails on plain torch, and explain a job that hangs."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TRAIN, HANG = Path(__file__).with_name("train.py"), Path(__file__).with_name("hang.py")
ONE_LINE = "import distcompat.auto"


def run(script, ranks):
    """Run a script on this many local ranks, and return what rank 0 prints."""
    with socket.socket() as reserved:  # It keeps the other jobs off this port.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        env = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(reserved.getsockname()[1]),
            "WORLD_SIZE": str(ranks),
            "OMP_NUM_THREADS": "1",
        }
        if sys.platform == "linux":
            env["GLOO_SOCKET_IFNAME"] = "lo"
        processes = [
            subprocess.Popen(
                [sys.executable, script],
                env={**env, "RANK": str(rank)},
                stdout=subprocess.DEVNULL if rank else subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(ranks)
        ]
        try:
            return processes[0].communicate(timeout=300)[0]
        finally:
            for process in processes:
                process.kill()
                process.wait()


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]


def show_failure(output):
    if refusal := re.search(r"\w*Error: .*PREMUL_SUM.*", output):
        print(f"   {refusal[0]}")
    elif losses_in(output):
        print("   It trains: this torch ignores PREMUL_SUM, which a factor of 1 happens to hide.")
    else:
        sys.exit(f"It failed for another reason than PREMUL_SUM:\n{output}")


def show_repair(output, single_output):
    losses, single = losses_in(output), losses_in(single_output)
    if not single or len(losses) != len(single):
        sys.exit(f"Training failed:\n{output if single else single_output}")
    print("   step   2 ranks   1 process")
    for step, (ours, theirs) in enumerate(zip(losses, single, strict=True), 1):
        print(f"   {step:4}  {ours:8.6f}   {theirs:9.6f}")
    difference = max(abs(ours - theirs) for ours, theirs in zip(losses, single, strict=True))
    if not difference < 1e-4:
        sys.exit(f"\nThe losses differ by up to {difference:.1e}.")
    print(f"\n   The losses match: they differ by at most {difference:.1e}.")


def show_hang(output):
    finding = re.search(r"distcompat: calls-differ.*(\n  .*)+", output)
    if not finding:
        sys.exit(f"The hang was not explained:\n{output}")
    for line in finding[0].splitlines():
        print(f"   {line}")


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as jobs:
        with_the_line = Path(folder, "train.py")
        with_the_line.write_text(f"{ONE_LINE}\n{TRAIN.read_text()}")
        plain, repaired = jobs.submit(run, TRAIN, 2), jobs.submit(run, with_the_line, 2)
        single = jobs.submit(run, TRAIN, 1)
        hung = jobs.submit(run, HANG, 1)  # This script starts its own ranks.

        print("1. examples/train.py: FSDP2 on 2 CPU ranks, with plain torch\n", flush=True)
        show_failure(plain.result())
        print(f"\n2. The same script with `{ONE_LINE}`\n", flush=True)
        show_repair(repaired.result(), single.result())
        print("\n3. examples/hang.py: only rank 0 calls all_reduce, so the job hangs\n", flush=True)
        show_hang(hung.result())


if __name__ == "__main__":
    main()
