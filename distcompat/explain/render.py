"""An explanation for a terminal."""

from collections.abc import Iterator

from distcompat.doctor.report.render import wrapped
from distcompat.errors import counted, name_ranks
from distcompat.explain.answers import Answer, Explanation
from distcompat.explain.known import Role

_MARGIN = " " * 14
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
    """``is_log``: the text has several lines, so the answers say where they are."""
    if not found.answers:
        similar = ", ".join(found.similar_ids)
        hint = f"Similar ids: {similar}." if similar else "Try `distcompat doctor`."
        return "\n".join(wrapped(f"{_NOTHING} {hint}", "", ""))
    lead = found.answers[0]
    # In full: what the first failure's line may mean, or else the most telling that there is.
    full = [one for one in found.answers if one.line == lead.line and one.is_known]
    parts = [list(_headline(found, lead))] if is_log or not lead.is_known else []
    parts.append(list(_doubts(full)))
    parts += [list(_answer(one)) for one in full]
    if found.timeouts:
        sentences = found.timeouts.sentences(is_log)
        parts.append(["The watchdog's reports", *(row for s in sentences for row in wrapped(s))])
    for role, title in _TITLES.items():
        others = [one for one in found.answers if one.role is role and one.line != lead.line]
        if others:
            parts.append([title, *(row for one in others for row in _in_brief(one))])
    if any(one.is_known and one.line != lead.line for one in found.answers):
        parts.append(["`distcompat explain ID` gives the causes of any of these."])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _headline(found: Explanation, lead: Answer) -> Iterator[str]:
    if lead.line is None:
        return
    where = f"line {lead.line}" if lead.rank is None else f"rank {lead.rank}, line {lead.line}"
    if lead.role is Role.WARNING:
        title = f"No failure that distcompat knows is here. The warning to read first: {where}"
    elif found.first_failure is None:
        title = f"The first failure is not in this text. What follows from it: {where}"
    elif lead.role is Role.WAITING:
        title = f"First failure: {where}. It is a time-out, and no rank gives an error of its own."
    else:
        title = f"First failure: {where}"
    yield from wrapped(title, "", "")
    yield from wrapped(lead.text, "  > ", "  > ")
    if set(lead.ranks) - {lead.rank}:
        yield from wrapped(f"Errors of this kind are on {name_ranks(lead.ranks)}.")
    if found.blamed_by_launcher not in (None, lead.rank):
        yield f"  torchrun saw rank {found.blamed_by_launcher} end first."
    if (
        lead.role in (Role.WAITING, Role.AFTERMATH)
        and found.ranks_without_error
        and not found.timeouts
    ):
        yield from wrapped(f"Look at {name_ranks(found.ranks_without_error)}, with no error here.")
    if not lead.is_known:
        yield from wrapped(f"{_NOTHING} Start from its traceback.")


def _doubts(answers: list[Answer]) -> Iterator[str]:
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
    if len(one.causes) == 1:
        yield from row("Cause", one.cure)
    for number, cause in enumerate(one.causes if len(one.causes) > 1 else (), 1):
        title = "Causes" if number == 1 else ""
        yield from wrapped(cause, f"  {title:12}{number}. ", f"{_MARGIN}   ")
    yield from row("distcompat", one.repair or ("cannot repair it." if one.link else ""))
    yield from row("Cure", "" if one.causes else one.cure)
    yield from row("Evidence", one.evidence)
    yield f"  {'Next':12}{one.next}"  # In one piece, to be copied.
    if one.link:
        yield f"  {one.link}"


def _in_brief(one: Answer) -> list[str]:
    who = f" on {name_ranks(one.ranks)}" if one.ranks else ""
    name = one.id if one.is_known else one.text[:160]
    doubt = "" if one.sure else " (one possibility)"
    return wrapped(f"{name}{doubt}{who}: {counted(one.count, 'line')} from line {one.line}")
