"""Runs trials. The next trial is made even if one fails, so that the ranks stay in step."""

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
    """Start all the trials, then wait for them, and return their verdicts.

    A round trip costs far more than a trial, so they overlap. Only gloo can take so many at once.
    """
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
    """Return the verdict on each case whose call has been made, with one wait for the device."""
    calls = list(zip(cases, refusals, strict=True))
    tensors = [tensor for case, refusal in calls if refusal is None for tensor in case.checked]
    on_host = iter(transfers.to_host(tensors, cases[0].device))
    return [
        refusal or _judged(case, list(itertools.islice(on_host, len(case.checked))))
        for case, refusal in calls
    ]


def check_health(before: Verdict, after: Verdict) -> None:
    """Raise `ProbeError` if the health check passed before the trials but was refused after them.

    A lost rank makes every later call fail, which must not be taken for the backend's refusal.
    """
    if after.status is Status.REFUSED and not before.is_gap:
        raise ProbeError(f"the group stopped working: {after.detail}")


def dtypes_lacking(device: torch.device, dtypes: Iterable[str]) -> list[str]:
    """Return the dtypes that the device cannot hold, such as float64 on MPS and Arc."""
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
    """Start a trial's call. Return its refusal if it raises, or None if this rank has no part."""
    deadline.progress()
    try:
        takes_part = case.call.tensors or case.call.collective is Collective.BARRIER
        return start(case) if takes_part else None
    except BaseException as error:  # Ctrl-C never reaches this thread.
        deadline.check_refusal()
        return _refusal(error)


def _finished(started: Started | Verdict | None, deadline: Deadline) -> Verdict | None:
    """Wait for a started call, and return its refusal if it has one."""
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
    except Exception as error:  # For example, the backend has resized a tensor.
        return _refusal(error)


def _refusal(error: BaseException) -> Verdict:
    return Verdict(Status.REFUSED, summarize(error), TRIED)
