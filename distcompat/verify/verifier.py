"""Chooses which of a group's calls to check, and takes each check through to its verdict.

Every decision follows from the count of the group's calls and from facts that all ranks share. So
all ranks exchange their records, and raise, at the same call.

A *turn* comes after a fixed number of calls, and moves every check on by one step:

1. The check waits, so that an async call can finish, while the ranks compare their lists of calls.
2. The ranks exchange their records.
3. Each rank judges the records, and the ranks vote.
4. The vote is read.

One all-reduce carries both a turn's comparison and its vote. Each step waits only for what was
started a turn before.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch

from distcompat.c10d import user_code
from distcompat.errors import WrongResultError
from distcompat.plan.cells import ALL_TO_ALLS, Cell, Collective
from distcompat.verify import exchange, messages, roll, rounding
from distcompat.verify.check import WORDS_A_SAMPLE, Check, Checked, words_for
from distcompat.verify.digests import constant
from distcompat.verify.exchange import InFlight, Link, RefusedError, Rows, Votes
from distcompat.verify.messages import Place
from distcompat.verify.outcome import Outcome
from distcompat.verify.totals import Totals

CALLS_A_TURN = 32
_BUDGET = 1 << 19
"""The int64 words that all ranks' rows may take in one turn: 4 MiB.

