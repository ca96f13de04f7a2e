"""``distcompat explain``: from an id, a message or a log to causes and cures."""

import contextlib
import difflib
import itertools
import re
from dataclasses import replace
from typing import BinaryIO

from distcompat.doctor.pasted import package_list, text
from distcompat.environment import packages
from distcompat.environment.versions import release
from distcompat.errors import InputError
from distcompat.explain import answers, known, log, matching
from distcompat.explain.answers import Answer, Explanation, Stack
from distcompat.explain.known import KnownError, Role
from distcompat.explain.matching import Match
from distcompat.explain.signs import squeezed
from distcompat.faults import catalogue
from distcompat.faults.fault import Fault

_SHORTEST_PART, _MOST_PARTIAL = 12, 6
_HEAD = 1 << 15  # A job prints its versions as it starts.


def by_id() -> dict[str, KnownError | Fault]:
    return {**known.errors(), **catalogue.BY_ID}


def of_query(query: str, stack: Stack | None = None) -> Explanation:
    """By id, by a message, or by a part of a known message."""
    stack = stack or _stack_in(query)
    if subject := by_id().get(query.strip("`'\" \n").lower().replace("_", "-")):
        return Explanation([answers.answer_of(Match(subject), stack)])
    # An unfinished last line would be read apart from the error that it explains.
    found = answers.of_log(log.read([f"{query}\n" if "\n" in query else query]), stack)
    if not _has_detail(found):
        again = answers.of_log(log.read([_unwrapped(query)]), stack)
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


def of_log(file: BinaryIO, stack: Stack | None = None) -> Explanation:
    chunks = text.chunks(file, log.CHUNK)
    first = next(chunks, "")
    return answers.of_log(log.read(itertools.chain([first], chunks)), stack or _stack_in(first))


def in_message(message: str) -> list[Answer]:
    """What surely caused an error of this machine, each with an ``id`` and a ``cure``."""
    found = answers.of_log(log.read([message]), _of_this_machine()._replace(is_the_jobs=True))
    return [one for one in found.answers if one.is_known and one.sure and one.role is Role.CAUSE]


def stack_of(content: str, source: str) -> Stack:
    return Stack(source, package_list.parse(content, source).stacks[0].versions)


def _stack_in(content: str) -> Stack:
    with contextlib.suppress(InputError):
        listing = package_list.parse(content[:_HEAD], "The text")
        # A version in a sentence may be one that an error only asks for.
        if (
            len(listing.stacks) == 1
            and not listing.guesses
            and release(listing.stacks[0].versions.get("torch", ""))
        ):
            return Stack("The text", listing.stacks[0].versions)
    return _of_this_machine()


def _of_this_machine() -> Stack:
    return Stack("This machine", packages.installed(), is_the_jobs=False)


def _unwrapped(query: str) -> str:
    """The last error on one line, since a terminal or a mail may have broken it."""
    start = query.rfind("\n", 0, max(0, query.rfind("Error: "))) + 1
    if not start and 'File "' in query:  # Frames on the error's line would all count as near.
        return query
    return query[:start] + " ".join(query[start:].replace("raise ", "").split())


def _has_detail(found: Explanation) -> bool:
    return any(
        one.is_known and one.role not in (Role.GENERAL, Role.WARNING) for one in found.answers
    )


def _partly(query: str) -> list[Match]:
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
