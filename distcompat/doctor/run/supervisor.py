"""Starting the children and watching them until a deadline: here, or as one rank of a job."""

import contextlib
import copy
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace

from distcompat.doctor.run.aborts import Losses
from distcompat.doctor.run.children import Child, Event
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.relay import MALFORMED, RelayClient, RelayServer
from distcompat.doctor.run.stages import STOCK, WITH_CALLS, Stage
from distcompat.doctor.run.task import Task
from distcompat.doctor.xla import settings as xla
from distcompat.environment import packages

_TICK = 0.05
_AFTER_A_FAILURE = 5.0
_FOR_TRACEBACKS = 0.7
_FOR_OTHER_DEATHS = 0.15
_SILENCE = 3.5
_FOR_THE_VERDICT = 3.0

_OF_A_LAUNCHER = (
    "FLUX_",
    "JSM_",
    "MV2_COMM_",
    "MVP_COMM_",
    "TORCHELASTIC_",
    "PMI",
    "PALS_",
    "OMPI_",
    "MPI_LOCAL",
    "SLURM_",
    "GROUP_RANK",
    "NCCL_COMM_ID",
)


class Terminated(BaseException):
    """Raised on SIGTERM, with which a launcher ends the other ranks when one dies."""


@dataclass
class Supervisor:
    task: Task
    tell: Callable[[str, str], None]
    """A function that is told rank 0's stage, and what it is doing there."""
    ranks: dict[int, Progress] = field(default_factory=dict)
    imports: dict[str, Progress] = field(default_factory=dict)
    was_terminated: bool = False
    losses: Losses = field(default_factory=Losses)
    first_crash: dict[int, Progress] = field(default_factory=dict)
    """The ranks whose crash caused the first restart, as they then were."""
    garbled: set[int] = field(default_factory=set)
    """The ranks that have sent a malformed message."""

    def __post_init__(self) -> None:
        self._children: dict[int | str, tuple[Child, Progress]] = {}
        """The children, by their rank or by the module that they import."""
        self._environments: dict[int, Mapping[str, str]] = {}
        self._folder = ""
        self._again: Event | None = None
        self._forks = False
        self._cleanup = contextlib.ExitStack()
        self._heard: dict[int, float] = {}

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_imports(self, modules: Iterable[str]) -> None:
        for module in modules:
            self.imports[module] = Progress(socket.gethostname())
            # Without it, torch_xla looks for a TPU through a cloud's metadata server.
            child = Child({"module": module}, {**_environment(), "PJRT_DEVICE": "CPU"})
            self._cleanup.callback(child.close)
            self._children[module] = child, self.imports[module]

    def start_local_ranks(self, size: int | None) -> None:
        """Start ``size`` ranks on this machine.

        On XLA, ``size`` counts replicas, and torch_xla says how many processes those need.
        """
        self._folder = self._cleanup.enter_context(tempfile.TemporaryDirectory("", "distcompat-"))
        self.task = replace(self.task, is_local=True, may_shrink=size is None)
        env = {n: v for n, v in _environment().items() if not n.startswith(_OF_A_LAUNCHER)}
        env.pop("CCL_KVS_MODE", None)
        env |= {"CCL_PROCESS_LAUNCHER": "torchrun", "CCL_ATL_TRANSPORT": "ofi"}
        env |= {name: str(size or 2) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")}
        env.setdefault("OMP_NUM_THREADS", "1")
        if os.path.exists("/sys/class/net/lo"):
            env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if xla.is_xla(self.task.backend):
            self._start_local_rank(0, xla.for_the_child(packages.installed(), env, size))
            self._start_the_rest()
            return
        for rank in range(size or 2):
            self._start_local_rank(rank, env)

    def start_a_rank_for_each_device(self) -> None:
        """Start two ranks, as on a CPU, and the rest once rank 0 has counted the devices."""
        self.task = replace(self.task, takes_every_device=True)
        self.start_local_ranks(None)
        self._start_the_rest()

    def _start_the_rest(self) -> None:
        first = self.ranks[0]
        while Stage.DEVICE not in first.results and not first.is_over:
            if time.monotonic() > self.task.deadline:
                return
            self._listen(None)
            if first.stage:
                self.tell(first.stage, "")
        for rank in range(len(self.ranks), first.results.get(Stage.DEVICE, {}).get("ranks", 0)):
            self._start_local_rank(rank, self._environments[0])

    def _start_local_rank(self, rank: int, env: Mapping[str, str]) -> None:
        self.ranks[rank] = Progress(socket.gethostname())
        self._environments[rank] = {**env, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        self._start(rank)

    def ask_mpi(self) -> Progress:
        self.tell("asking MPI for the ranks", "")
        progress = Progress()
        with contextlib.closing(Child({"mpi": True}, _environment())) as child:
            while not progress.is_over and time.monotonic() < self.task.deadline:
                time.sleep(_TICK)
                for event in child.news():
                    progress.apply(event)
        return progress

    def start_own_rank(self, hello: Event) -> None:
        rank = hello["rank"]
        self.ranks[rank] = Progress()
        self.ranks[rank].apply(hello)
        self._environments[rank] = env = _environment()
        if xla.is_xla(self.task.backend):
            self._environments[rank] = xla.for_the_child(hello["versions"], env, None)
        self._start(rank)

    def _start(self, rank: int) -> None:
        task = self.task
        if task.is_local:
            task = replace(task, init_method=f"file://{self._folder}/store-{task.attempt}")
        if rank == 0 and Stage.SWEEP in task.done:
            task = replace(task, rows=list(self.ranks[0].rows.values()))
        if rank in self._children:
            if self._forks:
                self._children[rank][0].give(asdict(task))
                return
            self._children[rank][0].close()
        child = Child(asdict(task), self._environments[rank])
        self._cleanup.callback(child.close)
        self._children[rank] = child, self.ranks[rank]

    def _start_again(self, again: Event) -> None:
        self._forks = self.task.attempt > 0
        changes = {name: again[name] for name in ("attempt", "left_out", "done")}
        self.task = replace(self.task, **changes)
        for progress in self.ranks.values():
            progress.start_again(self.task.attempt, self.task.done)
        for rank in self._environments:
            self._start(rank)

    def _survive_a_crash(self, server: RelayServer | None) -> None:
        """Start all ranks again: first to see which call it was, and then without that call."""
        if not self._crashed():
            return
        self._listen_for(_FOR_OTHER_DEATHS, server)
        crashed = self._crashed()
        self.losses.stages.update(progress.stage for progress in crashed.values())
        if self.task.attempt:
            # A rank that has lost its peer may go on for a while, and then abort too.
            *survived, fatal = min((progress.calls for progress in crashed.values()), key=len)
            self.losses.learn(fatal, survived)
        else:
            self.first_crash = copy.deepcopy(crashed)
        working = [progress for progress in self.ranks.values() if not progress.is_spare]
        self._again = {
            "kind": "again",
            "attempt": self.task.attempt + 1,
            "left_out": self.losses.left_out,
            "done": [stage for stage in STOCK if all(stage in p.results for p in working)],
        }
        self._start_again(self._again)

    def _crashed(self) -> dict[int, Progress]:
        """Return the crashed ranks for whose sake all should start again.

        MPI cannot be started twice, and a guarded crash outside any call teaches nothing.
        """
        if not self.ranks[0].results.get(Stage.DEVICE, {}).get("has_store"):
            return {}
        return {
            rank: progress
            for rank, progress in self.ranks.items()
            if progress.has_crashed and progress.stage in WITH_CALLS
            if progress.calls or not self.task.attempt
        }

    def watch(self, server: RelayServer | None = None) -> None:
        """Wait until all children end or the deadline is near, and get the stacks of the rest."""
        end = latest = self.task.deadline - min(2 * _FOR_TRACEBACKS, self.task.timeout / 4)
        everyone = [*self.ranks.values(), *self.imports.values()]
        try:
            while time.monotonic() < end and not all(progress.is_over for progress in everyone):
                self._listen(server)
                self._survive_a_crash(server)
                # Only now has rank 0's earlier store gone, which the others might have joined.
                if server and self._again and self.ranks[0].stage:
                    server.tell_all(self._again)
                    self._again = None
                has_failed = any(rank.has_failed for rank in self.ranks.values())
                # Until the rendezvous, a rank that is cut short would be blamed for its stage.
                cannot_meet = server and server.has_rivals and self._have_all_found_a_device
                if (has_failed or cannot_meet) and self._imports_are_over:
                    # The rest would wait for it.
                    end = min(end, time.monotonic() + _AFTER_A_FAILURE)
                else:
                    end = latest
                if stage := self.ranks[0].stage:
                    self.tell(stage, self._children[0][0].doing)
        except Terminated:
            self.was_terminated = True
        if not all(progress.is_over for progress in everyone):
            self._collect_tracebacks(server)
        self._listen(server)
        for rank, heard in self._heard.items():
            self.ranks[rank].is_silent = time.monotonic() - heard > min(
                _SILENCE, self.task.timeout / 3
            )

    @property
    def _have_all_found_a_device(self) -> bool:
        heard = (progress for progress in self.ranks.values() if progress.host)
        return all(Stage.DEVICE in progress.results for progress in heard)

    @property
    def _imports_are_over(self) -> bool:
        return all(progress.is_over for progress in self.imports.values())

    def _listen(self, server: RelayServer | None) -> None:
        if server is None:
            time.sleep(_TICK)
        else:
            for rank, event in server.news(_TICK):
                self._heard[rank] = time.monotonic()
                if event is MALFORMED:
                    self.garbled.add(rank)
                self.ranks[rank].apply(event)
        for child, progress in self._children.values():
            for event in child.news():
                progress.apply(event)

    def _listen_for(self, seconds: float, server: RelayServer | None) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._listen(server)

    def _collect_tracebacks(self, server: RelayServer | None) -> None:
        if server:
            server.tell_all({"kind": "where"})
        for child, _ in self._children.values():
            child.ask_for_traceback()
        self._listen_for(_FOR_TRACEBACKS, server)
        for child, progress in self._children.values():
            progress.apply(child.traceback())

    def follow(self, client: RelayClient) -> Event | None:
        """Pass this rank's events on to rank 0, and return its verdict if one comes."""

        def deadline() -> float:
            if not client.has_connected:
                return self.task.deadline
            # Rank 0 may have started later, and a launcher would end it if this rank left first.
            return client.deadline + _FOR_THE_VERDICT

        (rank,) = self.ranks
        with contextlib.suppress(Terminated):
            while not client.was_dropped and time.monotonic() < deadline():
                child, progress = self._children[rank]
                for event in child.news():
                    progress.apply(event)
                    client.queue(event)
                for answer in client.exchange(_TICK):
                    if answer["kind"] == "verdict":
                        return answer
                    if answer["kind"] == "again":
                        self._start_again(answer)
                        child = self._children[rank][0]
                    if answer["kind"] == "where":
                        child.ask_for_traceback()
                        time.sleep(_FOR_TRACEBACKS / 3)
                        client.queue(child.traceback())
        return None


def _environment() -> dict[str, str]:
    """Return the children's variables, in which distcompat and its watch are off.

    The children turn distcompat on after the stock calls, and trust no earlier report. The doctor
    has its own account of a hang.
    """
    dropped = ("DISTCOMPAT", "DISTCOMPAT_FROM", "DISTCOMPAT_VERIFY", "DISTCOMPAT_REPORT")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"DISTCOMPAT_WATCH": "0"}
