"""Running trials. Whatever one of them does, the next is made, so that the ranks stay in step."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from distcompat.c10d import transfers
from distcompat.errors import ProbeError, summarize
from distcompat.plan.cells import COALESCED_GATHERS, DTYPES, MEANINGFUL, Cell, Collective, Op
from distcompat.plan.verdicts import TRIED, Status, Verdict
from distcompat.probe.cases import Case, Trial
from distcompat.probe.deadline import Deadline

HEALTH_CHECK = Trial(Cell(Collective.ALL_REDUCE, Op.SUM, "float32"), 3)


class Started(Protocol):
    def finish(self) -> None: ...


Start = Callable[[Case], Started]


def run_trials(
    trials: Sequence[Trial],
    start: Start,
    rank: int,
    size: int,
    device: torch.device,
    deadline: Deadline,
) -> list[Verdict]:
    """Start them all, then wait, as a round trip costs far more than a trial. Only gloo can."""
    cases = [Case(trial, rank, size, device) for trial in (HEALTH_CHECK, *trials, HEALTH_CHECK)]
    in_flight: list[Started | Verdict | None] = []
    refusals: list[Verdict | None] = []

    def finish_all() -> None:
        refusals.extend(_finished(started, deadline) for started in in_flight)
        in_flight.clear()

    for case in cases:
        # Running alone makes gloo-coalesced-gather-race rare, but not impossible.
        is_alone = case.call.collective in COALESCED_GATHERS
        if is_alone:
            finish_all()
        in_flight.append(_started(case, start, deadline))
        if is_alone:
            finish_all()
    finish_all()
    verdicts = judge(cases, refusals)
    check_health(verdicts.pop(0), verdicts.pop())
    return verdicts


def make_call(case: Case, start: Start, deadline: Deadline) -> Verdict | None:
    """Make a trial's call, and return its refusal if it raises. The results stay on the device."""
    return _finished(_started(case, start, deadline), deadline)


def judge(cases: Sequence[Case], refusals: Sequence[Verdict | None]) -> list[Verdict]:
    """Give each case that has been called its verdict. The host waits for the device once."""
    calls = list(zip(cases, refusals, strict=True))
    tensors = [tensor for case, refusal in calls if refusal is None for tensor in case.checked]
    on_host = iter(transfers.to_host(tensors, cases[0].device))
    return [
        refusal or _judged(case, list(itertools.islice(on_host, len(case.checked))))
        for case, refusal in calls
    ]


def check_health(before: Verdict, after: Verdict) -> None:
    """A lost rank makes every later call fail, which is not the backend refusing them."""
    if after.status is Status.REFUSED and not before.is_gap:
        raise ProbeError(f"the group stopped working: {after.detail}")


def dtypes_lacking(device: torch.device, dtypes: Iterable[str]) -> list[str]:
    """Those of which the device cannot hold a tensor, as MPS and Arc cannot of float64."""
    lacking = []
    for dtype in dtypes:
        try:
            Case(Trial(Cell(Collective.BROADCAST, None, dtype), 1), 0, 1, device)
            if MEANINGFUL[DTYPES[dtype].kind]:
                Case(Trial(Cell(Collective.ALL_REDUCE, Op.SUM, dtype), 1), 0, 1, device)
        except Exception:
            lacking.append(dtype)
    return lacking


def _started(case: Case, start: Start, deadline: Deadline) -> Started | Verdict | None:
    deadline.progress()
    try:
        takes_part = case.call.tensors or case.call.collective is Collective.BARRIER
        return start(case) if takes_part else None
    except BaseException as error:  # Ctrl-C never reaches this thread.
        deadline.check_refusal()
        return _refusal(error)


def _finished(started: Started | Verdict | None, deadline: Deadline) -> Verdict | None:
    if started is None or isinstance(started, Verdict):
        return started
    deadline.progress()
    try:
        started.finish()
    except BaseException as error:
        deadline.check_refusal()
        return _refusal(error)
    return None


def _judged(case: Case, on_host: list[torch.Tensor]) -> Verdict:
    try:
        return case.judge(on_host)
    except Exception as error:  # The backend has resized a tensor, say.
        return _refusal(error)


def _refusal(error: BaseException) -> Verdict:
    return Verdict(Status.REFUSED, summarize(error), TRIED)
