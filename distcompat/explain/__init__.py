"""``distcompat explain``: from an id, a message or a log to causes and cures."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import replace

from distcompat.environment import packages
from distcompat.explain import answers, known, log, matching
from distcompat.explain.answers import Answer, Explanation, Stack
from distcompat.explain.known import KnownError, Role
from distcompat.explain.matching import Match
from distcompat.explain.signs import squeezed
from distcompat.faults import catalogue
from distcompat.faults.fault import Fault

_SHORTEST_PART, _MOST_PARTIAL = 12, 6


def by_id() -> dict[str, KnownError | Fault]:
    """Return every known error and every fault of the catalogue, by its id."""
    return {**known.errors(), **catalogue.BY_ID}


def of_query(query: str, stack: Stack) -> Explanation:
    """Explain an id, a message, or a part of a known message."""
    if subject := by_id().get(query.strip("`'\" \n").lower().replace("_", "-")):
        return Explanation([answers.answer_of(Match(subject), stack)])
    found = of_log([query], stack)
    if not _has_detail(found):
        again = of_log([_unwrapped(query)], stack)
        found = again if _has_detail(again) else found
    # The doctor's findings and distcompat's warnings name ids.
    named = re.findall(r"(?:error|warning|info|Known fault) ([a-z\d]+(?:-[a-z\d]+)+)", query)
    matches = [Match(by_id()[id]) for id in dict.fromkeys(named) if id in by_id()]
    if not matches and not found.answers:
        matches = _partly(query)
    if matches and found.first_failure is None:
        return Explanation([answers.answer_of(match, stack) for match in matches])
    similar = [] if found.answers else difflib.get_close_matches(query[:100].lower(), by_id(), n=3)
    return replace(found, similar_ids=similar)


def of_log(chunks: Iterable[str], stack: Stack) -> Explanation:
    """Explain a text of any size, which comes in chunks that may end anywhere."""
    return answers.of_log(log.read(chunks), stack)


def in_message(message: str) -> list[Answer]:
    """List what surely caused an error of this machine, each with an ``id`` and a ``cure``."""
    found = of_log([message], this_machine()._replace(is_the_jobs=True))
    return [one for one in found.answers if one.is_known and one.sure and one.role is Role.CAUSE]


def this_machine() -> Stack:
    """Return the versions that are installed here."""
    return Stack("This machine", packages.installed(), is_the_jobs=False)


def _unwrapped(query: str) -> str:
    """Put the last error on one line, since a terminal or a mail may have broken it."""
    start = query.rfind("\n", 0, max(0, query.rfind("Error: "))) + 1
    if not start and 'File "' in query:  # Frames on the error's line would all count as near.
        return query
    return query[:start] + " ".join(query[start:].replace("raise ", "").split())


def _has_detail(found: Explanation) -> bool:
    """Return whether any answer says more than that a library has failed or warned."""
    return any(
        one.is_known and one.role not in (Role.GENERAL, Role.WARNING) for one in found.answers
    )


def _partly(query: str) -> list[Match]:
    """List the entries with a sign of which the query is a part, unless there are too many."""
    part = squeezed(query)
    if len(part) < _SHORTEST_PART:
        return []
    subjects = (
        meant if isinstance(meant, KnownError) else meant.fault
        for sign, meant in matching.all_signs()
        if any(part in whole and part != whole for whole in sign.parts)
    )
    found = [Match(subject, is_sure=False) for subject in {s.id: s for s in subjects}.values()]
    return found if len(found) <= _MOST_PARTIAL else []
