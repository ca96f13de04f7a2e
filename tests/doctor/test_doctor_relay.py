"""The socket by which the ranks' doctors reach rank 0's, on loopback."""

import contextlib
import copy
import json
import socket
import time

import pytest
from nested import places_in
from ranks import free_port

from distcompat.doctor.checks import diagnosis
from distcompat.doctor.report import render
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.run import addresses, messages
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.relay import MALFORMED, RelayServer
from distcompat.doctor.run.stages import Stage

pytestmark = pytest.mark.stack_independent

HELLO = {"kind": "hello", "job": "job", "rank": 1, "host": "b", "node": [1]}
HELLO |= {"versions": {"torch": "2.13.0"}, "variables": {"NCCL_ALGO": "Ring"}}


def serving(address, port):
    return contextlib.closing(RelayServer(address, port, "job", 2, time.monotonic() + 60))


def is_listening(address, port):
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0


@pytest.mark.parametrize(
    ("master", "open_", "closed"),
    [
        ("127.0.0.2", "127.0.0.2", "127.0.0.1"),
        ("localhost", "127.0.0.1", "127.0.0.2"),
        ("0.0.0.0", "127.0.0.1", "127.0.0.2"),
    ],
)
def test_it_listens_only_on_the_jobs_address(master, open_, closed):
    port = free_port()
    with serving(master, port):
        assert is_listening(open_, port + 1) and not is_listening(closed, port + 1)


def test_where_rank_0s_name_means_another_address_to_the_others_it_follows_the_store(monkeypatch):
    port = free_port()
    monkeypatch.setattr(addresses, "named", lambda name: ["127.0.1.1"])  # As Debian's hosts file.
    with serving("node0", port) as server, socket.create_server(("127.0.0.3", port)):
        list(server.news(0))
        assert not is_listening("127.0.0.3", port + 1)
        with socket.create_connection(("127.0.0.3", port)):
            end = time.monotonic() + 10
            while not is_listening("127.0.0.3", port + 1):
                assert time.monotonic() < end
                list(server.news(0.1))
        assert not is_listening("127.0.0.1", port + 1)


def test_a_malformed_line_is_dropped_and_the_next_still_counts():
    bad = [b"\xff{", b"[]", b"[" * 9999, b'{"kind": "began"}', b'{"kind": 1}', b"x" * (3 << 20)]
    good = {"kind": "began", "stage": "probe"}
    port, events = free_port(), []
    with serving("127.0.0.1", port) as server, contextlib.ExitStack() as stack:
        stranger, stalled, rank = (
            stack.enter_context(socket.create_connection(("127.0.0.1", port + 1))) for _ in range(3)
        )
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        stalled.sendall(b'{"kind": "hel')
        unsent = b"\n".join([json.dumps(HELLO).encode(), *bad, json.dumps(good).encode(), b""])
        rank.setblocking(False)
        end = time.monotonic() + 30
        while (1, good) not in events:
            assert time.monotonic() < end
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[rank.send(unsent) :]
            events += server.news(0.01)
    assert events == [(1, HELLO), *[(1, MALFORMED)] * len(bad), (1, good)]


def test_a_second_process_with_a_rank_is_named_and_waits_for_the_verdict():
    port, events = free_port(), []
    with serving("127.0.0.1", port) as server, contextlib.ExitStack() as stack:
        for count, host in enumerate("bc", 1):
            rank = stack.enter_context(socket.create_connection(("127.0.0.1", port + 1), 30))
            hello = HELLO | {"host": host, "pid": 7}
            rank.sendall(json.dumps(hello).encode() + b'\n{"kind": "finished"}\n')
            end = time.monotonic() + 30
            while len(server.claims.get(1, ())) < count:
                assert time.monotonic() < end
                events += server.news(0.01)
        server.tell_all({"kind": "verdict", "code": 1})
        with rank.makefile() as lines:
            assert [json.loads(next(lines))["kind"] for _ in range(2)] == ["welcome", "verdict"]
    assert [event["kind"] for _, event in events] == ["hello", "finished"]
    (finding,) = diagnosis.rivals(server.claims)
    assert finding.message == "Two processes claim rank 1: process 7 on b and process 7 on c."


@pytest.mark.parametrize("is_on_another_host", [False, True])
def test_two_processes_that_are_both_rank_0_find_each_other(monkeypatch, is_on_another_host):
    port = free_port()
    with serving("127.0.0.1", port) as first:
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        if is_on_another_host:  # MASTER_ADDR is none of its addresses.
            monkeypatch.setattr(addresses, "named", lambda name: [])
        with serving("127.0.0.1", port) as second:
            end = time.monotonic() + 30
            while not (first.has_rivals and second.has_rivals):
                assert time.monotonic() < end
                assert [*first.news(0.01), *second.news(0.01)] == []
    assert first.claims[0] == second.claims[0][::-1] and first.claims[0][1].host == "second"


RESULTS = {
    Stage.IMPORT: {},
    Stage.DEVICE: {"backend": "gloo", "device": "cpu", "spare": False, "has_store": True},
    Stage.RENDEZVOUS: {"ranks": 2, "nodes": 2, "host": "b"},
    Stage.WITHIN: {"wrong": ""},
    Stage.ACROSS: {"wrong": ""},
    Stage.SWEEP: {"skipped": "not here"},
    Stage.ISOLATION: {"skipped": "not here"},
    Stage.PROBE: {},
    Stage.FSDP2: {"error": 1e-7, "skipped": ""},
    Stage.TIMING: {"all_reduce": 1.0, "pause": 0.1, "permute": 1.0, "skipped": ""},
}
SOUND = [
    HELLO,
    *({"kind": "ended", "stage": stage, "data": data} for stage, data in RESULTS.items()),
    {"kind": "began", "stage": "timing", "attempt": 0},
    {"kind": "traceback", "text": "  File x", "doing": "a call"},
    {"kind": "exited", "how": "left", "output": "", "crashed": True, "calls": [[*"abcd", 4]]},
    {"kind": "failed", "error": "no", "details": ""},
]


@pytest.mark.parametrize("value", [None, -1, 10**400, float("nan"), "", "x", True, [], [[]], {}])
def test_no_field_of_a_ranks_message_can_cost_the_report(value):
    for index in range(len(list(places_in(SOUND)))):
        damaged = copy.deepcopy(SOUND)
        holder, key = list(places_in(damaged))[index]
        holder[key] = value
        ranks = {0: Progress(), 1: Progress()}
        for event in [*SOUND[:-4], {"kind": "finished"}]:
            ranks[0].apply(event)
        for event in damaged:
            ranks[1].apply(messages.read(json.dumps(event).encode(), False) or MALFORMED)
        report = DoctorReport("a test")
        report.add(*diagnosis.differences(ranks))
        diagnosis.judge_ranks(report, ranks, False, ())
        text = render.Text(colour=False, is_verbose=True).of_a_report(report)
        assert all(stage in text for stage in Stage)
        assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["checks"]
