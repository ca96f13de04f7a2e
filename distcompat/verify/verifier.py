"""Which of a group's calls are checked, and when the checks are settled.

Everything here follows from the count of the group's calls and from facts that all members share,
so all exchange their records, and raise, at the same call. A check takes a step at each turn: it
ages, so that an async call can finish; it is exchanged; it is judged, and the members vote; the
vote is read. Each step waits only for what was started a turn before.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from distcompat.c10d import user_code
from distcompat.plan.cells import ALL_TO_ALLS, Cell
from distcompat.verify import exchange, messages, rounding
from distcompat.verify.check import Check, Checked, words_for
from distcompat.verify.exchange import InFlight, Link, Rows, Votes
from distcompat.verify.messages import Place
from distcompat.verify.outcome import Outcome
from distcompat.verify.totals import Totals

CALLS_A_TURN = 32
_BUDGET = 1 << 19
"""Words in all members' rows of one turn: 4 MiB. In a large group a turn may come sooner."""
_SAMPLES, _FEWEST_SAMPLES, _MOST_ENDS = 256, 12, 128


def most_samples(size: int) -> int:
    """Room for both ends of every part besides. Beyond 500 members, a check fills half a turn."""
    fitting = (_BUDGET // size - exchange.HEAD) // 4
    return max(_FEWEST_SAMPLES, min(_SAMPLES + 3 * min(size, _MOST_ENDS), fitting))


@dataclass
class _Batch:
    checks: list[Check]
    turn: int
    row: torch.Tensor
    in_flight: InFlight
    rows: Rows | None = None
    own: Votes = Votes(False, False)  # noqa: RUF009


class Verifier:
    """For one backend of one group."""

    def __init__(
        self, every: int, place: Place, totals: Totals, warn: Callable[[str], None]
    ) -> None:
        self.every, self.place, self._totals, self._warn = every, place, totals, warn
        self.device = torch.device("cpu")
        """That of the group's latest call, unless the backend takes tensors on any."""
        self.takes_any_device = False
        self.store_key: str | None = None
        """Under which the members meet as the group is destroyed. None if it has no store."""
        self.calls = 0
        self._kinds: set[tuple[Cell, int]] = set()
        self._samples = most_samples(len(place.members))
        self._turn = self._calls_at_turn = 0
        self._room = self._full_room = _BUDGET // len(place.members) - exchange.HEAD
        self._new: list[Check] = []
        self._aged: list[Check] = []
        self._exchanged: _Batch | None = None
        self._voted: _Batch | None = None
        self._rounds_by_member: set[str | None] = set()
        self._has_warned: set[object] = set()

    @property
    def has_checks(self) -> bool:
        return bool(self._new or self._aged or self._exchanged or self._voted)

    @property
    def unsettled(self) -> int:
        exchanged = self._exchanged.checks if self._exchanged else ()
        return len(self._new) + len(self._aged) + len(exchanged)

    @property
    def is_due(self) -> bool:
        is_full = self._room < 2 * self._samples and bool(self._new)
        return is_full or self.calls - self._calls_at_turn >= CALLS_A_TURN

    def choose(self, cell: Cell, elements: int) -> Check | None:
        """The check of the next call, if it gets one. `count` must follow once it has started."""
        # A call in each N, but not the Nth: a step of N calls would hide all its others.
        window, place = divmod(self.calls, self.every)
        if place != _scrambled(window) % self.every and _kind(cell, elements) in self._kinds:
            return None
        checked = Checked(cell, elements, self.calls + 1, user_code.line())
        words = words_for(cell.collective, len(self.place.members), self._samples)
        return Check(checked, words, _scrambled(self.calls))

    def count(self, check: Check | None) -> None:
        self.calls += 1
        self._totals.calls += 1
        if check is not None:
            self._totals.checked += 1
            self._kinds.add(_kind(check.call.cell, check.call.elements))
            self._new.append(check)
            self._room -= check.words

    def settle(self, link: Link) -> None:
        while self.has_checks:
            self.take_turn(link, may_block=True)

    def take_turn(self, link: Link, may_block: bool) -> None:
        """``may_block``: this rank is about to wait for the others anyway."""
        voted, exchanged, aged = self._voted, self._exchanged, self._aged
        self._voted, self._exchanged, self._aged, self._new = None, None, self._new, []
        self._turn, self._calls_at_turn, self._room = self._turn + 1, self.calls, self._full_room
        if not (voted or exchanged or aged):
            return
        if broken := link.plan.broken.intersection(exchange.CELLS):
            self._warn_once(
                "broken", f"Nothing is verified on {self.place}: it lacks {set(broken).pop()}."
            )
            return
        for check in aged:
            check.finish()
            if check.failure:
                self._warn_once("failure", f"{check.call.cell} is not verified: {check.failure}")
        # A backend that nobody has listed may mix up calls that are in flight together.
        waits = may_block and link.plan.traits.most_in_flight == 1
        with link.aside():
            if voted and any(votes := link.votes(voted.in_flight, voted.own)):
                self._inquire(link, voted, votes, exchanged)
            if exchanged:
                self._voted = self._judge(link, exchanged)
                if waits:
                    exchange.finish(self._voted.in_flight)
            if aged:
                row = link.row([check.take_record(link.device) for check in aged], self._turn)
                self._exchanged = _Batch(aged, self._turn, row, link.gather(row))
                if waits:
                    exchange.finish(self._exchanged.in_flight)

    def _judge(self, link: Link, batch: _Batch) -> _Batch:
        rows = link.rows(batch.in_flight, batch.turn)
        is_wrong, is_damaged = False, not rows.is_intact.all()
        for check, is_complete, outcome in self._outcomes(batch, rows):
            if outcome and outcome.is_wrong:
                is_wrong = True
            elif not is_complete:
                self._totals.skipped += 1
            else:
                self._totals.right[str(check.call.cell)] += 1
            if outcome and not outcome.is_wrong:
                self._warn_of_distance(check, outcome)
        batch.own, batch.rows = Votes(is_wrong, is_damaged), rows
        batch.in_flight = link.vote(batch.own)
        return batch

    def _outcomes(self, batch: _Batch, rows: Rows) -> Iterator[tuple[Check, bool, Outcome | None]]:
        records = rows.words[:, exchange.HEAD :].split([check.words for check in batch.checks], 1)
        is_intact = bool(rows.is_intact.all())
        for check, record in zip(batch.checks, records, strict=True):
            if is_intact and check.is_complete(record):
                must_agree = check.call.cell.dtype not in self._rounds_by_member
                yield check, True, check.judge(record, self.place.members, must_agree)
            else:
                yield check, False, None

    def _inquire(self, link: Link, batch: _Batch, votes: Votes, exchanged: _Batch | None) -> None:
        """Some member has objected. All are here, and all raise, unless it was only rounding."""
        rows, error = batch.rows, None
        assert rows is not None
        if exchanged:
            exchange.finish(exchanged.in_flight)
        if votes.is_damaged:
            rows = rows.mended(link.rows(link.gather_by_sum(batch.row), batch.turn))
        for check, _, outcome in self._outcomes(batch, rows):
            if not outcome or not outcome.is_wrong:
                continue
            # With a damaged exchange, the members might not all come to that trial.
            if outcome.may_be_rounding and not votes.is_damaged and self._is_rounding(link, check):
                self._totals.right[str(check.call.cell)] += 1
                continue
            members = self.place.members
            hosts = {rank: rows.host(members.index(rank)) for rank in outcome.suspects[:64]}
            error = messages.wrong_result(check.call, outcome, self.place, hosts)
            break
        if error is None and votes.is_damaged:
            first, last = batch.checks[0].call, batch.checks[-1].call
            error = messages.damaged_exchange(first, last, self.place)
        if error is not None:
            self._totals.wrong += 1
            self._aged = []  # One error tells of the fault. A job that goes on starts afresh.
            raise error

    def _is_rounding(self, link: Link, check: Check) -> bool:
        if not rounding.differs_by_member(link, check.call):
            return False
        dtype = check.call.cell.dtype
        self._rounds_by_member.add(dtype)
        self._warn(
            f"{self.place.backend} rounds an all-reduce of {dtype} differently on each rank, so "
            "its results are checked by their samples alone."
        )
        return True

    def _warn_of_distance(self, check: Check, outcome: Outcome) -> None:
        self._warn_once(
            check.call.cell,
            f"{messages.describe(check.call, self.place)}: {outcome.text} With this many ranks "
            "rounding could explain that, so it is no error. Reduce in float32 to be sure.",
        )

    def _warn_once(self, kind: object, message: str) -> None:
        if kind not in self._has_warned:
            self._has_warned.add(kind)
            self._warn(message)


def _kind(cell: Cell, elements: int) -> tuple[Cell, int]:
    if cell.collective in ALL_TO_ALLS:  # See `Checked.shared`.
        return Cell(cell.collective), 0
    return cell, elements.bit_length()


def _scrambled(number: int) -> int:
    return zlib.crc32(str(number).encode())
