"""Defines the snapshot that a rank posts about itself. Everything here is plain data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from distcompat.plan.cells import Name

ANY_PEER = -1
"""The peer of a recv from any source."""
DDP, FROM_ANY = "ddp", "recv from any"
"""The signatures of DDP's all-reduce from C++, and of a recv from any source."""
BLOCK = 32
"""The number of calls between two of the running totals in `Sums`."""
FIGURES = 3
"""The numbers measured for each parameter: the sums of its two halves, and its norm."""


class Place(Name):
    """Where a rank's thread has stopped."""

    NOWHERE = ""
    """The thread is running, asleep, or waiting for something other than a collective."""
    CALL = "call"
    """The thread is inside its latest call."""
    WAIT = "wait"
    """The thread is in the ``wait()`` of some async call."""
    BACKWARD = "backward"
    DEVICE = "device"
    """The thread is in something like ``.item()``, which waits for the accelerator."""
    OTHER = "other"
    """The thread is in another C function. A kernel launch waits if the device's queue is full."""


@dataclass(frozen=True)
class Call:
    """A kind of call, made from one line."""

    signature: str = ""
    """What must be equal on all ranks. Empty if the call's arguments could not be read."""
    text: str = ""
    site: str = ""
    """The caller's line, such as ``train.py:88 in step``."""
    is_sync: bool = False


@dataclass(frozen=True)
class Origin:
    """Where in the script a call comes from. This tells apart calls with like arguments."""

    module: str = ""
    """The module whose parameters FSDP2 gathers."""
    names: str = ""
    """The names that the calling statement mentions."""
    context: str = ""
    """The function's name and the statement's names, for the two innermost frames outside torch."""
    path: str = ""
    """The function, basic block and bytecode offset of each frame, from the outermost."""


