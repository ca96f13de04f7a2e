"""Lay out an explanation as text for a terminal."""

from collections.abc import Iterator

from distcompat.doctor.report.render import wrapped
from distcompat.errors import counted, name_ranks
from distcompat.explain.answers import Answer, Explanation
from distcompat.explain.known import Role
from distcompat.explain.readings.sides import Comparison
from distcompat.explain.readings.watchdog import signalled_by

_MARGIN = " " * 14
_MOST_FINDINGS, _MOST_SIDES = 4, 8
_TITLES = {
    Role.CAUSE: "Other failures",
    Role.GENERAL: "Errors that name no cause",
    Role.WAITING: "Ranks that waited",
    Role.AFTERMATH: "What follows from a failure",
    Role.SUMMARY: "From the launcher",
    Role.WARNING: "Warnings, which are not taken for the cause",
}
_NOTHING = "No known fault matches."


def as_text(found: Explanation, is_log: bool) -> str:
    """Lay out an explanation. For a log of several lines, the answers say where they are."""
    if not found.answers:
        similar = ", ".join(found.similar_ids)
        hint = f"Similar ids: {similar}." if similar else "Try `distcompat doctor`."
        return "\n".join(wrapped(f"{_NOTHING} {hint}", "", ""))
    lead = found.answers[0]
    # In full: what the first failure's line may mean, or else the most telling that there is.
    full = [one for one in found.answers if one.line == lead.line and one.is_known]
    parts = [list(_findings(found))]
    if is_log or not lead.is_known:
        parts.append(list(_headline(found, lead)))
    parts += [list(_comparison(one)) for one in found.comparisons]
    if found.timeouts:
        sentences = found.timeouts.sentences(is_log)
        parts.append(["The watchdog's reports", *(row for s in sentences for row in wrapped(s))])
    parts.append(list(_doubts(full)))
    parts += [list(_answer(one)) for one in full]
    shown = {lead.line, *(finding.line for finding in found.findings[-_MOST_FINDINGS:])}
    for role, title in _TITLES.items():
        others = [one for one in found.answers if one.role is role and one.line not in shown]
        if others:
            parts.append([title, *(row for one in others for row in _in_brief(one))])
    if any(one.is_known and one.line != lead.line for one in found.answers):
        parts.append(["`distcompat explain ID` gives the causes of any of these."])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _findings(found: Explanation) -> Iterator[str]:
    # The latest are the nearest to the job's end.
    for finding in found.findings[-_MOST_FINDINGS:]:
        yield f"The watch's finding on line {finding.line}"
        for line in finding.lines:
            indent = " " * (2 + len(line) - len(line.lstrip()))
            yield from wrapped(line.strip(), indent, f"{indent}    ")


def _comparison(comparison: Comparison) -> Iterator[str]:
    yield from wrapped(comparison.title, "", "")
    for side in comparison.sides[:_MOST_SIDES]:
        yield from wrapped(f"{side.who}: {side.state}")
    if others := comparison.sides[_MOST_SIDES:]:
        yield f"  The other {sum(side.count for side in others)} are not shown."
    yield from wrapped(comparison.note)


def _headline(found: Explanation, lead: Answer) -> Iterator[str]:
    """Say where the first failure is, and quote its line."""
    if lead.line is None:
        return
    where = f"line {lead.line}" if lead.rank is None else f"rank {lead.rank}, line {lead.line}"
    is_shown_whole = any(one.line == lead.line for one in found.findings) or any(
        one.kind and one.line == lead.line for one in found.comparisons
    )
    if lead.role is Role.WARNING:
        title = f"No failure that distcompat knows is here. The warning to read first: {where}"
    elif found.first_failure is None:
        title = f"The first failure is not in this text. What follows from it: {where}"
    elif lead.role is Role.WAITING and is_shown_whole:
        title = f"No rank gives an error of its own. Start from {where}."
    elif lead.role is Role.WAITING:
        title = f"First failure: {where}. It is a time-out, and no rank gives an error of its own."
    else:
        title = f"First failure: {where}"
    yield from wrapped(title, "", "")
    if not is_shown_whole:
        yield from wrapped(lead.text, "  > ", "  > ")
        for remark in _remarks(found, lead):
            yield from wrapped(remark)


def _remarks(found: Explanation, lead: Answer) -> Iterator[str]:
    """Say which other ranks bear on the first failure."""
    if signalled_by(lead.text) is not None:
        yield f"Another rank printed this line, about rank {lead.rank}."
    if set(lead.ranks) - {lead.rank}:
        yield f"Errors of this kind are on {name_ranks(lead.ranks)}."
    if found.blamed_by_launcher not in (None, lead.rank):
        yield f"torchrun saw rank {found.blamed_by_launcher} end first."
    is_anothers = lead.role in (Role.WAITING, Role.AFTERMATH)
    if lead.named_ranks:
        yield f"It names {name_ranks(lead.named_ranks)}. Read the lines from there first."
    elif is_anothers and found.ranks_without_error and not found.timeouts:
        yield f"Look at {name_ranks(found.ranks_without_error)}, with no error here."
    if not lead.is_known:
        yield f"{_NOTHING} Start from its traceback."


def _doubts(answers: list[Answer]) -> Iterator[str]:
    """Warn if the answers are only possibilities, or if several share the message."""
    if answers and not any(one.sure for one in answers):
        otherwise = " ".join(dict.fromkeys(one.otherwise for one in answers if one.otherwise))
        doubt = f"These words alone do not tell; the whole traceback may. {otherwise}".strip()
        yield from wrapped(f"{doubt} Among the possibilities:", "", "")
    elif len(answers) > 1 and answers[0].line:
        yield "These share the message. See which fits your backend and versions."


def _answer(one: Answer) -> Iterator[str]:
    def row(title: str, text: str) -> list[str]:
        return wrapped(text, f"  {title:12}", _MARGIN)

    yield one.id if one.sure else f"{one.id} (one possibility)"
    yield from row("Cause" if one.link else "Meaning", one.meaning)
    yield from row("Affected", one.affected)
    yield from row("Stack", one.stack)
    if one.cause_is_proved:
        yield from row("Cause", " ".join(one.causes))
    elif len(one.causes) == 1:
        yield from row("Cause", "One possibility:")
        yield from row("", one.cure)
    elif one.causes:
        yield from row("Causes", "Possibilities, the likeliest first:")
        for number, cause in enumerate(one.causes, 1):
            yield from wrapped(cause, f"{_MARGIN}{number}. ", f"{_MARGIN}   ")
    if one.repair or one.link:
        yield from row("distcompat", one.repair or "cannot repair it.")
    if not one.causes:
        yield from row("Cure", one.cure)
    yield from row("Evidence", one.evidence)
    yield f"  {'Next':12}{one.next}"  # In one piece, to be copied.
    if one.link:
        yield f"  {one.link}"


def _in_brief(one: Answer) -> list[str]:
    who = f" on {name_ranks(one.ranks)}" if one.ranks else ""
    name = one.id if one.is_known else one.text[:160]
    doubt = "" if one.sure else " (one possibility)"
    return wrapped(f"{name}{doubt}{who}: {counted(one.count, 'line')} from line {one.line}")
