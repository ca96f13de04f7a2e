"""``distcompat explain --log``: the first failure among many ranks, and the watchdog's reports."""

import io
import json
import random
import tracemalloc

import pytest

from distcompat import explain
from distcompat.cli import explanation, main
from distcompat.doctor.pasted.text import chunks
from distcompat.explain import log

pytestmark = pytest.mark.stack_independent

STACK = explain.Stack("", {})
ROUTINE = "[W1 socket.cpp:1] [c10d] The hostname of the client socket cannot be retrieved. err=-3"
NOTICED = "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [192.0.2.1]:1"


def raised(rank, error, frame="step()"):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1', f"    {frame}", error]
    return [f"[rank{rank}]: {line}" for line in lines]


def timeout(rank, sequence=808, op="ALLREDUCE", sizes=(64, 64), group=0):
    return [
        f"[rank{rank}]:[E1 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={sequence}, OpType={op}, NumelIn={sizes[0]}, "
        f"NumelOut={sizes[1]}, Timeout(ms)=600000) ran for 600020 milliseconds before timing out.",
        f"[rank{rank}]:[E1 ProcessGroupNCCL.cpp:2] [PG ID {group} PG GUID {group} Rank {rank}] "
        f"Exception (either an error or timeout) detected by watchdog at work: {sequence}, last "
        f"enqueued NCCL work: {sequence + 2}, last completed NCCL work: {sequence - 1}.",
    ]


def summary(rank, local_rank, code):
    return [
        f"E1 api.py:1] failed (exitcode: {code}) local_rank: {local_rank} (pid: 77) of binary: py",
        "Traceback (most recent call last):",
        '  File "run.py", line 1, in launch_agent',
        "    raise ChildFailedError(",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "  rank      : 7 (local_rank: 3)",
        "  exitcode  : -9 (pid: 78)",
        "Root Cause (first observed failure):",
        f"  rank      : {rank} (local_rank: {local_rank})",
        f"  exitcode  : {code} (pid: 77)",
    ]


def read(lines):
    return explain.of_log(["\n".join(lines)], STACK)


def first(lines):
    found = read(lines).first_failure
    return found.id, found.rank, lines[found.line - 1]


def text(lines):
    return " ".join(explanation.as_text(read(lines), True).split())


@pytest.mark.parametrize(
    ("error", "id"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "device-out-of-memory"),
        ("KeyError: 'labels'", "other-error"),
        ("AssertionError", "other-error"),
        ("IndexError: map::at", "other-error"),
    ],
)
def test_the_first_failure_is_found_however_the_ranks_lines_are_mixed(error, id):
    generator = random.Random(0)
    for _ in range(20):
        ranks = [
            [ROUTINE, *raised(0, NOTICED, "work.wait()"), *raised(0, "ValueError: in clean-up")],
            timeout(1) + raised(1, "RuntimeError: CUDA error: unspecified launch failure"),
            raised(2, error),
        ]
        lines = []
        while ranks := [own for own in ranks if own]:
            lines.append(generator.choice(ranks).pop(0))
        assert first(lines + summary(0, 0, 1)) == (id, 2, f"[rank2]: {error}")


def test_a_rank_that_was_killed_is_named_by_its_global_rank():
    lines = [*raised(4, NOTICED), *summary(5, 1, -9)]
    assert first(lines) == ("rank-killed", 5, lines[4])


@pytest.mark.parametrize(("pid", "id"), [(41, "nccl-transport-failed"), (42, "rank-crashed")])
def test_a_crash_is_aftermath_only_in_the_process_where_nccl_had_failed(pid, id):
    failed = "gpu7:41:97 [2] NCCL WARN Failed to execute operation Connect from rank 2, retcode 3"
    assert first([failed, f"[gpu7:{pid} :0:{pid}] Caught signal 11 (Segmentation fault)"])[0] == id


def test_an_error_that_was_caught_and_logged_is_not_the_first_failure():
    caught = [line.removeprefix("[rank0]: ") for line in raised(0, "ImportError: no flash_attn")]
    ignored = ["Exception ignored in: <f>", *caught, "UserWarning: OSError: no cache"]
    for early in (caught, ignored):
        assert first([*early, *raised(3, "KeyError: 1")])[:2] == ("other-error", 3)
    retry = "a:1:1 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying"
    assert first([retry, *timeout(2)])[:2] == ("nccl-watchdog-timeout", 2)


@pytest.mark.parametrize(
    "mark",
    ["12: ", "[1,12]<stderr>:", "[12]<stderr>:", "[12] ", "x4c1s0b0n0 12: ", "(W rank=12 pid=7) "],
)
def test_each_launchers_mark_gives_the_rank(mark):
    assert first([ROUTINE, f"{mark}RuntimeError: CUDA error: invalid device ordinal"])[1] == 12


def test_nccls_device_number_is_no_rank():
    assert first(["[3] init.cc:9 NCCL WARN Duplicate GPU detected"])[1] is None


