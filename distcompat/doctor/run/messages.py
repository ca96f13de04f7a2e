"""The form of each message on the relay. Anything may connect to a port, so none is trusted."""

import json
from dataclasses import dataclass, field

from distcompat.doctor.loading import load
from distcompat.doctor.run.children import Event
from distcompat.doctor.run.stages import Stage

_Call = tuple[str, str, str, str, int]
"""An `aborts.Kind`."""


@dataclass
class _Message:
    kind: str
    attempt: int = 0


@dataclass
class _Hello:
    job: str
    rank: int
    host: str
    node: list[int]
    versions: dict[str, str]
    variables: dict[str, str]
    pid: int = 0


@dataclass
class _Began:
    stage: str


@dataclass
class _Result:
    skipped: str = ""
    spare: bool = False
    wrong: str = ""
    host: str = ""
    hardware: dict[str, bool] = field(default_factory=dict)


@dataclass
class _Ended:
    stage: str
    data: _Result


@dataclass
class _Gradients:
    error: float


@dataclass
class _Times:
    all_reduce: float
    pause: float
    permute: float | None = None


@dataclass
class _ReplicasTimes(_Times):
    rank: int = 0


@dataclass
class _Timing(_Times):
    replicas: list[_ReplicasTimes] = field(default_factory=list)


@dataclass
class _Failed:
    error: str
    details: str


@dataclass
class _Traceback:
    text: str
    doing: str = ""


@dataclass
class _Exited:
    how: str
    output: str
    crashed: bool = False
    calls: list[_Call] = field(default_factory=list)


@dataclass
class _Welcome:
    job: str
    left: float
    host: str = ""
    pid: int = 0


@dataclass
class _Again:
    attempt: int
    left_out: list[_Call]
    done: list[str]


@dataclass
class _Verdict:
    code: int


_FROM_A_RANK: dict[str, type] = {
    "hello": _Hello,
    "beat": _Message,
    "began": _Began,
    "ended": _Ended,
    "failed": _Failed,
    "finished": _Message,
    "traceback": _Traceback,
    "exited": _Exited,
}
_FROM_RANK_0: dict[str, type] = {
    "welcome": _Welcome,
    "where": _Message,
    "again": _Again,
    "verdict": _Verdict,
}
_RESULTS: dict[str, type] = {Stage.FSDP2: _Gradients, Stage.TIMING: _Timing}
"""What rank 0 also reads from a stage's result, unless the stage was skipped."""


def read(line: bytes, is_from_rank_0: bool) -> Event | None:
    """Parse one line, or return None if it is malformed."""
    forms = _FROM_RANK_0 if is_from_rank_0 else _FROM_A_RANK
    try:
        event: Event = json.loads(line)
        load(forms[load(_Message, event).kind], event)
        if event["kind"] == "ended" and event["data"].keys() != {"skipped"}:
            load(_RESULTS.get(event["stage"], _Result), event["data"])
    except (KeyError, ValueError, RecursionError):
        return None
    return event
