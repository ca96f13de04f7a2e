"""What DISTCOMPAT_VERIFY costs, and which injected faults it catches."""

import os
import statistics
import sys

import torch
import torch.distributed as dist
from harness import MIB, answer, join, launch, ratio, table, timed
from memory import resident
from staging import extra
from training import build

import distcompat
from distcompat.api import install
from distcompat.plan.cells import Collective
from distcompat.verify import exchange, verifier
from distcompat.verify.check import words_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64]
PAIRS, STEPS = {100: 20, 1: 8}, 8


def step_time(every):
    """Both sides have distcompat on. Steps are summed: a median would drop the checked steps."""
    distcompat.install(verify=int(every))
    join()
    _, step = build()
    for _ in range(8):  # Past the first call of each kind.
        step()
    states = list(install.current().registry.by_id.values())
    sides = {True: [(s.verifiers, {}) for s in states], False: [({}, {}) for _ in states]}
    times = {on: [0.0] * PAIRS[int(every)] for on in sides}
    for index in range(PAIRS[int(every)] * STEPS):
        for on in sorted(sides, reverse=index % 2):
            for state, side in zip(states, sides[on], strict=True):
                state.verifiers, state.natives = side
            times[on][index // STEPS] += timed(step, 1) / STEPS
    ours, plain = times[True], times[False]
    answer([every, f"{statistics.median(plain) * 1e3:.0f} ms", ratio(ours, plain, digits=3)])


def memory():
    distcompat.install(verify=1)
    join()
    whole, small = torch.ones(128 * MIB), torch.ones(64)
    calls = {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
    }
    rows = []
    for name, call in calls.items():
        call()
        peak = extra(lambda call=call: (call(), distcompat.check()))
        rows.append([f"The peak of a 512 MiB `{name}`", f"{peak / MIB:.1f} MiB"])
    for _ in range(500):
        dist.all_reduce(small)
    before = resident("VmRSS")
    for _ in range(10_000):
        dist.all_reduce(small)
    answer([*rows, ["Growth over 10,000 calls", f"{(resident('VmRSS') - before) / MIB:.1f} MiB"]])


def faults():
    import injected

    injected.start(int(os.environ["RANK"]))
    cases = {
        "all_reduce": injected.ON_REDUCTIONS | injected.ON_ALL_REDUCE,
        "reduce_scatter_tensor": injected.ON_REDUCTIONS,
        "all_gather_into_tensor": injected.ON_MOVES,
    }
    cases["all_reduce"]["one wrong element, on all"] = injected.after(lambda flat: flat[1].add_(9))
    cases["all_reduce"]["a scale of 1.01"] = injected.after(lambda flat: flat.copy_(flat * 1.01))
    found = {}
    for name, kinds in cases.items():
        for what, fault in kinds.items():
            missed = []
            for dtype in DTYPES:
                if not injected.caught(
                    fault, lambda n=name, d=dtype: injected.make(n, d, length=30_001)
                ):
                    missed.append(str(dtype).removeprefix("torch."))
            found[f"`{name}`: {what}"] = _verdict(missed)
    answer(found)


def _verdict(missed):
    if len(missed) in (0, len(DTYPES)):
        return "missed" if missed else "caught"
    return f"missed in {', '.join(missed)}"


def simulated(size):
    """The members' checks of a ring's sum, all in one process."""
    from test_verify_harmless import judged

    found = []
    for dtype in (torch.float32, torch.bfloat16):
        inputs = torch.randn(size, 2000, generator=torch.Generator().manual_seed(0)).to(dtype)
        for result in (sum(inputs), sum(inputs) / 2, sum(inputs[1:])):
            outcome = judged(Collective.ALL_REDUCE, size, inputs, [result] * size)
            found.append("passes" if not outcome else "caught" if outcome.is_wrong else "a warning")
    return [f"{size:,}", *found]


def traffic(size):
    samples = verifier.most_samples(size)
    sent = 8 * (exchange.HEAD + words_for(Collective.ALL_REDUCE, size, samples))
    return [f"{size:,}", samples, f"{sent:,}", f"{sent * size:,}"]


def main():
    rows = [launch(__file__, 2, "step_time", every)[0] for every in PAIRS]
    table("An FSDP2 step on 2 ranks", ["N", "Unverified", "Verified"], rows)
    rows = launch(__file__, 2, "memory", env={"MALLOC_MMAP_THRESHOLD_": str(MIB)})[0]
    table("Resident memory with N=1", ["", "Extra"], rows)
    rows = map(traffic, (2, 8, 128, 1024, 10_000))
    table("One check of a reduction", ["Ranks", "Samples", "Bytes sent", "Bytes received"], rows)
    columns = {f"{size} ranks": launch(__file__, size, "faults")[0] for size in (2, 3, 8)}
    rows = [[case, *(found[case] for found in columns.values())] for case in columns["2 ranks"]]
    table("Injected faults", ["Fault", *columns], rows)
    header = [
        f"{d} {what}" for d in ("float32", "bfloat16") for what in ("right", "halved", "short")
    ]
    table("Simulated sums; short: of one rank", ["Ranks", *header], map(simulated, (64, 256, 1024)))


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:]) if "--rank" in sys.argv else main()
