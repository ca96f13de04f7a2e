"""A warning for the user. Its kind lets the doctor sort it without reading its text."""

from typing import NamedTuple

from distcompat.plan.cells import Name


class NoticeKind(Name):
    KNOWN_FAULT = "known fault"
    RANKS_DIFFER = "ranks differ"
    OTHER = "other"


class Notice(NamedTuple):
    text: str
    kind: NoticeKind = NoticeKind.OTHER
