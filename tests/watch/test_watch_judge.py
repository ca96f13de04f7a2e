"""The watch's judge, on simulated ranks."""

import json
import random
from dataclasses import replace

import pytest
from snapshots import census, job

from distcompat import explain
from distcompat.watch import board, wire
from distcompat.watch.findings import FindingId
from distcompat.watch.judge import judge
from distcompat.watch.pace import pace
from distcompat.watch.rounds import period_for
from distcompat.watch.snapshot import ANY_PEER, Clock, Details, Measure, Place, Silence, as_runs

pytestmark = pytest.mark.stack_independent


def found(ranks, **keywords):
    return [(f.id, f.ranks, f.is_proved) for f in judge(census(ranks, **keywords))]


@pytest.mark.slow
def test_one_rank_of_1024_is_named_in_four_lines():
    ranks = job(1024)
    for one in ranks:
        one.call(times=411).call(*(("broadcast", "world", 88) if one.rank == 700 else ())).waits(7)
    (finding,) = judge(census(ranks))
    assert str(finding).splitlines() == [
        "calls-differ: the ranks of group world made different calls, at its call 412.",
        "  ranks 0-699, 701-1023 (node0, node1, node2 and 125 more): all_reduce, at train.py:1 in "
        "step",
        "  rank 700 (node87):               broadcast, at train.py:88 in step",
        "  Every rank must make the same calls in the same order. Look for a branch on the rank.",
    ]
    assert finding.ranks == [700]


@pytest.mark.parametrize("ahead", [0, 1, 37, 900])
def test_the_first_difference_is_found_however_far_the_ranks_have_run_since(ahead):
    ranks = job(3)
    for one in ranks:
        one.call(times=5000).call("max" if one.rank == 2 else "all_reduce")
        one.call(times=2000 + ahead * one.rank).call(f"another {one.rank}")
    (finding,) = judge(census(ranks))
    assert "at its call 5,001." in finding.lines[0] and finding.ranks == [2]


def test_two_ranks_have_no_majority_so_both_are_named():
    first, second = job(2)
    assert found([first.call("min"), second.call("max")]) == [("calls-differ", [0, 1], True)]


def test_ranks_that_are_seen_at_different_moments_agree():
    generator = random.Random(1)
    for _ in range(20):
        ranks, calls = job(4), [str(generator.randrange(3)) for _ in range(300)]
        for one in ranks:
            for what in calls[: generator.randrange(300)]:
                one.call(what)
        assert found(ranks) == []


