"""The watch: what it costs a call and the store, and how soon it names a fault."""

import collections
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from harness import answer, join, launch, table, thread_seconds, timed
from memory import resident

import distcompat
from distcompat.watch.board import Board


def recording_alone(tensor):
    """The least of 40 loops, called through two frames that pass for torch's."""
    from distcompat.api import install
    from distcompat.c10d import outline
    from distcompat.plan.cells import Collective

    torchs, given = {"__name__": "torch"}, (dist.group.WORLD, [tensor], dist.AllreduceOptions())
    source = "inner = lambda call, given: call(*given)\nouter = lambda *both: inner(*both)"
    exec(compile(source, "torch.py", "exec"), torchs)
    read = outline.method_reader(Collective.ALL_REDUCE, "allreduce")
    calls = [install.current().registry.recorder.recorded(lambda *_: None, read), lambda *_: None]
    recorded, bare = (
        min(timed(lambda call=call: torchs["outer"](call, given), 2000) for _ in range(40))
        for call in calls
    )
    return recorded - bare


def calls():
    distcompat.install()
    join()
    tensor = torch.ones(8)
    timed(lambda: dist.all_reduce(tensor), 70_000)
    held, before = resident("VmRSS"), thread_seconds()
    timed(lambda: dist.all_reduce(tensor), 200_000)
    growth, later = resident("VmRSS") - held, (thread_seconds() - before) / 200_000
    answer([recording_alone(tensor), later, growth])


def at_scale(size):
    """Threads stand in for ranks. The store, its connections, the rounds and the judge are real."""
    from types import SimpleNamespace

    import snapshots

    from distcompat.c10d import stores
    from distcompat.watch.findings import Results
    from distcompat.watch.judge import judge
    from distcompat.watch.pace import pace
    from distcompat.watch.rounds import Rounds
    from distcompat.watch.schedule import Schedule

    sys.setswitchinterval(0.2)  # Or the threads that wait for the GIL would take the CPU.
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    address, found, made, judging = stores.address_of(server, size), {}, collections.Counter(), []
    began, job = time.monotonic(), SimpleNamespace(fault=None, since=0.0)

    class Member:
        token, may_be_waiting, has_failed, is_quiet = "token", True, False, False

        def __init__(self, rank):
            self.rank, self.size, self.results = rank, size, Results()
            self._own, self._made = snapshots.Rank(rank, size), 0
            self._schedule = Schedule(self, stall=60)

        @property
        def progress(self):
            """Ten calls a second, until the hang."""
            return int(10 * ((job.since if job.fault == "hang" else time.monotonic()) - began))

        @property
        def waited(self):
            return time.monotonic() - job.since if job.fault == "hang" else 0.0

        def snapshot(self, is_answer=False):
            count, odd = self.progress, int(10 * (job.since - began))
            if job.fault == "op" and self._made <= odd < count and self.rank == size // 3:
                self._own.call(times=odd - self._made).call("max")
                self._made = odd + 1
            self._own.call(times=count - self._made)
            self._made = count
            if job.fault == "hang" and not self._own.facts:
                self._own.recv((self.rank + 1) % size)
            if self.waited:
                self._own.waits(self.waited)
            snapshot = self._own.snapshot()
            if is_answer:
                self._own.history.note_answer()
                self._schedule.note_answer()
            return snapshot

        def wants_round(self):
            return self._schedule.wants_round()

        def judge(self, census):
            start = time.thread_time()
            pace(census)
            findings = judge(census, found)
            judging.append(time.thread_time() - start)
            return findings

        def learn(self, finding, is_own):
            found.setdefault(finding.key, time.monotonic() - job.since)

    call = Board._call
    Board._call = lambda *given: made.update([int(time.monotonic() - began)]) or call(*given)
    boards = [Board(address.connect(), "benchmark") for _ in range(size)]
    boards[0].lay_out(size)
    for rank, board in enumerate(boards):
        threading.Thread(
            target=Rounds(Member(rank), address).run, args=[board], daemon=True
        ).start()
    time.sleep(75)
    healthy = [made[second] for second in range(35, 75)]
    row = [
        f"{size:,}",
        f"{statistics.mean(healthy):.0f}",
        f"{statistics.median(judging) * 1e3:.0f} ms",
    ]
    job.since, job.fault = time.monotonic(), sys.argv[-1]
    while not found:
        time.sleep(0.1)
    ((key, seconds),) = found.items()
    answer([*row, f"`{key.partition('/')[0]}` after {seconds:.0f} s"])
    os._exit(0)


def time_to_name(case):
    """On gloo. The tests' groups time out after 60 s, so the stall is shorter than that."""
    import test_watch_hangs as hangs
    import watched

    finding_id, function, size, *args = case
    began = time.monotonic()
    env = {"DISTCOMPAT_PROBE": "0", "DISTCOMPAT_STALL": "20"}
    watched.run(
        getattr(hangs, function), size, "gloo", *args, until=finding_id, env=env, deadline=200
    )
    return [f"`{finding_id}`", f"{time.monotonic() - began:.0f} s"]


HANGS = [
    ("calls-differ", "a_branch_on_the_rank", 3),
    ("calls-differ", "a_skipped_batch", 2),
    ("deadlock", "all_receive_first", 4),
    ("ended-rank", "one_leaves", 2, "raises"),
    ("late-rank", "a_stuck_loader", 3),
    ("silent-rank", "one_goes_silent", 2, "is stopped"),
    ("backend-stuck", "a_backend_that_hangs", 2),
]


def faults():
    import ranks
    import test_watch_disagree as cases

    injected = [*cases.CASES, *cases.MISSED]
    outcomes = ranks.run(cases.each_in_a_new_world, 3, injected, env=cases.FAST, deadline=600)[0]
    named = {case: {f"`{one.id}`" for one in found} for case, (found, _) in outcomes.items()}
    return [
        [case.__name__.replace("_", " "), ", ".join(ids) or "missed"] for case, ids in named.items()
    ]


def main(parts=("calls", "scale", "hangs", "faults")):
    if "calls" in parts:
        ((own, later, growth),) = launch(__file__, 1, "calls")
        print(
            f"\nRecording a call with no backend takes {own * 1e6:.1f} µs, and {later * 1e6:.1f} "
            f"µs later on the watch's thread. Over 200,000 calls the process grew by "
            f"{growth / 2**20:.1f} MiB."
        )
    if "scale" in parts:
        with ThreadPoolExecutor() as pool:
            rows = pool.map(lambda fault: launch(__file__, 1, "scale", fault)[0], ["hang", "op"])
        table("Simulated ranks", ["Ranks", "Store calls a second", "A judgement", "Finding"], rows)
    if "hangs" in parts:
        time_to_name(HANGS[0])  # The first starts the server from which ranks are forked.
        table("From the launch to the finding", ["Finding", "Time"], map(time_to_name, HANGS))
    if "faults" in parts:
        table("Injected faults", ["Fault", "Finding"], faults())


if __name__ == "__main__":
    if "--rank" not in sys.argv:
        main(sys.argv[1:]) if sys.argv[1:] else main()
    elif sys.argv[2] == "scale":
        at_scale(1024)
    else:
        globals()[sys.argv[2]](*sys.argv[3:])
