"""Turn what was found in a log into answers whose cures fit the job's versions."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from distcompat.environment.components import Component
from distcompat.environment.likely_backends import likely_backends
from distcompat.environment.secrets import clean
from distcompat.environment.versions import Versions, release
from distcompat.explain.known import CATALOGUE_PRIORITY, KnownError, Role
from distcompat.explain.log import Log, Sighting, Standing
from distcompat.explain.matching import UNKNOWN_ERROR, Match
from distcompat.explain.readings.findings import Finding
from distcompat.explain.readings.sides import Comparison
from distcompat.explain.readings.watchdog import Watchdog
from distcompat.faults import catalogue
from distcompat.faults.fault import Fault, Span

SCHEMA = 1
_LONGEST_QUOTE = 400
_DOCTOR = "distcompat doctor"
_IN_THE_JOB = "torchrun <the job's options> -m distcompat doctor"
_WHOLE_LOG = "distcompat explain --log <the output of all ranks>"
_ABORTING = "DISTCOMPAT_WATCH=abort <the job's command>"
_REPAIRED = "DISTCOMPAT=1 <the job's command>"
_BUILDS = {Component.CUDA: "CUDA", Component.ROCM: "ROCm", Component.XPU: "Intel GPUs"}


class Stack(NamedTuple):
    """The versions of torch and its libraries, and where they were read."""

    source: str
    versions: Versions
    is_the_jobs: bool = True
    """False for this machine's, since a message is often from another."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What one error means, what to do about it, and where it is in the text."""

    id: str
    role: Role
    sure: bool
    meaning: str
    causes: tuple[str, ...] = ()
    cause_is_proved: bool = False
    """True if the message proves the cause. Otherwise the causes are only possibilities."""
    cure: str
    next: str
    repair: str = ""
    """What distcompat does about it, if anything."""
    affected: str = ""
    evidence: str = ""
    link: str = ""
    """The upstream report. Only a fault of the catalogue has it, `affected` and `evidence`."""
    stack: str = ""
    """A note on the versions, if they bear on the answer."""
    otherwise: str = ""
    line: int | None = None
    rank: int | None = None
    text: str = ""
    count: int = 0
    ranks: tuple[int, ...] = ()
    named_ranks: tuple[int, ...] = ()
    """The ranks that the line says are at fault."""

    @property
    def is_known(self) -> bool:
        return self.id != UNKNOWN_ERROR.id


@dataclass(frozen=True)
class Explanation:
    """Everything that ``explain`` has found in one text."""

    answers: list[Answer] = field(default_factory=list)
    """From the likeliest cause to the warnings."""
    timeouts: Watchdog | None = None
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    blamed_by_launcher: int | None = None
    ranks_without_error: list[int] = field(default_factory=list)
    similar_ids: list[str] = field(default_factory=list)

    @property
    def first_failure(self) -> Answer | None:
        """The answer to start from, or None if the text only shows a failure's aftermath."""
        own = (Role.CAUSE, Role.GENERAL, Role.WAITING)
        return next((one for one in self.answers if one.role in own and one.line), None)

    @property
    def is_answered(self) -> bool:
        return any(answer.is_known for answer in self.answers)

    def to_json(self) -> str:
        """Return the JSON form, which docs/explain.md describes."""
        first = self.first_failure
        data: dict[str, Any] = {
            "schema": SCHEMA,
            "first_failure": first
            and {key: getattr(first, key) for key in ("id", "rank", "line", "text")},
            "blamed_by_launcher": self.blamed_by_launcher,
            "ranks_without_error": self.ranks_without_error,
            "answers": [asdict(answer) for answer in self.answers],
            "watchdog": self.timeouts and self.timeouts.to_dict(),
            "findings": [
                {"id": one.id, "line": one.line, "ranks": one.ranks, "text": "\n".join(one.lines)}
                for one in self.findings
            ],
            "comparisons": [asdict(one) for one in self.comparisons],
            "similar_ids": self.similar_ids,
        }
        return json.dumps(data, indent=1)


def of_log(log: Log, stack: Stack) -> Explanation:
    """Answer each error of a log that has been read, the first failure first."""
    sightings = log.in_order()
    if stack.is_the_jobs:
        sightings = _chosen_by(stack, sightings)
    answers = [_located(one, stack, is_of_ranks=log.size > 1) for one in sightings]
    # Once a rank has failed, the others' tracebacks show only where they noticed.
    has_a_cause = any(one.role is Role.CAUSE for one in answers)
    without_error = []
    if log.failed and not log.timeouts.is_folded:
        without_error = [rank for rank in range(log.size) if rank not in log.failed]
    return Explanation(
        answers,
        timeouts=log.timeouts or None,
        findings=log.findings,
        comparisons=[one for one in log.comparisons if one.kind or not has_a_cause],
        blamed_by_launcher=log.blamed_by_launcher,
        ranks_without_error=without_error,
    )


