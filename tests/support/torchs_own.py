"""Run the distributed tests that ship with torch on NCCL: on stock torch, then with distcompat.

    python tests/fakecuda tests/support/torchs_own.py [PATTERN] [--cache FILE] [--logs FOLDER]

It exits 1 if a test passes only on stock torch, or draws a complaint from the mock only with
distcompat. torch's tests need the package expecttest. They set no device before init, so the probe
may wait for a test's first collective on the GPU, and never run in a test that has none.
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from pathlib import Path

os.environ.update(BACKEND="nccl", WORLD_SIZE="2", FAKECUDA_DEVICES="2")  # Read by the imports.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")  # Or they would spoil CUDA for a fork.

import torch
import torch._dynamo  # Or DDP would import it in every rank.
from torch.testing._internal import common_distributed, common_utils
from torch.testing._internal.distributed import distributed_test

import distcompat

PROBED = "This rank has probed NCCL."
AGREEMENTS = ("passed on both", "skipped", "failed on both")
REGRESSIONS = ("passed only on stock", "drew a complaint only with distcompat")
DIFFERENCES = (*REGRESSIONS, "passed only with distcompat")


class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    """torch starts the ranks and judges them, as it does upstream, but here they are forked."""

    is_on = False
    probes_first = False

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def tearDown(self):
        for process in self.processes:
            process.kill()
            process.join()
        Path(self.file_name).unlink(missing_ok=True)
        super().tearDown()

    @classmethod
    def _run(cls, rank, *args, **keywords):
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)  # It is the test's log.
        if cls.is_on:
            distcompat.install()
            if cls.probes_first:
                torch.cuda.set_device(rank)
        super()._run(rank, *args, **keywords)

    def run_test(self, *args):
        assert distcompat.report().installed == self.is_on, "is DISTCOMPAT set?"
        super().run_test(*args)
        if self.is_on and any(map(has_probed, distcompat.report().capabilities)):
            print(PROBED, flush=True)


def has_probed(found):
    is_nccl = found.backends.get("cuda") == "nccl"
    return is_nccl and found.verdict("all_reduce", "sum", device="cuda").evidence == "tried"


def run(name, is_on, folder):
    """How one test ends, the words of the mock's complaints, and whether there was a probe."""
    log = folder / f"{name}.{'distcompat' if is_on else 'stock'}.log"
    complaints = log.with_suffix(".complaints")
    log.write_text("")
    complaints.write_text("")
    os.environ["FAKECUDA_LOG"] = str(complaints)
    Case.is_on = is_on
    result, start = unittest.TestResult(), time.monotonic()
    with log.open("a", buffering=1) as file, contextlib.redirect_stdout(file):
        common_distributed.logger.handlers = [logging.StreamHandler(file)]
        unittest.TestSuite([Case(name)]).run(result)
        errors = "".join(text for _, text in result.errors + result.failures)
        file.write(errors)
    outcome = "failed" if errors else "skipped" if result.skipped else "passed"
    print(f"{log.stem}: {outcome} in {time.monotonic() - start:.1f} s", file=sys.stderr)
    words = {line.partition(":")[0] for line in complaints.read_text().splitlines()}
    return {
        "outcome": outcome,
        "complaints": sorted(words - {"note"}),
        "probed": PROBED in log.read_text(errors="replace"),
    }


def verdicts(stock, patched):
    if stock["outcome"] == "passed":
        yield "passed on both" if patched["outcome"] == "passed" else "passed only on stock"
    else:
        yield "passed only with distcompat" if patched["outcome"] == "passed" else "failed on both"
    if set(patched["complaints"]) - set(stock["complaints"]):
        yield "drew a complaint only with distcompat"


def compare(names, cache, folder):
    """The names under each verdict, and under "probed"."""
    saved = json.loads(cache.read_text()) if cache.exists() else {}
    stock = saved.setdefault(torch.__version__, {})
    found = collections.defaultdict(list)
    for name in names:
        if name not in stock:
            stock[name] = run(name, False, folder)
            cache.write_text(json.dumps(saved, indent=1))
        if stock[name]["outcome"] == "skipped":
            found["skipped"].append(name)
            continue
        patched = run(name, True, folder)
        races = " (by chance? It has a RACE on stock)" * ("RACE" in stock[name]["complaints"])
        for verdict in verdicts(stock[name], patched):
            found[verdict].append(name + races)
        if patched["probed"]:
            found["probed"].append(name)
    return found


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--cache", type=Path, help="a file that keeps the results on stock torch")
    parser.add_argument("--logs", type=Path, help="a folder that keeps each test's output")
    parser.add_argument("--deadline", type=float, default=40, help="seconds for each test")
    parser.add_argument(
        "--probe-first",
        action="store_true",
        help="set the device before init, so that the probe is not in the test's first collective",
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    names = unittest.defaultTestLoader.getTestCaseNames(Case)
    names = [name for name in names if re.search(options.pattern, name)]
    if not names:
        sys.exit(f"No test matches {options.pattern!r}.")
    print(f"torch {torch.__version__}, {distcompat.__file__}", flush=True)
    Case.probes_first = options.probe_first
    common_distributed.get_timeout = lambda test: options.deadline
    common_utils.check_if_enable = lambda test: None  # It is for torch's CI, and starts CUDA.
    common_distributed.logger.propagate = False
    gc.freeze()  # A pass over these objects would copy their pages in every rank.
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        found = compare(names, options.cache or Path(scratch, "stock.json"), folder)
    gc.unfreeze()  # Or Triton would report leaks at exit.
    for verdict in AGREEMENTS + DIFFERENCES:
        print(f"{len(found[verdict]):4} {verdict}")
        for name in found[verdict] if verdict in DIFFERENCES else ():
            print(f"       {name}")
    print(f"{len(found['probed']):4} passed with distcompat and ended with NCCL probed")
    return int(any(found[verdict] for verdict in REGRESSIONS))


if __name__ == "__main__":
    sys.exit(main())
