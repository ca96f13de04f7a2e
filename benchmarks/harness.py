"""Starting a benchmark's ranks, taking turns with stock torch, and summing up."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim import optimizer as optimizers

import distcompat
from distcompat.intercept import functional
from distcompat.intercept.ledger import ABSENT, Ledger, Patch

KIB, MIB = 1 << 10, 1 << 20

# Some benchmarks use the tests' helpers, and the programs that the watch is tested on.
_TESTS = Path(__file__).parent.parent / "tests"
sys.path += [str(_TESTS / folder) for folder in ("", "support", "watch")]

_MARK = "answer: "
_LEAST_PAIRS = 12
_REPLACE = Ledger.replace


def launch(script, ranks, *arguments, env=None, cwd=None, on_the_mock=False):
    """Run ``script --rank`` on new interpreters. Each gives one `answer`, and they are returned.

    The launcher hosts the store, as torchrun does, so no rank waits for another to start one.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONDONTWRITEBYTECODE": "",
        # torch looks up the name of each peer, and a lost DNS reply would cost 5 s.
        "RES_OPTIONS": "attempts:0",
        "LAUNCHED_AT": repr(time.time()),
        **(env or {}),
    }
    python = [sys.executable, _TESTS / "fakecuda"] if on_the_mock else [sys.executable]
    logs = [tempfile.TemporaryFile("w+") for _ in range(ranks)]  # noqa: SIM115
    processes = [
        subprocess.Popen(
            [*python, script, "--rank", *map(str, arguments)],
            env={**variables, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        for rank, log in enumerate(logs)
    ]
    try:
        outputs = [process.communicate(timeout=1800)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for process, log in zip(processes, logs, strict=True):
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    marked = (output.rpartition(_MARK)[2] for output in outputs)
    return [json.loads(text.splitlines()[0]) for text in marked]


def join(batch=True):
    """With few cores, gloo's event thread preempts a worker and spins on its lock for a whole tick.

    That makes small calls slow and erratic, and would hide distcompat's share of them. Linux's
    batch scheduling prevents it.
    """
    if batch and hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo")


def answer(value):
    print(_MARK + json.dumps(value), flush=True)


class Switch:
    """Installs distcompat, and then takes its patches out and puts them back with no new probe.

    Make it before ``init_process_group`` to have the watch on, whose threads then run throughout.
    """

    def __init__(self, force=""):
        distcompat.uninstall()
        self._is_on, self._set_aside, self._kernels, self._libraries = True, {}, [], []
        self._hooks = {}

        def replace(ledger, owner, name, *rest):
            if (owner, name) not in ledger:
                self._set_aside[owner, name] = vars(owner).get(name, ABSENT)
            _REPLACE(ledger, owner, name, *rest)

        def add_kernel(ledger, op, device, kernel, reason):
            ledger.record((op.name(), device), Patch(op.name(), reason, self._drop_kernels))
            self._kernels.append((op, kernel, torch._C._dispatch_key_for_device(device)))
            self._register(*self._kernels[-1])

        Ledger.replace, functional.add_kernel = replace, add_kernel
        os.environ["DISTCOMPAT_FORCE"] = force
        distcompat.install()

    def turn(self, on):
        if on == self._is_on:
            return
        self._is_on = on
        for (owner, name), other in self._set_aside.items():
            self._set_aside[owner, name] = vars(owner).get(name, ABSENT)
            delattr(owner, name) if other is ABSENT else setattr(owner, name, other)
        hooks = optimizers._global_optimizer_pre_hooks
        if on:
            hooks.update(self._hooks)
            for kernel in self._kernels:
                self._register(*kernel)
        else:
            self._hooks = dict(hooks)
            hooks.clear()
            self._drop_kernels()

    def _register(self, op, kernel, key):
        self._libraries.append(torch.library.Library(op.namespace, "IMPL"))
        self._libraries[-1].impl(op, kernel, key)

    def _drop_kernels(self):
        while self._libraries:
            self._libraries.pop()._destroy()

    def race(self, ours, theirs, seconds, turn=0.01, clock=time.perf_counter):
        """Seconds per call of each, in alternating turns. ``theirs`` runs on stock torch."""
        ours()
        each = agreed(min(timed(ours, 1) for _ in range(3)))
        calls = math.ceil(turn / each)
        times = {True: [], False: []}
        for pair in range(max(_LEAST_PAIRS, int(seconds / (2 * calls * each)))):
            for on in sorted(times, reverse=pair % 2):
                self.turn(on)
                call = ours if on else theirs
                if calls > 1:
                    call()  # The swap empties Python's caches of the class.
                times[on].append(timed(call, calls, clock))
        self.turn(True)
        return times[True], times[False]


def alternate(step, set_up, seconds, steps):
    """Times of ``step`` with distcompat and without. ``set_up(on)`` comes before each turn."""
    times = {True: [], False: []}
    end = time.monotonic() + seconds
    for index in itertools.count():
        if agreed(time.monotonic() - end) > 0:
            break
        for on in sorted(times, reverse=index % 2):
            set_up(on)
            times[on] += [timed(step, 1) for _ in range(steps)]
    return times[True], times[False]


def timed(call, calls, clock=time.perf_counter):
    start = clock()
    for _ in range(calls):
        call()
    return (clock() - start) / calls


def thread_seconds():
    """Return the CPU time of the watch's threads."""
    threads = [one for one in threading.enumerate() if one.name.startswith("distcompat-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in threads)


def agreed(seconds):
    """The same number on all ranks, so that they make the same number of calls."""
    if dist.get_world_size() == 1:
        return seconds
    longest = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return longest.item()


def spread(values):
    """The median and its 95% confidence interval, by order statistics."""
    ordered = sorted(values)
    outside = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def ratio(ours, theirs, digits=2):
    """Of paired measurements."""
    found = spread(a / b for a, b in zip(ours, theirs, strict=True))
    return "{:.{n}f}x ({:.{n}f}-{:.{n}f})".format(*found, n=digits)


def share(parts, wholes):
    found = spread(100 * a / b for a, b in zip(parts, wholes, strict=True))
    return "{:.1f}% ({:.1f}-{:.1f})".format(*found)


def size_name(size):
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def table(title, header, rows):
    """As Markdown, so that it can go into docs/figures.md as it is."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print(f"| {' | '.join(map(str.ljust, row, widths))} |", flush=True)