A large group that checks many of its calls takes its turns sooner, to stay within this. The first
call of each kind is always checked, until such checks take four times this budget. Further new
kinds then wait for the next turn.
"""
_NO_VOTES = Votes(False, False)
_SAMPLES, _FEWEST_SAMPLES, _MOST_ENDS = 256, 12, 128


def most_samples(size: int) -> int:
    """Return the number of samples in a check, for a group of ``size`` ranks.

    It includes room for both ends of every part. Beyond some 100 ranks, one check fills a turn.
    """
    fitting = (_BUDGET // size - exchange.HEAD) // WORDS_A_SAMPLE
    return max(_FEWEST_SAMPLES, min(_SAMPLES + 3 * min(size, _MOST_ENDS), fitting))


@dataclass
class _Roll:
    """The calls between two turns."""

    after: int
    """The number of the call before them."""
    entries: list[roll.Entry] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    words: int = 0

    @property
    def last(self) -> int:
        return self.after + len(self.entries)


@dataclass
class _Batch:
    """The checks whose records are exchanged together in one turn."""

    checks: list[Check]
    turn: int
    row: torch.Tensor
    in_flight: InFlight
    rows: Rows | None = None
    own: Votes = _NO_VOTES


class Verifier:
    """Verifies the calls on one backend of one group."""

    def __init__(
        self, every: int, place: Place, totals: Totals, warn: Callable[[str], None]
    ) -> None:
        self.every, self.place, self._totals, self._warn = every, place, totals, warn
        self.device = torch.device("cpu")
        """The device of the group's latest call, unless the backend takes tensors on any device."""
        self.takes_any_device = False
        self.store_key: str | None = None
        """The store key at which the ranks meet when the group is destroyed, if it has a store."""
        self.calls = 0
        self._kinds: set[tuple[Cell, int]] = set()
        self._samples = most_samples(len(place.members))
        self._room = _BUDGET // len(place.members) - exchange.HEAD
        fitting = self._room // words_for(Collective.ALL_REDUCE, len(place.members), self._samples)
        self._calls_a_turn = min(CALLS_A_TURN, max(1, fitting) * every)
        self._turn = 0
        self._has_gathered = self._is_refused = False
        self._new, self._aged = _Roll(0), _Roll(0)
        self._vote: InFlight | None = None
        self._exchanged: _Batch | None = None
        self._voted: _Batch | None = None
        self._rounds_by_rank: set[str | None] = set()
        self._has_warned: set[object] = set()

    @property
    def has_checks(self) -> bool:
        """Whether any check or roll is still to be settled. All ranks give the same answer."""
        return bool(self._new.entries or self._vote or self._exchanged)

    @property
    def unsettled(self) -> int:
        exchanged = self._exchanged.checks if self._exchanged else ()
        return len(self._new.checks) + len(self._aged.checks) + len(exchanged)

    @property
    def is_due(self) -> bool:
        return len(self._new.entries) >= self._calls_a_turn

    def wants(self, cell: Cell, elements: int) -> bool:
        """Whether the next call gets a check."""
        if self._is_refused:
            return False
        # Check one call in every N, at a place that varies. If it were always the Nth, a training
        # step of N calls would never have its other calls checked.
        window, place = divmod(self.calls, self.every)
        if place == _scrambled(window) % self.every:
            return True
        return _kind(cell, elements) not in self._kinds and self._new.words < 4 * self._room

    def choose(self, cell: Cell, elements: int) -> Check | None:
        """Return a `Check` for the next call, if it gets one. Call `count` once it has started."""
        if not self.wants(cell, elements):
            return None
        checked = Checked(cell, elements, self.calls + 1, user_code.line())
        words = words_for(cell.collective, len(self.place.members), self._samples)
        return Check(checked, words, _scrambled(self.calls))

    def count(self, cell: Cell, elements: int, check: Check | None) -> None:
        """Add a call that has started, and its check if it has one, to the current roll."""
        if not self._is_refused:
            self._new.entries.append(roll.Entry(cell, elements, check is not None))
        self.calls += 1
        self._totals.calls += 1
        if check is not None:
            self._totals.checked += 1
            self._kinds.add(_kind(cell, elements))
            self._new.checks.append(check)
            self._new.words += check.words

    def settle(self, link: Link) -> None:
        """Take turns until every check has its verdict. All ranks must call this."""
        while self.has_checks:
            self.take_turn(link)

    def take_turn(self, link: Link) -> None:
        """Move every check on by one step. Stop verifying if the backend refuses our calls."""
        unsettled = self.unsettled
        try:
            self._take_turn(link if self._has_gathered else replace(link, is_untried=True))
        except RefusedError as error:
            self._is_refused, self._vote = True, None
            self._totals.skipped += unsettled
            self._warn(f"Nothing is verified on {self.place}: {error}.")

    def _take_turn(self, link: Link) -> None:
        voted, exchanged, aged, new = self._voted, self._exchanged, self._aged, self._new
        vote, self._vote, self._voted, self._exchanged = self._vote, None, None, None
        # If this raises, the pending checks are gone. A job that goes on starts afresh.
        self._aged, self._new = _Roll(self.calls), _Roll(self.calls)
        self._turn += 1
        for check in aged.checks:
            check.finish()
            if check.failure:
                self._warn_once("failure", f"{check.call.cell} is not verified: {check.failure}")
        with link.aside():
            votes = _NO_VOTES
            if vote:
                votes = link.votes(vote, voted.own if voted else _NO_VOTES)
            if exchanged:
                exchange.finish(exchanged.in_flight.pending)
            if voted and (votes.is_wrong or votes.is_damaged):
                self._inquire(link, voted, votes)
            checks = self._compare(link, aged) if votes.rolls_differ else aged.checks
            if exchanged:
                self._judge(link, exchanged)
            if exchanged or new.entries:
                own = exchanged.own if exchanged else _NO_VOTES
                self._vote = link.vote(own, roll.digest(new.entries))
            if checks:
                row = link.row([check.take_record(link.device) for check in checks], self._turn)
                self._exchanged = _Batch(checks, self._turn, row, link.gather(row))
                self._has_gathered = True
            self._voted, self._aged = exchanged, new

    def _compare(self, link: Link, own: _Roll) -> list[Check]:
        """Exchange rolls that are known to differ, and return the checks that all ranks share.

        Raise if the ranks' calls differ in a way that has no correct result.
        """
        words = [word for entry in own.entries for word in roll.encode(entry)]
        row = link.row(
            [constant(torch.tensor(words, dtype=torch.int64, device="cpu"), link.device)],
            self._turn,
        )
        rows = link.rows(link.gather(row), self._turn)
        if not rows.is_intact.all():
            self._raise(messages.damaged_exchange(own.after + 1, own.last, self.place))
        checks = {check.call.number: check for check in own.checks}
        by_call = rows.words[:, exchange.HEAD :].split(2, 1) if words else ()
        for number, found in enumerate(by_call, own.after + 1):
            if (found == found[0]).all():
                continue
            entries = [roll.decode(*pair) for pair in found.tolist()]
            check = checks.pop(number, None)
            if roll.are_at_odds(entries):
                line = check.call.line if check else ""
                self._raise(messages.different_calls(number, line, entries, self.place))
            self._totals.skipped += check is not None
        return list(checks.values())

    def _judge(self, link: Link, batch: _Batch) -> None:
        """Judge a batch of exchanged records, and store this rank's vote in the batch."""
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

    def _outcomes(self, batch: _Batch, rows: Rows) -> Iterator[tuple[Check, bool, Outcome | None]]:
        """Yield each check of the batch, whether it could be judged, and its outcome."""
        records = rows.words[:, exchange.HEAD :].split([check.words for check in batch.checks], 1)
        is_intact = bool(rows.is_intact.all())
        for check, record in zip(batch.checks, records, strict=True):
            if is_intact and check.is_complete(record):
                must_agree = check.call.cell.dtype not in self._rounds_by_rank
                yield check, True, check.judge(record, self.place.members, must_agree)
            else:
                yield check, False, None

    def _inquire(self, link: Link, batch: _Batch, votes: Votes) -> None:
        """Raise the error that some rank has voted for, unless it proves to be only rounding.

        Every rank has read the same vote, so all of them call this together.
        """
        rows = batch.rows
        assert rows is not None
        if votes.is_damaged:
            rows = rows.mended(link.rows(link.gather_by_sum(batch.row), batch.turn))
        for check, _, outcome in self._outcomes(batch, rows):
            if not outcome or not outcome.is_wrong:
                continue
            # After a damaged exchange, the ranks might not all join the test for rounding.
            if outcome.may_be_rounding and not votes.is_damaged and self._is_rounding(link, check):
                self._totals.right[str(check.call.cell)] += 1
                continue
            members = self.place.members
            hosts = {rank: rows.host(members.index(rank)) for rank in outcome.suspects[:64]}
            self._raise(messages.wrong_result(check.call, outcome, self.place, hosts))
        if votes.is_damaged:
            first, last = batch.checks[0].call, batch.checks[-1].call
            self._raise(messages.damaged_exchange(first.number, last.number, self.place))

    def _raise(self, error: WrongResultError) -> NoReturn:
        self._totals.wrong += 1
        raise error

    def _is_rounding(self, link: Link, check: Check) -> bool:
        """Test whether the backend rounds differently on each rank. If so, remember it and warn."""
        if not rounding.differs_by_rank(link, check.call):
            return False
        dtype = check.call.cell.dtype
        self._rounds_by_rank.add(dtype)
        self._warn(
            f"{self.place.backend} rounds an all-reduce of {dtype} differently on each rank, so "
            "its results are checked against the inputs alone."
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
    """Return the key under which calls count as alike: the cell, and the size's power of two."""
    if cell.collective in ALL_TO_ALLS:  # See `roll.encode`.
        return Cell(cell.collective), 0
    return cell, elements.bit_length()


@functools.lru_cache(maxsize=16)
def _scrambled(number: int) -> int:
    return zlib.crc32(str(number).encode())
