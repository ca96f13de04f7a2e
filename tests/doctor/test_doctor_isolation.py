"""The search for the rank, host or link at fault: simulated at scale, and on real ranks."""

import math
import shutil
import subprocess
import uuid

import pytest
from doctor_ranks import KIB, examine, found, status

from distcompat.doctor.checks import diagnosis
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.isolation import Isolation
from distcompat.doctor.sweep.orders import Reading
from distcompat.doctor.sweep.witnesses import Witness

one_stack = pytest.mark.stack_independent


def search(hosts, per_host, is_bad, is_slow):
    """``is_bad`` is given a group's ranks, and 1 means 100 ms. Returns the places and rounds."""
    nodes = [list(range(host * per_host, (host + 1) * per_host)) for host in range(hosts)]
    witness = Witness(table.CELLS[0], 1024, hosts * per_host, 0 if is_slow else 12, 0.1, is_slow)
    isolation = Isolation([witness], nodes, lambda: 1000)
    leader, readings = isolation.lead(), None
    try:
        while True:
            order, readings = leader.send(readings), {}
            assert len({rank for group in order for rank in group}) == sum(map(len, order))
            for group, (series,) in order.items():
                is_hit = is_bad(set(group))
                seconds = 0.001 + 0.099 * is_hit * is_slow
                wrong = [0] if is_hit and not is_slow else []
                reading = Reading(series.repeats, wrong, len(wrong), seconds, seconds, seconds)
                readings |= {rank: [reading] for rank in group}
    except StopIteration as end:
        return [(place.where, place.sides) for place in end.value], isolation.rounds


def across(group):
    return {rank // 4 for rank in group}


FAULTS = {
    "a rank": (lambda group: 6 in group, "rank", [[6]]),
    "a rank, when it sends": (lambda group: 6 in group and len(group) > 1, "rank", [[6]]),
    "two ranks": (lambda group: bool({1, 10} & group), "rank", [[1, 10]]),
    "a host": (lambda group: 1 in across(group), "host", [[4, 5, 6, 7]]),
    "a host's uplink": (lambda g: 1 in across(g) and len(across(g)) > 1, "host", [[4, 5, 6, 7]]),
    "a link in the ring": (lambda group: {4, 5} <= group, "link", [[4], [5]]),
    "a link off the ring": (lambda group: {2, 13} <= group, "link", [[2], [13]]),
    "the network": (lambda group: len(across(group)) > 1, "network", []),
    "the backend": (lambda group: True, "everywhere", []),
}


@one_stack
@pytest.mark.parametrize("is_slow", [False, True], ids=["wrong", "slow"])
@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_place_is_found_in_rounds_that_grow_as_the_logarithm(name, is_slow):
    is_bad, where, sides = FAULTS[name]
    for hosts in (4, 5, 256):
        places, rounds = search(hosts, 4, is_bad, is_slow)
        assert places == [(where, sides)]
        # A slow group gets a second round, to be sure.
        assert rounds <= (1 + is_slow) * (7 + 3 * math.log2(4 * hosts))


@one_stack
def test_a_link_between_two_hosts_is_not_taken_for_a_ranks():
    places, _ = search(4, 4, lambda group: {1, 2} <= across(group), False)
    assert places == [("link between hosts", [[4, 5, 6, 7], [8, 9, 10, 11]])]


@one_stack
def test_a_host_that_is_barely_slow_is_not_taken_for_one_of_its_ranks():
    def slowness(group):
        is_on_the_uplink = 1 in across(group) and len(across(group)) > 1
        return is_on_the_uplink * (0.2 if 5 in group else 0.16)

    assert search(4, 4, slowness, True)[0] == [("host", [[4, 5, 6, 7]])]


@one_stack
def test_nothing_is_blamed_without_evidence():
    assert search(4, 4, lambda group: False, True)[0] == []
    assert search(4, 4, lambda group: False, False)[0] == [("nowhere", [])]
    assert search(1, 2, lambda group: len(group) > 1, False)[0] == [("the only pair", [])]
    assert search(1, 2, lambda group: 1 in group, False)[0] == [("rank", [[1]])]


def test_a_rank_that_corrupts_what_it_sends_is_named():
    env = {"SEND_CORRUPT": "rank == 2 and len(members) > 1 and size > 100"}
    report, _ = examine(4, env=env, max_size=256, repeats=2)
    (finding,) = (one for one in report.findings if one.id.startswith("faulty-"))
    assert (finding.id, finding.severity) == ("faulty-rank", "error")
    assert finding.message.startswith("The fault is on rank 2 (on ")
    assert status(report, "isolation") == "failed"


@one_stack
def test_a_rank_that_is_slow_inside_the_call_is_named_and_timing_does_not_pass():
    env = {"LATE": "0.05 * (rank == 1 and method == 'broadcast')"}
    report, ranks = examine(3, env=env, max_size=28, repeats=1)
    (finding,) = found(report, "slow-rank")
    assert finding.message.startswith("The fault is on rank 1 (on ")
    assert "broadcast" in finding.message and not found(report, "wrong-values")

    for progress in ranks.values():
        progress.results[Stage.TIMING] = {"all_reduce": 50.0, "pause": 0.1}  # All wait alike.
    report.checks.clear()
    diagnosis.judge_ranks(report, ranks, False, ())
    assert status(report, "timing") == "failed"


@pytest.fixture
def three_hosts():
    """Network namespaces on a bridge, which has a namespace of its own."""
    switch, *hosts = names = [f"dc{uuid.uuid4().hex[:8]}" for _ in range(4)]

    def succeeds(command):
        return not subprocess.run(command.split(), capture_output=True, timeout=30).returncode

    if not (shutil.which("ip") and shutil.which("tc") and succeeds(f"ip netns add {switch}")):
        pytest.skip("needs ip, tc, and the right to make network namespaces")
    try:
        steps = [f"-n {switch} link add name hub up type bridge"]
        for index, host in enumerate(hosts):
            steps += [
                f"netns add {host}",
                f"-n {switch} link add port{index} type veth peer name wire netns {host}",
                f"-n {switch} link set port{index} master hub up",
                f"-n {host} addr add 10.9.0.{index + 1}/24 dev wire",
                f"-n {host} link set wire up",
                f"-n {host} link set lo up",
            ]
        throttle = f"tc -n {hosts[1]} qdisc add dev wire root tbf rate 2mbit burst 2kb latency 2s"
        if not all(map(succeeds, [*(f"ip {step}" for step in steps), throttle])):
            pytest.skip("needs a kernel with bridges and tbf")
        yield hosts
    finally:
        for name in names:
            succeeds(f"ip netns delete {name}")


@one_stack
@pytest.mark.slow
def test_a_host_with_a_throttled_uplink_is_named(three_hosts):
    places = [(host, three_hosts[host]) for host in (0, 1, 1, 2)]
    report, _ = examine(4, "gloo", places=places, max_size=16 * KIB, repeats=1)
    assert status(report, "collectives across nodes") == "passed"
    (finding,) = (one for one in report.findings if one.id.startswith(("slow-", "faulty-")))
    assert finding.id == "slow-host" and "on host node1 (ranks 1, 2)" in finding.message
