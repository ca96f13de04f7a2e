"""Which calls to leave out, once some have ended the process that made them. Pure.

Each abort costs a new start of every rank, and a backend that lacks an op aborts in dozens of the
grid's cells. So two aborts that differ in one respect stand for all their like, unless such a call
has been seen to come back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.doctor.sweep.table import size_text

ANY = "*"
LEFT_OUT = "left out, since such a call aborts the process"


class Kind(NamedTuple):
    """A call, or with `ANY` in some places a set of calls. An absent part is empty."""

    collective: str
    op: str
    dtype: str
    trait: str
    size: int
    """The bytes, or 0 if they differ by rank. For a set of calls it is the least size."""

    def covers(self, call: "Kind") -> bool:
        pairs = zip(self[:4], call[:4], strict=True)
        return call.size >= self.size and all(own in (ANY, other) for own, other in pairs)

    def __str__(self) -> str:
        words = ["any collective" if self.collective == ANY else self.collective]
        words += [f"with {part}" for part in (self.op, self.trait) if part not in ("", ANY)]
        words += [f"on {self.dtype}"] if self.dtype not in ("", ANY) else []
        return " ".join(words + ([f"from {size_text(self.size)} up"] if self.size else []))


@dataclass
class Losses:
    left_out: list[Kind] = field(default_factory=list)
    stages: set[str] = field(default_factory=set)
    """The stages in which a rank has crashed. They fail, however the next attempt ends."""
    _survived: set[Kind] = field(default_factory=set)

    def learn(self, fatal: Kind, survived: Sequence[Kind]) -> None:
        """Leave out a call that has aborted, and its like, unless such a call has come back."""
        self._survived.update(survived)
        if not any(call[:4] == fatal[:4] and call.size < fatal.size for call in self._survived):
            fatal = fatal._replace(size=0)
        for index, known in enumerate(self.left_out):
            wider = _joined(known, fatal)
            if wider and not any(map(wider.covers, self._survived)):
                self.left_out[index] = wider
                self.left_out = [k for k in self.left_out if k == wider or not wider.covers(k)]
                return
        self.left_out.append(fatal)


def _joined(known: Kind, call: Kind) -> Kind | None:
    parts = [a if a == b else ANY for a, b in zip(known[:4], call[:4], strict=True)]
    if parts.count(ANY) > known.count(ANY) + 1 or bool(known.size) != bool(call.size):
        return None
    return Kind._make([*parts, min(known.size, call.size)])
