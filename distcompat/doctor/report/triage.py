"""Sorting a report's findings by how much they matter on its stack. Pure."""

from collections.abc import Iterator

from distcompat.doctor.report.model import DoctorReport, Finding, Severity
from distcompat.environment import backend_string
from distcompat.errors import counted, listed
from distcompat.faults import catalogue
from distcompat.faults.traits import family
from distcompat.plan.cells import Name

_FEATURES = {
    "dtensor": "DTensor",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "functional": "functional collectives",
    "nn": "nn.functional",
}
"""What a fault of torch itself needs, by the first word of its id."""
_OF_A_SAVED_JOB = ("patched", "out-of-reach")


class Section(Name):
    """A part of a report. Each value is a title, and they are shown in this order."""

    ERRORS = "Errors"
    SILENT = "Silently wrong"
    WARNINGS = "Warnings"
    NOTES = "Notes"
    RARE = "Not repaired, in particular calls"
    LOUD = "Loud, and repaired by distcompat"
    UNUSED = "Only with a backend or a feature that may not be in use"
    DETAILS = "Details"


FOLDED = (Section.RARE, Section.LOUD, Section.UNUSED, Section.DETAILS)
"""The sections that are only counted, without ``--verbose``."""


def sort(report: DoctorReport) -> dict[Section, list[Finding]]:
    """Put each finding in its section, with the faults that every release has last."""
    sections: dict[Section, list[Finding]] = {section: [] for section in Section}
    for finding in sorted(report.findings, key=is_in_every_release):
        sections[section_of(finding, report)].append(finding)
    return sections


def section_of(finding: Finding, report: DoctorReport) -> Section:
    if finding.severity is Severity.ERROR:
        return Section.ERRORS
    if finding.id in _OF_A_SAVED_JOB:
        return Section.DETAILS
    if _needs(finding, report):
        return Section.UNUSED
    fault = catalogue.BY_ID.get(finding.id)
    is_a_warning = finding.severity is Severity.WARNING
    if finding.is_routine:
        is_silent = fault.is_silent if fault else is_a_warning
        return Section.SILENT if is_silent else Section.LOUD
    if fault and fault.is_silent:
        return Section.SILENT
    if is_a_warning:
        return Section.WARNINGS
    return Section.RARE if fault else Section.NOTES


def first_sentence(finding: Finding) -> str:
    """Shorten a known fault's message to the start of its symptom, with where it applies."""
    fault = catalogue.BY_ID.get(finding.id)
    if fault is None or fault.errors:  # Such a symptom may begin with the part that is loud.
        return finding.message
    first = fault.symptom.partition(". ")[0].removesuffix(".")
    return finding.message.replace(fault.symptom, f"{first}.")


def folded(report: DoctorReport) -> str:
    """Count the findings that are not shown. Empty if there are none."""
    return "; ".join(_counts(sort(report), report))


def _counts(sections: dict[Section, list[Finding]], report: DoctorReport) -> Iterator[str]:
    if rare := sections[Section.RARE]:
        yield f"{listed(dict.fromkeys(finding.id for finding in rare))} (not repaired)"
    if loud := sections[Section.LOUD]:
        yield f"{counted(len(loud), 'loud fault')} that distcompat repairs"
    if unused := sections[Section.UNUSED]:
        needs = listed(dict.fromkeys(_needs(finding, report) for finding in unused), "or")
        left = sum(not finding.repaired for finding in unused)
        unrepaired = f" ({left} not repaired)" if left else ""
        yield f"{counted(len(unused), 'fault')} only with {needs}{unrepaired}"
    if sections[Section.DETAILS]:
        yield "the job's patches and limits"


def is_in_every_release(finding: Finding) -> bool:
    """Return whether a finding is a standing fault of the backend, whatever its version."""
    fault = catalogue.BY_ID.get(finding.id)
    return not fault.versions if fault else finding.id == "backend-gaps"


def _needs(finding: Finding, report: DoctorReport) -> str:
    """Name the feature or the other backend that a known fault needs, if it does."""
    fault = catalogue.BY_ID.get(finding.id)
    if fault is None or not finding.link:  # Without a link, it is about a variable that is set.
        return ""
    if fault.is_torchs_own:
        topic = fault.id.partition("-")[0]
        return _FEATURES.get(topic, topic)
    if not fault.backends or fault.setting:
        return ""
    ran = map(family, backend_string.names(report.sweep.backend)) if report.sweep else None
    did_not_run = ran is not None and set(ran).isdisjoint(fault.backends)
    # On the stack's own backend, such a fault is a warning.
    is_on_the_side = fault.is_silent and fault.is_repaired and finding.severity is Severity.INFO
    return fault.backends[0] if did_not_run or is_on_the_side else ""