@pytest.mark.parametrize(
    "noticed",
    [
        [
            "terminate called after throwing an instance of 'gloo::IoException'",
            "  what():  [gloo/transport/tcp/pair.cc:1] Connection closed by peer [192.0.2.1]:1",
        ],
        [
            "DistBackendError: NCCL error in: x.cpp:1, unhandled system error",
            "ncclSystemError: System call failed.",
            "Last error:",
            "socketProgress: Connection closed by remote peer gpu8<1>",
        ],
    ],
    ids=["gloo", "nccl"],
)
def test_a_general_error_whose_reason_is_a_lost_peer_is_not_the_first_failure(noticed):
    lines = [f"[1]<stderr>:{line}" for line in noticed]
    assert read(lines).first_failure is None
    assert first([*lines, "[0]<stderr>:KeyError: 'labels'"])[:2] == ("other-error", 0)
    assert first(lines[:1])[1] == 1


def test_a_log_with_only_the_aftermath_says_so():
    lines = [ROUTINE, "[rank1]: step 9", *raised(0, NOTICED), *raised(2, NOTICED)]
    assert read(lines).first_failure is None
    assert "The first failure is not in this text" in text(lines)
    assert "Look at rank 1," in text(lines)
    assert read([ROUTINE]).first_failure is None


BEHIND = (
    "[rank2]:[E1 x.cpp:1] Received a dump signal due to a collective timeout from rank 0. "
    "Last enqueued NCCL work: 807, last completed NCCL work: 807."
)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (timeout(0) + timeout(3), "ranks 0, 3: call 808, ALLREDUCE of 64 elements, after 600 s."),
        (timeout(0) + timeout(3), "Never reported a time-out: ranks 1, 2. The log does not say"),
        (["world_size=6", *timeout(0), *timeout(1)], "Never reported a time-out: ranks 2-5."),
        (timeout(0, op="_ALLGATHER_BASE", sizes=(8, 32)), "Never reported a time-out: ranks 1-3."),
        (["nranks 2", *timeout(0), *timeout(1)], "All 2 ranks made this call"),
        ([*timeout(0), *timeout(1), BEHIND], "Never made the call: rank 2."),
        (timeout(0) + timeout(1, op="BROADCAST"), "Call 808 is not the same call"),
        (timeout(0) + timeout(1, sizes=(9, 9)), "Call 808 is not the same call"),
        (timeout(0) + timeout(1, 811), "The ranks are at different calls"),
        (timeout(0, 1), "the group's first call"),
        (timeout(0, group=3), "It is on a subgroup"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_watchdogs_reports_are_put_together(lines, words):
    assert words in text(lines)


def test_the_json_form(tmp_path, capsys):
    lines = ["WORLD_SIZE=4", *timeout(1), *timeout(0), BEHIND]
    (tmp_path / "log").write_text("\r\n".join(lines), encoding="utf-16")
    assert main(["explain", "--json", "--log", str(tmp_path / "log")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["first_failure"] == {
        "id": "nccl-watchdog-timeout",
        "rank": 1,
        "line": 2,
        "text": lines[1],
    }
    (call,) = found["watchdog"]["calls"]
    assert (call["sequence"], call["op"], call["ranks"]) == (808, "ALLREDUCE", [0, 1])
    assert found["watchdog"]["never_reported"] == [2, 3]
    assert found["watchdog"]["never_made_the_call"] == [2]


def test_a_quoted_line_has_no_escapes_and_no_tokens():
    output = text(raised(0, "OSError: \x1b]0;x\x07 https://me:p@zebra77@host Bearer zebra77"))
    assert "OSError" in output and "zebra" not in output and "\x1b" not in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_message_may_cross_any_chunk_and_follow_any_progress_bar(monkeypatch, encoding):
    monkeypatch.setattr("distcompat.explain.lines.CHUNK", 4096)
    for padding in range(8150, 8200):
        content = (
            "\r" + "x" * padding + "\x1b[31mDuplicate GPU\x1b[0m detected\n" + "y\n" * 3000
        ) + "RuntimeError: Socket Timeout"
        found = explain.of_log(chunks(io.BytesIO(content.encode(encoding)), 4096), STACK).answers
        assert [(one.id, one.line) for one in found] == [
            ("nccl-duplicate-gpu", 1),
            ("store-ranks-missing", 3002),
        ]


@pytest.mark.parametrize(
    "unit", ["x" * 99 + "\r", "\n".join([*timeout(1), "y" * 3000, ""])], ids=["one line", "errors"]
)
@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(monkeypatch, unit):
    monkeypatch.setattr("distcompat.explain.lines.CHUNK", 1 << 14)

    def peak(size):
        file = io.BytesIO((unit * (size // len(unit))).encode())
        tracemalloc.start()
        explain.of_log(chunks(file, 1 << 14), STACK)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1 << 10)  # The tables are built once.
    assert peak(2 << 20) < peak(1 << 19) + (1 << 19)


def test_repeated_words_are_all_counted_and_do_not_hide_a_later_traceback():
    noise = [f"[rank{step % 300}]: step {step}: map::at" for step in range(3000)]
    frames = ['[rank7]:   File "a.py", line 9, in all_reduce', "[rank7]:     work.wait()"]
    lines = ["backend=mpi", *noise, *frames, *noise[8:108], "[rank7]: IndexError: map::at"]
    sightings = log.read(["\n".join(lines)]).sightings.values()
    found = [one for one in sightings if one.match.subject.id == "mpi-missing-ops"]
    assert [(one.match.is_sure, one.line, one.count) for one in found] == [
        (False, 2, 3100),
        (True, len(lines), 1),
    ]
