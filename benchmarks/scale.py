"""Ranks agreeing on the plan, on a real TCPStore.

The rounds of a real probe on three ranks are recorded. Simulated ranks, each a thread with a
connection of its own, then go through those rounds with distcompat's own code.
"""

import collections
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist
from harness import answer, launch, table

import distcompat
from distcompat.probe.config import RankInfo, configure
from distcompat.probe.consensus import pack
from distcompat.probe.store_consensus import StoreConsensus

SIZES = (16, 64, 256, 1024)
HUGE, PER_HOST, TIMEOUT = 100_000, 8, 300


def record():
    rounds, real = [], StoreConsensus.agree

    def recorded(consensus, report, decide, timeout, among=None):
        rounds.append([report, among, real(consensus, report, decide, timeout, among)])
        return rounds[-1][-1]

    StoreConsensus.agree = recorded
    distcompat.install()
    dist.init_process_group("gloo")
    answer(rounds)
    dist.destroy_process_group()


class Counting:
    def __init__(self, store):
        self.store, self.calls, self.bytes = store, collections.Counter(), 0

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self.store, name)(*args)
            self.calls["poll" if name == "add" and args[1] == 0 else "other"] += 1
            self.bytes += sum(len(data) for data in (*args, result) if isinstance(data, bytes))
            return result

        return call


def info_of(rounds, rank):
    return {**rounds[0][0], "host": f"node{rank // PER_HOST}"}


def check_in(reports):
    infos = {rank: RankInfo(**report) for rank, report in reports.items()}
    return asdict(configure(infos, range(len(infos)))), {}


def connect():
    return Counting(dist.TCPStore("127.0.0.1", int(os.environ["PORT"])))


def simulate(rounds, size):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A thread that waits for the GIL wakes at this interval. With 2,048 threads and the default,
    # that alone fills the CPU, which no real rank has to bear.
    sys.setswitchinterval(10)
    stores = [connect() for _ in range(size)]

    def member(rank):
        consensus = StoreConsensus(stores[rank], rank, range(size), "gloo")
        consensus.agree(info_of(rounds, rank), check_in, TIMEOUT)
        for report, among, decision in rounds[1:]:
            consensus.agree(report, lambda reports, decision=decision: decision, TIMEOUT, among)
        consensus.close()

    server = Path(f"/proc/{os.getppid()}/task")
    before, start = busy(server), time.perf_counter()
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(member, range(size)))
    seconds, served = time.perf_counter() - start, busy(server) - before
    first, *others = stores
    calls = sorted({sum(store.calls.values()) for store in others})
    answer([calls, first.calls, others[-1].bytes, served, seconds])


def busy(tasks):
    """Seconds that a process has spent on a CPU."""
    return sum(int(path.read_text().split()[0]) for path in tasks.glob("*/schedstat")) / 1e9


def lead(rounds, size):
    """Only the first rank's part, with every other rank's report in the store already."""
    store = connect()
    consensus = StoreConsensus(store, 0, range(size), "gloo")
    consensus.name = "huge"
    store.add("distcompat/tickets", size - 1)
    seconds = 0
    for number, (report, among, _) in enumerate(rounds, 1):
        ranks = (among or range(size))[1:]
        for rank in ranks:
            own = info_of(rounds, rank) if number == 1 else report
            store.set(f"distcompat/huge/{number}/{rank}", pack(["", own]))
        store.add(f"distcompat/huge/{number}/count", len(ranks))
        start = time.perf_counter()
        consensus.agree(report, check_in if number == 1 else len, TIMEOUT, among)
        seconds += time.perf_counter() - start
    answer(seconds)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(launch(__file__, 3, "record")[0], file)
        file.flush()

        def run(role, size):
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            return launch(__file__, 1, role, file.name, size, env={"PORT": str(server.port)})[0]

        rows = []
        for size in SIZES:
            calls, first, moved, served, seconds = run("simulate", size)
            rows.append(
                [
                    f"{size:,}",
                    f"{calls[0]}, or {calls[-1]} for a prober",
                    f"{first['other']}, and {first['poll']} polls",
                    f"{moved:,}",
                    f"{served / size * 1e6:.0f} µs",
                    f"{seconds:.2f} s",
                ]
            )
        leading = run("lead", HUGE)
    header = [
        "Ranks",
        "Calls by each rank",
        "By rank 0",
        "Bytes a rank",
        "Store's CPU a rank",
        "Time",
    ]
    table("Agreeing on the plan", header, rows)
    print(
        f"\nFor {HUGE:,} ranks: {calls[0] * HUGE:,} calls and {moved * HUGE / 1e6:.0f} MB, "
        f"which take the store {served / size * HUGE:.0f} s (worked out). "
        f"Rank 0's own part takes {leading:.1f} s (measured)."
    )


if __name__ == "__main__":
    if "--rank" not in sys.argv:
        main()
    elif sys.argv[2] == "record":
        record()
    else:
        role, path, size = sys.argv[2:]
        {"simulate": simulate, "lead": lead}[role](json.loads(Path(path).read_text()), int(size))