@dataclass(frozen=True)
class Digests:
    """The number of calls in a series, and digests of what they were."""

    count: int = 0
    last: int = 0
    stride: int = 1
    earlier: str = ""
    """The digest as it was at the last few multiples of ``stride``, in 8 hex digits each."""

    def at(self, count: int) -> str:
        """Return the digest of the first ``count`` calls, or "" if that is not among these."""
        if count == self.count:
            return f"{self.last:08x}"
        if self.stride < 1 or count % self.stride or count > self.count:
            return ""
        end = len(self.earlier) - 8 * (self.count // self.stride - count // self.stride)
        return self.earlier[end - 8 : end] if end >= 8 else ""


@dataclass(frozen=True)
class Sums:
    """The running total of a track's arrival times, after each of the last few blocks of calls."""

    last: int = 0
    totals: str = ""
    """The totals, in 16 hex digits each."""

    @property
    def first(self) -> int:
        return self.last + 1 - len(self.totals) // 16

    def at(self, block: int) -> int:
        start = 16 * (block - self.first)
        try:
            return int(self.totals[start : start + 16], 16)
        except ValueError:
            return 0


@dataclass(frozen=True)
class Channel:
    """The sends to one peer, or the recvs from it."""

    digests: Digests = Digests()
    latest: Call = Call()
    tag: int = 0

    @property
    def count(self) -> int:
        return self.digests.count


@dataclass(frozen=True)
class Track:
    """The calls that a rank has made on one backend of one group. Its creation is call 0."""

    label: str
    members: list[list[int]]
    """The group's global ranks, as the start, stop and step of each of some ranges."""
    digests: Digests = Digests()
    """The digests of the track's collectives."""
    latest: Call = Call()
    at: int = 0
    """The backend's own count of calls when the latest began. It includes calls from C++."""
    since: int = 0
    """How far that count has moved since."""
    ddp: str = ""
    """The site of DDP's latest forward pass, if DDP calls the backend from C++."""
    is_counted: bool = False
    """Whether the backend has a count. If not, DDP's forward passes stand in for it."""
    is_queued: bool = False
    """Whether the calls go to a stream, so that the host runs ahead of them."""
    is_replayed: bool = False
    """Whether a captured graph may be making calls that nothing counts."""
    is_traced: bool = False
    """Whether the calls go into a graph, which may take any time to compile."""
    is_destroyed: bool = False
    sent: dict[int, Channel] = field(default_factory=dict)
    received: dict[int, Channel] = field(default_factory=dict)
    sums: Sums = Sums()

    @property
    def count(self) -> int:
        return self.digests.count

    @property
    def progress(self) -> tuple[int, int]:
        return self.count, self.since

    @property
    def calls_made(self) -> int:
        """A number that grows with any call."""
        channels = [*self.sent.values(), *self.received.values()]
        return self.count + self.at + self.since + sum(channel.count for channel in channels)

    @property
    def is_in_ddp(self) -> bool:
        """Whether DDP has made a call from C++ since the latest call that was recorded."""
        return bool(self.ddp) and self.since > self.is_counted

    @property
    def ddp_call(self) -> Call:
        return Call(DDP, "DDP's all_reduce of gradients", self.ddp, is_sync=True)

    def ranks(self, size: int) -> Iterator[int]:
        """Yield the group's global ranks, leaving out any beyond the world ``size``."""
        for run in self.members:
            if len(run) == 3 and run[0] >= 0 and run[2] > 0:
                yield from range(run[0], min(run[1], size), run[2])


@dataclass(frozen=True)
class Step:
    """One call, by its place in a track."""

    track: str = ""
    index: int = 0
    """The call's number among the collectives, or the messages from ``source`` to ``target``."""
    call: Call = Call()
    source: int = 0
    target: int = 0
    """Equal to ``source`` for a collective."""


@dataclass(frozen=True)
class Window:
    """The latest calls of a track or a channel."""

    first: int
    calls: list[int]
    """The calls, as indices into ``Details.calls``."""
    ats: list[int]


@dataclass(frozen=True)
class Arrivals(Window):
    """The latest collectives and DDP forward passes of a track, with their times."""

    times: list[int]
    """The times in microseconds, by this rank's clock."""


@dataclass(frozen=True)
class Measure:
    """The sums and norms of some replicated parameters, at one moment."""

    replicas: int
    """The number of ranks that should have the same values."""
    steps: int
    figures: list[float]
    """`FIGURES` for each parameter."""
    causes: dict[int, str]
    """Why a parameter may have drifted, by its index. The cause at -1 applies to all."""

    def rows(self) -> list[tuple[float, ...]]:
        """Return each parameter's figures."""
        return list(zip(*[iter(self.figures)] * FIGURES, strict=False))


@dataclass(frozen=True)
class Clock:
    """How a rank's clock relates to rank 0's."""

    is_known: bool = False
    offset: float = 0.0
    """Seconds by which the clock is ahead of rank 0's."""
    error: float = 0.0


@dataclass(frozen=True)
class Details:
    """The bulky part of a snapshot, which the judge unpacks only if something looks wrong."""

    calls: list[Call] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    """One for each of the calls."""
    windows: dict[str, Window] = field(default_factory=dict)
    arrivals: dict[str, Arrivals] = field(default_factory=dict)
    measures: dict[str, Measure] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    """The latest calls on all tracks, in the order in which they were made."""
    stack: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Process:
    """Identifies a rank's process."""

    host: str = ""
    machine: str = ""
    """Equal for two ranks that can see each other in /proc."""
    pid: int = 0
    started: int = 0


@dataclass(frozen=True)
class Creation:
    """A call of ``new_group`` whose list includes this rank."""

    track: str
    call: Call
    shares_keys: bool = False
    """Whether two groups of this name are sure to connect the wrong ranks, as on gloo."""


@dataclass(frozen=True)
class Snapshot:
    """One rank's state at one moment."""

    process: Process = Process()
    token: str = ""
    """Equal on the ranks of one ``init_process_group``. Empty until that has returned."""
    tracks: dict[str, Track] = field(default_factory=dict)
    latest: Step = Step()
    site: str = ""
    """The line that the rank's thread is at now."""
    place: Place = Place.NOWHERE
    waited: float = 0.0
    """Seconds at that place."""
    ended: str = ""
    """How the rank has ended, such as "has exited". Empty while it runs."""
    error: str = ""
    """The exception that the rank is handling, or has ended with."""
    has_failed: bool = False
    """Whether that exception is a timeout or a lost connection, and so only a symptom."""
    has_other_threads: bool = False
    """Whether another thread could make a call."""
    has_more_tracks: bool = False
    """Whether ``tracks`` leaves some out, such as those that were used longest ago."""
    created: dict[str, Creation] = field(default_factory=dict)
    """The latest calls of ``new_group``, by torch's name for the group."""
    neighbours: dict[int, str] = field(default_factory=dict)
    """What /proc says of a few other ranks on its host."""
    clock: Clock = Clock()
    steps: int = 0
    """The most steps that any of the rank's optimizers has taken."""
    step_site: str = ""
    families: list[str] = field(default_factory=list)
    """The collectives by which the rank has moved tensors, such as "all_reduce"."""
    has_unseen_calls: bool = False
    """Whether the rank may have moved tensors in a way that is not recorded."""
    replicas: dict[str, str] = field(default_factory=dict)
    """The digest of each of ``Details.measures``."""
    checked_replicas: list[str] = field(default_factory=list)
    """The keys of the measures that the latest ``check()`` took."""
    checks: dict[str, int] = field(default_factory=dict)
    """How often the rank has called ``check()``, by track."""
    details: str = ""
    """The `Details`, compressed by `wire.pack`."""

    @property
    def has_timed_out(self) -> bool:
        return self.has_failed and "time" in self.error.lower()

    def awaited_call(self) -> Step | None:
        """Return the call that the rank appears to be waiting for, going by this snapshot alone."""
        if self.place is Place.BACKWARD or self.has_failed:
            for name, track in self.tracks.items():
                if track.is_in_ddp:
                    return Step(name, track.count, track.ddp_call)
        own = self.tracks.get(self.latest.track)
        if own is None or own.is_traced:  # A long compile looks just like a wait.
            return None
        if self.has_failed or self.place in (Place.CALL, Place.WAIT):
            return self.latest
        if not own.is_queued or self.place not in (Place.DEVICE, Place.BACKWARD):
            return None
        if own.is_in_ddp:
            return Step(self.latest.track, own.count, own.ddp_call)
        return self.latest if self.latest.index else None


@dataclass(frozen=True)
class Silence:
    """A rank that has not answered."""

    last: Snapshot | None = None
    state: str = ""
    """What is known of its process, such as "is stopped"."""


def channel_name(track: str, source: int, target: int) -> str:
    return f"{track}/{source}>{target}"


def as_runs(ranks: Iterable[int]) -> list[list[int]]:
    """Compress ranks into [start, stop, step] ranges. A device mesh's group needs only one."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        run = runs[-1] if runs else None
        if run and (run[1] == run[0] + 1 or rank == run[1] - 1 + run[2]):
            run[1:] = rank + 1, rank - run[1] + 1
        else:
            runs.append([rank, rank + 1, 1])
    return runs
