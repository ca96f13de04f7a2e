"""The search for the rank, host or link at fault. Pure.

A ring of pairs finds a rank or a host. A link that the ring does not cross is found by halving the
job, at three rounds a step. If every pair is bad, each rank runs alone.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distcompat.doctor.sweep import blame, rounds
from distcompat.doctor.sweep.orders import Leader, Members
from distcompat.doctor.sweep.rounds import Round
from distcompat.doctor.sweep.table import Place, Where, bytes_of
from distcompat.doctor.sweep.witnesses import Witness
from distcompat.errors import counted

# A group is judged by its fastest call, since other load delays some calls and a fault delays all.
_FACTOR, _MARGIN = 4, 0.015
"""How much slower than the fastest group of its kind a slow group is."""
_LATENCY, _BYTES_A_SECOND = 0.04, 20e6
"""The time past which a pair is slow, whatever the others do."""
_FIRST_REPEATS, _FURTHER_REPEATS, _LEAST_REPEATS = 5, 25, 3
_ROUNDS_AHEAD = 4
"""A round may take this share of the time that is left."""


@dataclass
class Isolation:
    witnesses: list[Witness]
    nodes: list[list[int]]
    seconds_left: Callable[[], float]
    rounds: int = 0

    def __post_init__(self) -> None:
        self._host = {rank: index for index, node in enumerate(self.nodes) for rank in node}
        # For each group: its fastest call if the witness is slow, and else its wrong calls.
        self._seen: dict[Witness, dict[Members, float]] = {w: {} for w in self.witnesses}

    def lead(self) -> Leader[list[Place]]:
        """Order the rounds, and return where each fault lies."""
        yield from self._try(rounds.rings(self.nodes), self.witnesses)
        found: dict[Witness, blame.Blame] = {}
        for is_slow in (False, True):
            unseen = [w for w in self.witnesses if w.is_slow == is_slow and not self._bad(w)]
            # Once for all of them: the rounds must not grow with the number of faults.
            if unseen := [witness for witness in unseen if not witness.is_routine]:
                found |= yield from self._halve(unseen)
        for witness in self.witnesses:
            pairs = [group for group in self._seen[witness] if len(group) == 2]
            if bad := [group for group in self._bad(witness) if len(group) == 2]:
                found[witness] = blame.of_pairs(bad, pairs, self.nodes)
        unclear = [w for w, (where, sides) in found.items() if _is_unclear(where, sides)]
        yield from self._try([[(rank,) for rank in sorted(self._host)]], unclear)
        for witness in unclear:
            alone = [group[0] for group in self._bad(witness) if len(group) == 1]
            found[witness] = blame.of_lone_ranks(alone, self.nodes) or found[witness]
            if len(self._host) == 2 and not alone:
                is_the_link = witness.is_slow and len(self.nodes) == 2
                found[witness] = (Where.LINK, self.nodes) if is_the_link else (Where.ONLY_PAIR, [])
        slow = self._widest_first(w for w in self.witnesses if w in found)
        return [
            Place(w.is_slow, str(w), *found.get(w, (Where.NOWHERE, [])), self._evidence(w))
            for w in self.witnesses
            if w in slow[:1] or not w.is_slow
        ]

    def _halve(self, witnesses: list[Witness]) -> Leader[dict[Witness, blame.Blame]]:
        """Halve the job down to a pair, or to the smallest group that is still bad."""
        members = tuple(sorted(self._host))
        found: dict[Witness, blame.Blame] = {}
        while len(members) > 2:
            step = rounds.halves(members)
            yield from self._try(step, witnesses)
            groups = {group for one in step for group in one}
            bad = {
                witness: sorted(groups.intersection(self._bad(witness))) for witness in witnesses
            }
            witnesses = [witness for witness in witnesses if bad[witness]]
            if not witnesses:
                break
            members = bad[witnesses[0]][0]
            for witness in witnesses:
                if len(bad[witness]) == len(groups):
                    found[witness] = Where.EVERYWHERE, []
                elif not witness.is_slow:  # Larger groups differ too much to call one slow.
                    found.setdefault(witness, (Where.GROUPS, []))
                    if found[witness][0] is Where.GROUPS:
                        found[witness] = Where.GROUPS, [list(bad[witness][0])]
        return found

    def _try(self, step: list[Round], witnesses: list[Witness]) -> Leader[None]:
        """Run some rounds.

        A group that looks slow gets a second, longer chance, with only other such groups beside it.
        """
        new = [[g for g in one if any(g not in self._seen[w] for w in witnesses)] for one in step]
        for one in new:
            yield from self._round(one, witnesses, _FIRST_REPEATS)
        for witness in self._widest_first(witnesses):
            for one in new:
                suspects = set(self._bad(witness)).intersection(one)
                yield from self._round(sorted(suspects), [witness], _FURTHER_REPEATS)
            if self._bad(witness) and self._widest_first(witnesses)[0] == witness:
                break

    def _widest_first(self, witnesses: Iterable[Witness]) -> list[Witness]:
        """Return the slow calls, with the one that is slow on most groups first.

        Only the first is reported. A call that shows a slow host on just some of its pairs would
        blame one of its ranks.
        """
        return sorted((w for w in witnesses if w.is_slow), key=lambda w: -len(self._bad(w)))

    def _round(self, groups: Round, witnesses: list[Witness], timed: int) -> Leader[None]:
        if not groups:
            return
        share = self.seconds_left() / _ROUNDS_AHEAD / len(witnesses)
        repeats = [
            max(_LEAST_REPEATS, min(w.repeats or timed, int(share / max(w.seconds, 1e-6))))
            for w in witnesses
        ]
        self.rounds += 1
        readings = yield {
            group: [w.on(len(group), n) for w, n in zip(witnesses, repeats, strict=True)]
            for group in groups
        }
        for index, witness in enumerate(witnesses):
            seen = self._seen[witness]
            for group in groups:
                own = [readings[rank][index] for rank in group]
                if not all(reading.calls for reading in own):
                    continue  # Refused on a group of this size, which says nothing.
                if witness.is_slow:
                    best = max(reading.best for reading in own)
                    seen[group] = min(best, seen.get(group, best))
                else:
                    seen[group] = seen.get(group, 0) + sum(len(r.wrong_calls) for r in own)

    def _bad(self, witness: Witness) -> list[Members]:
        """Return the groups on which a call was wrong, or slow."""
        seen = self._seen[witness]
        if not witness.is_slow:
            return [group for group, wrong_calls in seen.items() if wrong_calls]
        fastest: dict[tuple[int, bool], float] = {}
        for group, seconds in seen.items():
            size, spans_hosts = self._kind(group)
            # A group across hosts is also a yardstick for one within a host, but not the reverse.
            for serves in {spans_hosts, False}:
                fastest[size, serves] = min(seconds, fastest.get((size, serves), seconds))
        most = _LATENCY + bytes_of(witness.cell, witness.part, witness.ranks) / _BYTES_A_SECOND
        limits = {group: _FACTOR * fastest[self._kind(group)] for group in seen}
        clear = {
            group
            for group, seconds in seen.items()
            if seconds > limits[group] + _MARGIN or (len(group) <= 2 and seconds > most)
        }
        # Pairs that share a fault may lie on both sides of the margin, and a slow host would then
        # look like one slow rank. So a pair that is nearly as slow as a bad one is bad too.
        near = min((seen[group] for group in clear if len(group) == 2), default=math.inf) / 2
        return [g for g in seen if g in clear or (len(g) == 2 and seen[g] > max(near, limits[g]))]

    def _kind(self, group: Members) -> tuple[int, bool]:
        """Return what makes groups comparable: their rough size, and whether they span hosts.

        The halves of an odd group differ by a rank or two, and still count as alike.
        """
        return min(3, len(group)), len({self._host[rank] for rank in group}) > 1

    def _evidence(self, witness: Witness) -> str:
        bad = set(self._bad(witness))
        pairs: dict[Members, float] = {g: v for g, v in self._seen[witness].items() if len(g) == 2}
        text = f"on {len(bad & pairs.keys())} of {counted(len(pairs), 'pair')}"
        if witness.is_slow:
            text += f", which needed at least {_least(pairs[g] for g in bad & pairs.keys())}"
            if sound := [seconds for group, seconds in pairs.items() if group not in bad]:
                text += f" where another needed {_least(sound)}"
        if alone := [group for group in self._seen[witness] if len(group) == 1]:
            text += f", and on {len(bad.intersection(alone))} of {len(alone)} ranks running alone"
        return text


def _is_unclear(where: Where, sides: list[list[int]]) -> bool:
    """Return whether the ranks must also run alone.

    A sound rank between two bad ones has only bad pairs too.
    """
    return where in (Where.EVERYWHERE, Where.GROUPS) or (where is Where.RANK and len(sides[0]) > 1)


def _least(seconds: Iterable[float]) -> str:
    return f"{1e3 * min(seconds, default=0):.1f} ms"
