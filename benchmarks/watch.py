"""The watch: what it costs a call, a step and the store, and how soon it names a fault."""

import collections
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from harness import alternate, answer, join, launch, ratio, table, timed
from torch.optim import optimizer as optimizers

import distcompat
from distcompat.watch.board import Board

SECONDS = 50


class Recording:
    """Takes the recorder's wrappers and the optimizer's hook out, and puts them back."""

    def __init__(self):
        slots = [one for one in vars(dist.ProcessGroup).values() if hasattr(one, "_entry")]
        self._entries = {slot: (slot._entry.__wrapped__, slot._entry) for slot in slots}
        self._hooks = dict(optimizers._global_optimizer_pre_hooks)

    def turn(self, on):
        for slot, both in self._entries.items():
            slot._entry = both[on]
        optimizers._global_optimizer_pre_hooks.clear()
        optimizers._global_optimizer_pre_hooks.update(self._hooks if on else {})


def thread_seconds():
    """The CPU time of the watch's threads."""
    threads = [one for one in threading.enumerate() if one.name.startswith("distcompat-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in threads)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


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
    recording, a, b, rows = Recording(), torch.ones(8), torch.ones(8), []
    for name, call in {
        "all_reduce": lambda: dist.all_reduce(a),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(a, b),
        "all_gather_single": lambda: dist.all_gather_single(a, b),
        "broadcast": lambda: dist.broadcast(a, 0),
        "barrier": lambda: dist.barrier(),
    }.items():
        times, before = {True: [], False: []}, thread_seconds()
        for pair in range(300):
            for on in sorted(times, reverse=pair % 2):
                recording.turn(on)
                times[on].append(timed(call, 50))
        extra = statistics.median(x - y for x, y in zip(times[True], times[False], strict=True))
        later = (thread_seconds() - before) / (300 * 50)
        rows.append([f"`{name}`", f"{extra * 1e6:.1f} µs", f"{later * 1e6:.1f} µs"])
    rows.append(["With no backend", f"{recording_alone(a) * 1e6:.1f} µs", ""])
    recording.turn(True)
    timed(lambda: dist.all_reduce(a), 70_000)
    held = resident_bytes()
    timed(lambda: dist.all_reduce(a), 200_000)
    answer([rows, resident_bytes() - held])


def ddp_step():
    layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, 4, 256)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def steps(kind):
    import training

    distcompat.install()
    join()
    step, recording = ddp_step() if kind == "DDP" else training.build()[1], Recording()
    made, call = collections.Counter(), Board._call
    Board._call = lambda *given: made.update([int(time.monotonic())]) or call(*given)
    alternate(step, recording.turn, 20, steps=1)  # The watch looks more often at a young job.
    began, before = time.monotonic(), thread_seconds()
    ours, without = alternate(step, recording.turn, SECONDS, steps=1)
    share = (thread_seconds() - before) / (time.monotonic() - began)
    assert not distcompat.report().findings
    row = [kind, f"{statistics.median(without) * 1e3:.0f} ms", ratio(ours, without, digits=3)]
    answer([*row, f"{share:.2%}", max(made.values())])
    dist.barrier()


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


def main(parts=("calls", "steps", "scale", "hangs", "faults")):
    if "calls" in parts:
        ((rows, growth),) = launch(__file__, 1, "calls")
        table("Recording a call", ["Call", "On its own thread", "On the watch's"], rows)
        print(f"\nOver 200,000 more calls, the process grew by {growth / 2**20:.1f} MiB.")
    if "steps" in parts:
        header = ["Model", "Step", "With recording", "The threads' CPU", "Store calls a second"]
        table(
            "A step, 2 ranks",
            header,
            [launch(__file__, 2, "steps", k)[0] for k in ("DDP", "FSDP2")],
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