@pytest.mark.parametrize(("waited", "expected"), [(59, []), (61, [("late-rank", [5], False)])])
def test_the_end_of_a_chain_through_two_groups_is_late(waited, expected):
    ranks = job(8)
    for one in ranks:
        one.join(f"pair {one.rank // 2}", [one.rank // 2 * 2, one.rank // 2 * 2 + 1])
        if one.rank != 5:
            one.call(group=f"pair {one.rank // 2}").waits(waited)
        if one.rank not in (4, 5):
            one.call()
    assert found(ranks) == expected


def test_a_rank_that_is_ahead_but_not_waiting_holds_nobody_to_account():
    first, second = job(2)
    assert found([first.call().waits(100, Place.OTHER), second]) == []


@pytest.mark.parametrize(
    ("has_other_threads", "waited", "expected"),
    [(False, 7, [True]), (True, 7, []), (True, 61, [False])],
)
def test_a_cycle_is_proved_only_if_no_other_thread_could_end_it(
    has_other_threads, waited, expected
):
    ranks = job(2)
    for one in ranks:
        one.recv(1 - one.rank).waits(waited, has_other_threads=has_other_threads)
    assert found(ranks) == [("deadlock", [0, 1], is_proved) for is_proved in expected]


def test_waits_that_never_overlapped_are_no_cycle():
    ranks = [one.recv(1 - one.rank).waits(7) for one in job(2)]
    assert found(ranks, delays={1: 10}) == []


def test_a_long_round_shows_that_its_first_answers_have_lasted():
    first, second = (one.recv(1 - one.rank) for one in job(2))
    ranks = [first.waits(2), second.waits(12)]
    assert found(ranks) == [] and found(ranks, delays={1: 10}) == [("deadlock", [0, 1], True)]


def test_a_recv_from_any_rank_is_no_deadlock_while_one_could_still_send():
    first, second, third = job(3)
    assert found([first.recv(ANY_PEER).waits(7), second.recv(0).waits(7), third]) == []
    assert found([first, second, third.recv(0).waits(7)]) == [("deadlock", [0, 1, 2], True)]


def test_sends_that_are_queued_before_their_recvs():
    ranks = job(2, is_queued=True)
    for one in ranks:
        one.send(1 - one.rank).recv(1 - one.rank)
    assert found(ranks) == []
    assert found([one.waits(7, Place.DEVICE) for one in ranks]) == [("deadlock", [0, 1], False)]


def test_a_long_kernel_on_one_rank_is_not_the_backends_fault():
    first, second = (one.call() for one in job(2, is_queued=True))
    assert found([first.waits(99, Place.DEVICE), second]) == []
    assert found([first, second.waits(99, Place.DEVICE)]) == [("backend-stuck", [0, 1], False)]


def test_a_silent_rank_counts_only_if_it_is_waited_for():
    *answering, last = job(3)
    silent = {2: Silence(last.snapshot())}
    assert found(answering, silent=silent) == []
    waiting = [one.call().waits(61) for one in answering]
    assert found(waiting, silent=silent) == [("silent-rank", [2], False)]


def test_a_rank_that_has_ended_counts_only_if_it_is_waited_for():
    first, second = job(2)
    second.waits(0, Place.NOWHERE, ended="has exited")
    assert found([first, second]) == []
    assert found([first.call().waits(7), second]) == [("ended-rank", [1], True)]


def paced(size, lateness, steps=100):
    """Each step takes 0.1 s, and then waits for the latest rank."""
    ranks = job(size)
    for step in range(steps):
        start = max(one.time for one in ranks)
        for one in ranks:
            one.time = start + 0.1 + lateness(one.rank, step)
            one.call(line=7)
    return ranks


@pytest.mark.parametrize(
    ("lateness", "slow"),
    [
        (lambda rank, step: 0.03 * (rank == 9), 9),
        (lambda rank, step: 0.015 * (rank == 9), None),
        (lambda rank, step: 0.2 * (rank == step % 12), None),
        (lambda rank, step: 0.2 * (rank == step // 25), None),
        (lambda rank, step: 2.0 * (rank == 0 and step % 10 == 0), None),
    ],
    ids=["adds 30%", "adds 15%", "turns", "long turns", "saves now and then"],
)
def test_a_slow_rank(lateness, slow):
    shares, finding = pace(census(paced(12, lateness)))
    assert (finding and finding.ranks) == (slow and [slow])
    if slow:
        assert (shares[0].rank, shares[0].share) == (9, 1.0)
        assert "23% of its time" in str(finding) and "train.py:7" in str(finding)


@pytest.mark.parametrize(
    ("offset", "error", "is_slow"), [(5.0, 0.001, False), (4.9, 0.11, False), (4.9, 0, True)]
)
def test_a_clock_that_is_ahead_is_no_slow_rank(offset, error, is_slow):
    ranks = job(2)
    for step in range(100):
        for one in ranks:
            one.time = 1000 + step * 0.2 + 5.0 * one.rank
            one.call()
    ranks[1].facts = {"clock": Clock(True, offset, error)}
    assert bool(pace(census(ranks))[1]) == is_slow


@pytest.mark.parametrize("size", [2, 8, 100, 1024, 100_000])
def test_a_period_holds_two_calls_for_each_rank_within_the_stores_budget(size):
    assert 2 * size / period_for(size) < 190


@pytest.mark.parametrize("ranks", [[3], [0, 1, 2], [1, 5, 9, 10, 11, 40], list(range(0, 999, 7))])
def test_runs_hold_any_ranks(ranks):
    assert [rank for run in as_runs(ranks) for rank in range(*run)] == ranks


def garbled(value, generator):
    if generator.random() < 0.01:
        return generator.choice([None, -1, 0, 10**18, 10**30, 1e308, "\x1b[2J", [], {}, [[]], True])
    if isinstance(value, list):
        return [garbled(one, generator) for one in value]
    if isinstance(value, dict):
        return {key: garbled(one, generator) for key, one in value.items()}
    return value


def test_garbage_in_the_store_is_refused_or_harmless():
    generator = random.Random(2)
    ranks = [one.call(str(one.rank % 2)).send((one.rank + 1) % 3).waits(70) for one in job(3)]
    honest = census(ranks)
    for _ in range(400):
        own = honest.snapshots[1]
        details = garbled(json.loads(wire.encode(honest.details(1))), generator)
        sent = garbled(json.loads(wire.encode(replace(own, details=wire.pack(details)))), generator)
        if snapshot := board.snapshot_in(b"round " + json.dumps(sent).encode()):
            changed = replace(honest, snapshots={**honest.snapshots, 1: snapshot})
            pace(changed)
            assert all("\x1b" not in str(finding) for finding in judge(changed))


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[" * 100_000, b"[NaN]", b" " * (1 << 23), b"cos\nsystem\n"], ids=len
)
def test_what_is_no_snapshot_is_ignored(data):
    assert board.snapshot_in(b"round " + data) is None


def test_packed_details_cannot_grow_without_bound():
    with pytest.raises(wire.UnreadableError):
        wire.unpack(Details, wire.pack([[], [], {}, {}, {}, [], ["x" * (1 << 24)]]))


@pytest.mark.parametrize("finding_id", FindingId)
def test_explain_knows_each_id_and_its_message(finding_id):
    for query in (str(finding_id), f"distcompat: {finding_id}: group default_pg has waited 60 s"):
        assert explain.of_query(query, explain.Stack("", {})).answers[0].id == finding_id


@pytest.mark.parametrize("kept", [(2, 4, 4), (4, 2, 2), (2, 3, 4)])
def test_the_latest_measure_counts_however_far_back_each_rank_tells(kept):
    ranks = job(3)
    for one, count in zip(ranks, kept, strict=True):
        for steps in (47, 64, 128, 140)[-count:]:
            value = 1.0 + (one.rank == 2 and steps > 64)
            one.measures[f"model/{steps}"] = Measure(3, steps, [value] * 3, {})
    (finding,) = judge(census(ranks))
    assert finding.ranks == [2] and "after 128 steps" in finding.lines[0]
