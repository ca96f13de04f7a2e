"""What one line of a log means, given the lines around it."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from distcompat.explain import known
from distcompat.explain.known import COLLECTIVE, Generic, KnownError, Role
from distcompat.explain.signs import Finder, Sign
from distcompat.explain.surroundings import BACKWARD, FRAME, IGNORED, Surroundings
from distcompat.faults import catalogue
from distcompat.faults.fault import Fault

UNKNOWN_ERROR = KnownError(
    id="other-error",
    # The last three are often raised with no message.
    signs=(
        "Error:",
        "Exception:",
        "what():",
        "AssertionError",
        "NotImplementedError",
        "StopIteration",
    ),
    patterns=(r"[\w.](?:Error|Exception|Iteration)(?::|\s*$)|\bException: |what\(\):",),
    meaning="An error that distcompat does not know. Start from its traceback.",
    causes=(),
    next="",
)

_RAISED = re.compile(r"what\(\):|^(?:\[rank\d+\]|\[[\d,]+\]<stderr>): ?[\w.]+(?::|$)")
_NOT_FATAL = re.compile(r"Warning: |\bWARN")


class Printed(NamedTuple):
    """A fault of the catalogue, with one of the error strings that it prints."""

    fault: Fault
    string: str


Meant = KnownError | Printed


class Match(NamedTuple):
    """A known error or a fault that a line shows, surely or only possibly."""

    subject: KnownError | Fault
    is_sure: bool = True
    details: tuple[tuple[str, str], ...] = ()
    """What fills the braces of a known error's meaning."""
    otherwise: str = ""
    """What else a generic string may be."""

    @property
    def role(self) -> Role:
        return self.subject.role if isinstance(self.subject, KnownError) else Role.CAUSE


def _printed() -> Iterator[Printed]:
    for fault in catalogue.BY_ID.values():
        if fault.id not in known.faults_by_id_only():
            yield from (Printed(fault, string) for string in fault.errors)


def all_signs() -> Iterator[tuple[Sign, Meant]]:
    """Yield each sign with what it means, in the order of their precedence."""
    yield from ((Sign.of(one.string), one) for one in _printed())
    for error in (*known.errors().values(), UNKNOWN_ERROR):
        yield from ((Sign.of(string), error) for string in error.signs)


@functools.cache
def finder() -> Finder[Meant]:
    return Finder(all_signs())


def matches(
    line: str, found: Sequence[tuple[Sign, Meant]], around: Callable[[], Surroundings]
) -> Sequence[Match]:
    """List what a line means, the likeliest first, given the signs that were found in it.

    ``around`` returns the line's surroundings. It is slow, so it is called only where the line
    alone does not decide.
    """
    errors = [meant for _, meant in found if isinstance(meant, KnownError)]
    printed = frozenset([meant.string for _, meant in found if isinstance(meant, Printed)])
    faults: Sequence[Match] = ()
    if printed:
        longer = frozenset([string for string in printed if _goes_on(line, string)])
        faults = _faults(printed, longer, around())
    if not errors:
        return [match for match in faults if match.is_sure] or faults
    # distcompat's own messages quote the backend's, whose usual cure is distcompat.
    is_own = any(error.priority > known.CATALOGUE_PRIORITY for error in errors)
    if not is_own and any(match.is_sure for match in faults):
        return [match for match in faults if match.is_sure]
    for error in errors:
        if error is UNKNOWN_ERROR and faults:
            break
        if match := _error(error, line, around):
            return [match, *(fault for fault in faults if not fault.is_sure)]
    return faults


@functools.lru_cache(maxsize=1024)
def _faults(
    strings: frozenset[str], left_out: frozenset[str], near: Surroundings
) -> tuple[Match, ...]:
    """Return the faults that print any of these strings, and fit their surroundings."""
    # "input tensor has to be contiguous" is MPI's, unless it is the end of UCC's longer message.
    whole = {one for one in strings if not any(one in other for other in strings - {one})}
    printed = [one for one in _printed() if one.string in whole and one.string not in left_out]
    found = [_fault(one.fault, known.generic_strings().get(one.string), near) for one in printed]
    candidates = {match.subject.id: match for match in found if match}
    if len({one.fault.backends for one in printed}) > 1:
        for named in (near.named_here, near.named_in_log):
            fitting = [one.fault.id for one in printed if named.intersection(one.fault.backends)]
            if fitting:
                return tuple(match for id, match in candidates.items() if id in fitting)
    return tuple(candidates.values())


def _goes_on(line: str, string: str) -> bool:
    """Return whether the line names a longer call, such as reduce_scatter for reduce."""
    is_of_a_call = "not support " in string and not string.endswith("support")
    return is_of_a_call and f"{string}_" in line


def _fault(fault: Fault, generic: Generic | None, near: Surroundings) -> Match | None:
    """Match a fault surely, possibly or not at all, by the lines around its error string."""
    if generic is None:
        return Match(fault)
    has_evidence = all(map(near.show, generic.beside))
    is_of_another = (
        near.named_here and fault.backends and near.named_here.isdisjoint(fault.backends)
    )
    if has_evidence and not is_of_another:
        return Match(fault)
    # DDP makes its calls from C++, so a traceback that ends in backward does not show them.
    may_be_ddps = near.show(BACKWARD) and near.named_in_log.intersection(fault.backends)
    if not has_evidence and near.show(FRAME) and not near.show(COLLECTIVE) and not may_be_ddps:
        return None  # It was raised somewhere else.
    return Match(fault, False, otherwise=generic.otherwise) if generic.otherwise else None


def _is_fatal(line: str, around: Callable[[], Surroundings]) -> bool:
    """Return whether an exception ended its rank. Libraries also log those that they catch."""
    if _NOT_FATAL.search(line):
        return False
    near = around()
    is_raised = near.show(FRAME) or _RAISED.search(line)
    return bool(is_raised) and not near.show(IGNORED)


def _error(error: KnownError, line: str, around: Callable[[], Surroundings]) -> Match | None:
    """Match a known error whose sign is in the line, if its other conditions hold."""
    found = next(filter(None, (re.search(pattern, line) for pattern in error.patterns)), None)
    if found is None:
        return None
    if error.greater and int(found[error.greater[0]]) <= int(found[error.greater[1]]):
        return None
    if error is UNKNOWN_ERROR:
        return Match(error) if _is_fatal(line, around) else None
    is_sure = True
    if error.beside:
        near = around()
        is_sure = near.show(error.beside)
        if not is_sure and near.show(FRAME):
            return None
    return Match(error, is_sure, tuple(found.groupdict().items()))
