"""What DISTCOMPAT_VERIFY costs, and which injected faults it catches.

``python benchmarks/verify.py steps 100`` gives only the cost of N=100.
"""

import os
import random
import statistics
import sys
import time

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
PAIRS, STEPS = {100: 20, 1: 4}, 25
"""At N=100, 25 steps have three checks and nine turns, so that every pair has its share."""


def step_time(every):
    """Both sides have distcompat on. Steps are summed: a median would drop the checked steps."""
    distcompat.install(verify=int(every))
    join()
    _, step = build()
    for _ in range(8):  # Past the first call of each kind.
        step()
    registry, pairs = install.current().registry, PAIRS[int(every)]
    states = list(registry.by_id.values())
    verifiers = {True: [state.verifiers for state in states], False: [{} for _ in states]}
    decisions = {True: dict(registry.decisions), False: {}}
    wall, cpu = ({on: [0.0] * pairs for on in verifiers} for _ in range(2))
    for index in range(pairs * STEPS):
        for on in sorted(verifiers, reverse=index % 2):
            for state, side in zip(states, verifiers[on], strict=True):
                state.verifiers = side
            registry.decisions.clear()  # Or the unverified side would still parse its calls.
            registry.decisions.update(decisions[on])
            before = time.process_time()
            wall[on][index // STEPS] += timed(step, 1) / STEPS
            cpu[on][index // STEPS] += time.process_time() - before
            decisions[on] = dict(registry.decisions)
    ratios = [ratio(times[True], times[False], digits=3) for times in (wall, cpu)]
    answer([every, f"{statistics.median(wall[False]) * 1e3:.0f} ms", *ratios])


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
    from injected import judged

    found = []
    for dtype in (torch.float32, torch.bfloat16):
        inputs = torch.randn(size, 2000, generator=torch.Generator().manual_seed(0)).to(dtype)
        for result in (sum(inputs), sum(inputs) / 2, sum(inputs[1:])):
            outcome = judged(Collective.ALL_REDUCE, size, inputs, [result] * size)
            found.append("passes" if not outcome else "caught" if outcome.is_wrong else "a warning")
    return [f"{size:,}", *found]


def share_caught(dtype, length, spoil, trials=40):
    """Of one member's part of a reduce-scatter of normal numbers on 2 simulated ranks."""
    from injected import judged

    generator = random.Random(0)
    inputs = torch.randn(2, 2 * length, generator=torch.Generator().manual_seed(0)).to(dtype)
    caught = 0
    for _ in range(trials):
        result = sum(inputs).view(2, length)
        spoil(result[1], generator)
        outcome = judged(Collective.REDUCE_SCATTER_TENSOR, 2, inputs, result)
        caught += bool(outcome and outcome.is_wrong)
    return caught / trials


def flipping(bits):
    def spoil(part, generator):
        words, bit = (
            part.view(torch.int32 if part.itemsize == 4 else torch.int16),
            generator.choice(bits),
        )
        words[generator.randrange(len(part))] ^= (
            -(1 << bit) if bit == 8 * part.itemsize - 1 else 1 << bit
        )

    return spoil


def swapping(width):
    def spoil(part, generator):
        pair = generator.sample(range(len(part) // width), 2)
        part.view(-1, width)[pair] = part.view(-1, width)[pair[::-1]]

    return spoil


def corruptions():
    def a_nan(part, generator):
        part[generator.randrange(len(part))] = torch.nan

    ways = {"A NaN": (a_nan, a_nan)}
    ways |= {f"Two chunks of {n:,} swapped": (swapping(n),) * 2 for n in (4096, 256, 16, 1)}
    ways["The sign bit"] = flipping([31]), flipping([15])
    ways["A bit of the exponent"] = flipping(range(23, 31)), flipping(range(7, 15))
    ways["One of the mantissa's first 7 bits"] = flipping(range(16, 23)), flipping(range(7))
    ways["One of its next 8"] = flipping(range(8, 16)), None
    ways["One of its last 8"] = flipping(range(8)), None
    dtypes, lengths = (torch.float32, torch.bfloat16), (1 << 17, 1 << 21)
    rows = [
        [what]
        + [
            f"{share_caught(dtype, length, spoil):.0%}" if spoil else ""
            for dtype, spoil in zip(dtypes, spoils, strict=True)
            for length in lengths
        ]
        for what, spoils in ways.items()
    ]
    header = [f"{str(dtype)[6:]}, {length:,}" for dtype in dtypes for length in lengths]
    table("Caught in one rank's reduce-scatter, by its elements", ["Fault", *header], rows)


def traffic(size):
    samples = verifier.most_samples(size)
    sent = 8 * (exchange.HEAD + words_for(Collective.ALL_REDUCE, size, samples))
    return [f"{size:,}", samples, f"{sent:,}", f"{sent * size:,}"]


def steps(*settings):
    rows = [launch(__file__, 2, "step_time", every)[0] for every in settings or PAIRS]
    table("An FSDP2 step on 2 ranks", ["N", "Unverified", "Verified", "Its CPU time"], rows)


def main():
    steps()
    corruptions()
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
    name, *arguments = [word for word in sys.argv[1:] if word != "--rank"] or ["main"]
    globals()[name](*arguments)
