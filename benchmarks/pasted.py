"""The time and memory that ``explain`` and the doctor need for large and awkward files."""

import itertools
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import table

MEBIBYTE = 1 << 20
TIMEOUT = (
    "[rank{}]:[E1 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=8, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for "
    "600010 milliseconds before timing out.\n"
)
TRACE = (
    "node{0}:41{0}:41{0} [0] NCCL INFO AllReduce: opCount {1:x} sendbuff 0x7f0000100000 recvbuff "
    "0x7f0000100000 count 4096 datatype 7 op 0 root 0 comm 0x5500001000 [nranks=8] stream 0x55\n"
)
DUMP = (
    "{0}: Thread 0x00007f5cb51bdb80 (most recent call first):\n"
    '{0}:   File "train.py", line {1} in step\n'
    '{0}:   File "train.py", line 90 in <module>\n'
)
LOG, PACKAGES, ENV = "explain --log", "doctor --packages", "doctor --env"


def step(i):
    return f"[rank{i % 64}]: step {i} loss {random.random():.4f} id {random.getrandbits(64):x}\n"


def troubled_step(i):
    if i % 2000:
        return step(i)
    return f"Traceback (most recent call last):\nValueError: {i}\n{TIMEOUT.format(i % 64)}"


# The command, what the file holds, its size in MiB, and its i-th part.
CASES = [
    (LOG, "training steps", 10, step),
    (LOG, "training steps", 200, step),
    (LOG, "steps, with errors throughout", 200, troubled_step),
    (LOG, "only time-outs, of 512 ranks", 20, lambda i: TIMEOUT.format(i % 512)),
    (LOG, "NCCL's trace", 200, lambda i: TRACE.format(i % 8, i // 8)),
    (LOG, "only stack dumps, of 512 ranks", 20, lambda i: DUMP.format(i % 512, i % 7)),
    (PACKAGES, "distinct packages", 2, lambda i: f"p{i}==1.{i}\n" if i else "torch==2.8.0\n"),
    (ENV, "distinct variables", 2, lambda i: f"export NCCL_{i}=x{i}\n"),
    (ENV, "the shortest lines", 2, lambda i: "a=1\n"),
    (ENV, "commands that never close", 2, lambda i: "$(" if i else "export A=1\n"),
]


def write(path, mebibytes, part):
    room = mebibytes * MEBIBYTE
    with path.open("w") as file:
        for text in map(part, itertools.count()):
            if (room := room - len(text)) < 0:
                return
            file.write(text)


def measure(command, path):
    """Return a command's CPU time and peak memory.

    The command runs under a small parent, since a child's peak memory starts at its parent's.
    """
    usage = (
        "import os, subprocess, sys\n"
        "usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)[2]\n"
        "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"
    )
    program = [sys.executable, "-m", "distcompat", *command.split(), os.fspath(path)]
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", usage, *program]).split()
    return f"{float(seconds):.1f} s", f"{int(kibibytes) >> 10} MiB"


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for command, holds, mebibytes, part in CASES:
            write(path, mebibytes, part)
            rows.append([f"`{command}`", f"{mebibytes} MiB of {holds}", *measure(command, path)])
    table("Pasted files", ["Command", "File", "CPU time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