def _next_step(one: Sighting, step: str, is_of_ranks: bool) -> str:
    """Replace a step that the log shows to have been taken."""
    if one.standing is Standing.FINDING and step in (_WHOLE_LOG, _REPAIRED):
        return _ABORTING
    if step != _WHOLE_LOG or not is_of_ranks:
        return step
    error = one.match.subject
    is_ours = isinstance(error, KnownError) and error.priority > CATALOGUE_PRIORITY
    # The watch names the rank that the others wait for.
    if one.role in (Role.WAITING, Role.AFTERMATH) and not is_ours:
        return _REPAIRED
    return _IN_THE_JOB


def _chosen_by(stack: Stack, sightings: list[Sighting]) -> list[Sighting]:
    """Keep, of the faults that share a line, those that fit the job's backends and versions."""
    backends = likely_backends(stack.versions)

    def has_backend(match: Match) -> bool:
        return not isinstance(match.subject, Fault) or any(
            map(backends.get, match.subject.backends)
        )

    for fits in (has_backend, lambda match: not _spans_against(match, stack)):
        faults = (one for one in sightings if isinstance(one.match.subject, Fault))
        answered = {one.line for one in faults if fits(one.match)}
        sightings = [one for one in sightings if one.line not in answered or fits(one.match)]
    return sightings


def _located(one: Sighting, stack: Stack, is_of_ranks: bool) -> Answer:
    """Answer one error of a log, and add its line and its ranks."""
    match = one.match
    if isinstance(match.subject, KnownError) and match.subject.fault:
        fault = catalogue.BY_ID[match.subject.fault]
        is_affected = all(span.holds(stack.versions) for span in fault.versions)
        if is_affected and release(stack.versions[Component.TORCH]):
            match = Match(fault)
    answer = answer_of(match, stack, " ".join([one.text, *one.sequel]))
    return replace(
        answer,
        next=_next_step(one, answer.next, is_of_ranks),
        role=one.role,
        line=one.line,
        # A library's own line has no rank, but the error that torch then raises has.
        rank=min(one.ranks) if one.rank is None and len(one.ranks) == 1 else one.rank,
        text=clean(one.text)[:_LONGEST_QUOTE],
        count=one.count,
        ranks=tuple(sorted(one.ranks)),
        named_ranks=tuple(one.named),
    )


def answer_of(match: Match, stack: Stack, message: str = "") -> Answer:
    """Answer a known error or a fault of the catalogue. ``message`` orders an error's causes."""
    if isinstance(match.subject, KnownError):
        return _of_an_error(match.subject, match, stack, message)
    return _of_a_fault(match.subject, match, stack)


def _of_an_error(error: KnownError, match: Match, stack: Stack, message: str) -> Answer:
    causes = error.causes_of(message)
    details = {name: clean(text) for name, text in dict(match.details).items()}
    return Answer(
        id=error.id,
        role=error.role,
        sure=match.is_sure,
        meaning=error.meaning.format_map(details or _Unnamed()),
        causes=tuple(cause.text for cause in causes),
        cause_is_proved=match.is_sure and bool(causes) and all(one.proved for one in causes),
        cure=causes[0].text if causes else "",
        next=error.next,
        repair=error.repair,
        stack=_build_of(stack) if error.is_about_the_build else "",
    )


def _of_a_fault(subject: Fault, match: Match, stack: Stack) -> Answer:
    cure, note = subject.cure, ""
    if against := _spans_against(match, stack):
        has = " and ".join(f"{s.component} {stack.versions[s.component]}" for s in against)
        cure = f"With {' and '.join(map(str, against))}: {cure}"
        note = f"{stack.source} has {has}, which does not have this fault."
    is_sure = match.is_sure and not (against and stack.is_the_jobs)
    return Answer(
        id=subject.id,
        role=Role.CAUSE,
        sure=is_sure,
        cause_is_proved=is_sure,
        meaning=subject.symptom,
        cure=cure,
        next=_REPAIRED if subject.is_repaired else _DOCTOR,
        repair="repairs it: add `import distcompat.auto`." if subject.is_repaired else "",
        affected=subject.affected,
        evidence=str(subject.evidence),
        link=subject.link,
        stack=note,
        otherwise=match.otherwise,
    )


class _Unnamed(dict[str, str]):
    """Placeholders for the meaning of an error that was asked for by its id, with no message."""

    def __missing__(self, name: str) -> str:
        return f"<{name}>"


def _spans_against(match: Match, stack: Stack) -> list[Span]:
    """List the ranges of versions that a fault needs and the stack lies outside."""
    if not isinstance(match.subject, Fault):
        return []
    return [
        span
        for span in match.subject.versions
        if isinstance(span, Span)
        and span.component in stack.versions
        and not span.holds(stack.versions)
    ]


def _build_of(stack: Stack) -> str:
    """Say which torch the stack has, and for which devices it was built."""
    torch = stack.versions.get(Component.TORCH, "")
    if not release(torch):
        return ""
    has = f"{stack.source} has torch {torch}"
    for component, devices in _BUILDS.items():
        if component in stack.versions:
            return f"{has}, built for {devices}."
    if "+cpu" in torch or not stack.is_the_jobs:
        return f"{has}, built for CPUs only."
    return f"{has}."
