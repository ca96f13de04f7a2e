"""What ``explain`` reads from many ranks together, in logs as terminals and launchers leave them.

The lines have the form of real ones: of torch 2.10 and 2.16, NCCL's source, Python and py-spy.
"""

import textwrap

import pytest
from snapshots import census, job

from distcompat import explain
from distcompat.cli import explanation
from distcompat.explain import lines as mending
from distcompat.watch.judge import judge

pytestmark = pytest.mark.stack_independent

TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 6000ms for "
TIMED_OUT += "recv operation to complete"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [192.0.2.1]:1"


def read(lines):
    return explain.of_log(["\n".join(lines)], explain.Stack("", {}))


def text(lines):
    return " ".join(explanation.as_text(read(lines), True).split())


def first(lines):
    found = read(lines).first_failure
    return found and (found.id, found.rank)


def sides(lines):
    return [(side.who, side.state) for one in read(lines).comparisons for side in one.sides]


def logged(rank, message):
    return f"[rank{rank}]:[E101 01:00:00.000000001 ProcessGroupNCCL.cpp:688] {message}"


def timeout(rank, sequence=4, op="BROADCAST", group="0(default_pg)", member=None):
    member = rank if member is None else member
    call = f"SeqNum={sequence}, OpType={op}, NumelIn=64, NumelOut=64, Timeout(ms)=600000"
    caught = f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL({call})"
    status = (
        f"[PG ID 1 PG GUID {group} Rank {member}]  failure detected by watchdog at work sequence "
        f"id: {sequence} PG status: last enqueued work: {sequence}, last completed work: 3"
    )
    lines = [logged(rank, f"{caught} ran for 600010 milliseconds before timing out.")]
    return [*lines, logged(rank, status)] if group else lines


def heard(rank, of, enqueued):
    label = f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
    return [
        logged(rank, f"{label} Observed flight recorder dump signal from another rank via Store."),
        logged(
            rank,
            f"{label} Received a dump signal due to a collective timeout from  rank {of} and we "
            f"will try our best. Last enqueued NCCL work: {enqueued}, last completed NCCL work: 3.",
        ),
    ]


def calls(lines):
    found = read(lines).timeouts.to_dict()
    return [(one["op"], one["elements_in"], one["ranks"]) for one in found["calls"]]


def at_the_edge(line, width):
    return [line[at : at + width] for at in range(0, len(line), width)]


def at_spaces(line, width):
    return textwrap.wrap(line, width, break_on_hyphens=False)


@pytest.mark.parametrize("wrap", [at_the_edge, at_spaces])
def test_wrapped_lines_are_read_whole_at_any_width(wrap):
    reports = [*timeout(1), *timeout(2), *timeout(3)]
    noticed = [f"[rank{rank}]: {CLOSED} and then some more words of gloo's" for rank in (0, 1)]
    for width in range(64, 220, 3):
        rows = [row for line in reports for row in wrap(line, width)]
        assert calls(rows) == [("BROADCAST", 64, [1, 2, 3])], width
        assert "Never reported a time-out: rank 0." in text(rows), width
        rows = [row for line in noticed for row in wrap(line, width)]
        assert [(one.id, one.ranks) for one in read(rows).answers] == [("gloo-peer-ended", (0, 1))]


def test_a_report_is_read_wherever_it_was_cut():
    (one,), (other,) = timeout(1, group=""), timeout(2, group="")
    for at in range(one.index("Watchdog"), len(one) - 1):
        wrapped = [one[:at], one[at:], other]
        written_into = [one[:at] + other, one[at:]]
        for lines in (wrapped, written_into):
            assert calls(lines) == [("BROADCAST", 64, [1, 2])], lines


def test_a_wrapped_line_may_cross_a_chunk(monkeypatch):
    monkeypatch.setattr(mending, "CHUNK", 1000)
    log = "\n".join(row for r in range(40) for row in at_the_edge(timeout(r)[0], 80))
    found = explain.of_log(at_the_edge(log, 1000), explain.Stack("", {}))
    assert [one["ranks"] for one in found.timeouts.to_dict()["calls"]] == [list(range(40))]


def test_lines_on_one_row_keep_their_ranks_and_its_number():
    found = read(["", f"[rank0]: {CLOSED}[rank1]: KeyError: 'labels'", "[rank2]: KeyError: 1"])
    assert (found.first_failure.rank, found.first_failure.line) == (1, 2)
    unmarked = [timeout(rank, group="")[0].partition(":")[2] for rank in (0, 2)]
    assert calls(["".join(unmarked)]) == [("BROADCAST", 64, [0, 2])]


@pytest.mark.parametrize("following", ["Segmentation fault (core dumped)", "job.sh: Aborted"])
def test_a_long_line_does_not_swallow_the_next(following):
    line = f"[rank1]: ValueError: {'a long message ' * 6}"
    assert first([line, following]) == ("other-error", 1)


def test_call_numbers_are_compared_only_within_a_group():
    apart = timeout(1, 200, group="19") + timeout(3, 50, "ALLREDUCE", group="12", member=1)
    assert "different groups, so their call numbers cannot be compared" in text(apart)
    same_number = timeout(0, 9, group="1") + timeout(2, 9, "ALLREDUCE", group="2", member=0)
    unnamed = timeout(1, 200, group="") + timeout(3, 50, group="", member=1)
    one_name = timeout(0, 200, group="5") + timeout(2, 50, group="5", member=0)
    counted_apart = timeout(0, 200) + timeout(1, 50, "SEND")
    for lines in (apart, same_number, unnamed, one_name, counted_apart):
        assert "at different calls" not in text(lines) and "not the same call" not in text(lines)
    together = timeout(2, 9, group="7", member=0) + timeout(3, 9, "REDUCE", group="7", member=1)
    assert "Call 9 is not the same call" in text(together + apart[:2])


def test_the_default_groups_count_says_nothing_of_a_subgroup():
    assert "Never made the call: rank 2." in text(timeout(0) + heard(2, of=0, enqueued=3))
    assert "Never made" not in text(timeout(0, group="1") + heard(2, of=0, enqueued=3))


def test_a_rank_that_only_heard_of_a_timeout_is_not_the_first_failure():
    lines = heard(0, of=2, enqueued=4) + timeout(3)
    assert first(lines) == ("nccl-watchdog-timeout", 2)
    assert "Timed out on rank 2, by the word of rank 0." in text(lines)
    assert "Never reported a time-out: rank 1." in text(lines)
    assert first(lines[:1]) is None


def test_the_ranks_that_a_barrier_missed_are_named():
    line = "[rank0]: RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 9 ms"
    assert read([line]).first_failure.named_ranks == (1, 3)
    assert "It names ranks 1, 3." in text([line])


def test_the_newest_watchdog_is_read():
    lines = [
        *(
            f"[rank{r}]:[E1 WorkNCCL.cpp:3] [TC][rank={r}][name=0] Operation timed out after 6 ms"
            for r in (0, 1)
        ),
        "[rank2]:[E1 x.cpp:1] [TC][rank=2][name=0] nccl hit async error on rank 2: remote process "
        "exited or there was a network error",
    ]
    assert first(lines) == ("nccl-watchdog-timeout", 0)
    assert "Never reported a time-out: rank 2." in text(lines)


def nccl(gpu, message, host="a"):
    return f"{host}:41{gpu}:9 [{gpu}] NCCL INFO {message}"


def call(gpu, op_count, name="AllReduce", count=8, comm=1, size=3, op=0, host="a"):
    buffers = f"sendbuff 0x{gpu}0 recvbuff 0x{gpu}0 count {count} datatype 7 op {op} root 0"
    tail = f"comm 0x{gpu}{comm} [nranks={size}] stream 0x5"
    return nccl(gpu, f"{name}: opCount {op_count:x} {buffers} {tail}", host)


def created(gpu, rank, size, origin, comm=1, host="a"):
    message = f"comm 0x{gpu}{comm} rank {rank} nranks {size} cudaDev {gpu} {origin} - Init COMPLETE"
    return nccl(gpu, message, host)


ODD_GATHER = [
    ("rank 2", "AllGather of 8 float32"),
    ("ranks 0, 1", "AllReduce SUM of 8 float32"),
]


def test_a_part_of_a_trace_is_aligned_by_nccls_count():
    lines = [call(0, 90, count=1), *(call(gpu, 91) for gpu in range(3)), call(0, 92), call(1, 92)]
    assert sides(lines) == []
    lines += [call(2, 92, "AllGather"), call(0, 93), call(1, 93, count=5)]
    assert sides(lines) == ODD_GATHER and first(lines) == ("nccl-trace-differs", 2)
    assert "first differ at opCount 5c" in text(lines)


def test_a_trace_whose_count_stays_zero_is_aligned_from_its_start():
    lines = [call(gpu, 0) for gpu in (0, 0, 1, 1, 2)] + [call(2, 0, "AllGather")]
    assert sides(lines) == []
    assert sides(["NCCL version 2.27.3", *lines]) == ODD_GATHER


def test_what_differs_in_a_healthy_trace_is_no_difference():
    start = ["NCCL version 2.27.3"]
    sends = [call(0, 1, "Send", size=2), call(1, 1, "Recv", size=2)]
    premul_sums = [call(gpu, 1, op=5 + gpu, size=2) for gpu in (0, 1)]
    pairs = [call(gpu, 1, count=gpu // 2, size=2) for gpu in range(4)]
    left_out = [call(0, 1, size=2), call(1, 7, count=1, size=2)]
    two_groups = [call(gpu, 1, count=c, comm=c, size=2) for gpu, c in ((0, 1), (0, 2), (1, 2))]
    for lines in (sends, premul_sums, pairs, left_out, two_groups):
        assert sides(start + lines) == [], lines


def test_a_trace_is_compared_within_each_communicator_across_hosts():
    places = [(0, "a"), (1, "a"), (0, "b"), (1, "b")]
    lines = []
    for rank, (gpu, host) in enumerate(places):
        split = f"parent 0x{gpu}1 splitCount 1 color {rank // 2} key 0"
        lines.append(created(gpu, rank, 4, "commId 0xabc", host=host))
        lines.append(created(gpu, rank % 2, 2, split, comm=2, host=host))
        lines.append(call(gpu, 0, count=rank // 2, comm=2, size=2, host=host))
    assert sides(lines) == []
    lines += [call(gpu, 1, count=4 + gpu, comm=2, size=2, host="b") for gpu in (0, 1)]
    assert [who for who, _ in sides(lines)] == ["rank 2", "rank 3"]
    assert first(lines) == ("nccl-trace-differs", None)


def test_a_ranks_own_error_comes_before_the_difference_that_it_caused():
    lines = [call(0, 9), call(1, 9), call(2, 9, "AllGather"), "[rank2]: KeyError: 'labels'"]
    assert first(lines) == ("other-error", 2)


MAIN = [("/job/train.py", 31, "<module>")]
C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
WAITING = [*MAIN, ("/job/train.py", 14, "step"), (C10D, 3252, "all_reduce")]
LOADING = [*MAIN, ("/job/train.py", 12, "load"), ("/env/lib/python3.11/queue.py", 7, "get")]
ODD_LOADER = [
    ("rank 2", "in get, at train.py:12 in load"),
    ("ranks 0, 1", "in all_reduce, at train.py:14 in step"),
]


def traceback(frames, error="KeyboardInterrupt"):
    rows = (
        [f'  File "{file}", line {line}, in {name}', "    f()", ""] for file, line, name in frames
    )
    return ["Traceback (most recent call last):", *(row for two in rows for row in two), error]


def faulthandler(frames, thread=1):
    return [
        "Thread 0x00007f01 (most recent call first):",
        '  File "/job/log.py", line 3 in flush',
        '  File "/env/lib/python3.11/threading.py", line 1002 in _bootstrap',
        "",
        f"Current thread 0x00007e{thread} (most recent call first):",
        *(f'  File "{file}", line {line} in {name}' for file, line, name in reversed(frames)),
    ]


def py_spy(frames, pid=7):
    rows = (f"    {name} ({file.split('/', 5)[-1]}:{line})" for file, line, name in frames[::-1])
    main = f'Thread {pid} (idle): "MainThread"'
    other = ['Thread 9 (idle): "Thread-1"', "    flush (log.py:3)"]
    return [f"Process {pid}: python train.py", "Python v3.11.7 (python)", "", main, *rows, *other]


def mixed(mark, *stacks):
    """The ranks take turns, line by line."""
    rows = [(at, rank, row) for rank, stack in enumerate(stacks) for at, row in enumerate(stack)]
    return [mark.format(rank) + row for _, rank, row in sorted(rows)]


@pytest.mark.parametrize("mark", ["[rank{}]: ", "{}: ", "[default{}]:", "[1,{}]<stderr>:"])
@pytest.mark.parametrize("form", [traceback, faulthandler, py_spy])
def test_stacks_are_grouped_with_the_odd_one_first(form, mark):
    lines = mixed(mark, *map(form, (WAITING, WAITING, LOADING)))
    assert sides(lines) == ODD_LOADER and first(lines) == ("stacks-differ", 2)
    lines = mixed(mark, *map(form, (WAITING, WAITING)))
    assert first(lines) == ("stacks-alike", None)


@pytest.mark.parametrize(
    ("stamp", "mark"),
    [
        ("10.0.0.{}: ", "[rank{}]: "),
        ("2025-03-01T10:00:00.{}Z ", "[rank{}]: "),
        ("2025-03-01T10:00:00.{}+01:00 stderr F ", "[default{}]:"),
    ],
)
def test_a_host_or_a_time_before_each_line_does_not_hide_the_stacks(stamp, mark):
    lines = mixed(mark, *map(traceback, (WAITING, WAITING, LOADING)))
    assert sides([stamp.format(at) + line for at, line in enumerate(lines)]) == ODD_LOADER


def test_ranks_whose_lines_ray_has_folded_are_not_called_silent():
    lines = [f"(Worker pid=7{rank}) {timeout(rank)[0]}" for rank in (3, 1)]
    assert read(lines).timeouts.to_dict()["never_reported"] == [0, 2]
    lines[1] += " [repeated 3x across cluster]"
    assert read(lines).timeouts.to_dict()["never_reported"] == []
    assert read(lines).ranks_without_error == [] and "RAY_DEDUP_LOGS=0" in text(lines)


def test_unmarked_dumps_are_named_by_a_heading_a_process_or_a_line():
    places = list(enumerate((WAITING, WAITING, LOADING)))
    headed = [row for r, at in places for row in (f"== rank {r} ==", *py_spy(at, 70 + r))]
    assert sides(headed) == ODD_LOADER
    assert sides([row for r, at in places for row in py_spy(at, 70 + r)])[0][0] == "process 72"
    dumps = [row for r, at in places for row in faulthandler(at, r)]
    assert sides(dumps)[0][0] == "the stack at line 21"
    assert sides([f"0: {row}" for row in dumps])[0][0] == "the stack at line 21"


def test_a_dump_into_which_another_process_wrote_is_left_out():
    garbled = faulthandler(WAITING, 2)
    garbled[-2] = '  File "/job/train.py"  File ", line 14'
    assert sides(faulthandler(WAITING) + garbled) == []


def test_of_two_ranks_the_one_outside_a_collective_is_the_odd_one():
    assert first(mixed("{}: ", faulthandler(WAITING), faulthandler(LOADING)))[1] == 1
    elsewhere = [("/job/train.py", 40, "<module>"), *WAITING[1:]]
    lines = mixed("{}: ", faulthandler(WAITING), faulthandler(elsewhere))
    assert first(lines) == ("stacks-differ", None)
    assert sides(lines)[1][1].endswith("train.py:14 in step, from train.py:40 in <module>")


def test_only_the_stacks_of_waiting_ranks_are_compared():
    stuck = mixed("[rank{}]: ", traceback(WAITING, TIMED_OUT), traceback(WAITING, TIMED_OUT))
    dumped = [f"[rank2]: {row}" for row in faulthandler(LOADING)]
    assert sides(stuck + dumped) == ODD_LOADER and first(stuck + dumped) == ("gloo-timeout", 0)
    failed = [f"[rank2]: {row}" for row in traceback(LOADING, "KeyError: 1")]
    assert sides(stuck + failed) == [] and first(stuck + failed) == ("other-error", 2)
    worker = py_spy([*LOADING[:2], ("torch/utils/data/_utils/worker.py", 1, "_worker_loop")], 8)
    assert sides(py_spy(WAITING) + worker) == []
    assert sides(mixed("", traceback(WAITING), traceback(LOADING))) == []
    chain = ["", "During handling of the above exception, another exception occurred:", ""]
    assert sides(traceback(WAITING) + chain + traceback(WAITING[:1] + WAITING)) == []
    assert sides(traceback(MAIN) + traceback(LOADING)) == []
    noticed = mixed("[rank{}]: ", traceback(WAITING, CLOSED), traceback(LOADING, CLOSED))
    assert first(noticed) is None


LATE = [
    "distcompat: late-rank: group default_pg has waited 60 s for rank 2.",
    "  rank 2 (a):     at train.py:12 in load, handling OSError: Too many open files",
    "  ranks 0, 1 (a): waiting in barrier, at train.py:14 in step",
]


@pytest.mark.parametrize("mark", ["", "0: ", "[default1]:"])
def test_a_finding_comes_first_and_is_about_the_rank_that_it_names(mark):
    lines = timeout(0) + [mark + line for line in LATE] + timeout(1)
    assert first(lines) == ("late-rank", 2)
    assert text(lines).startswith("The watch's finding on line 3 late-rank: group default_pg")
    assert "ranks 0, 1 (a): waiting in barrier" in text(lines)


def test_a_finding_that_the_job_outlived_is_not_its_failure():
    assert first([*LATE, "distcompat: rank 2 has arrived.", *timeout(1)])[1] == 1
    slow = "distcompat: slow-rank: group default_pg has waited for rank 2 for 9.0 s of the last 20"
    assert first([slow, "[rank1]: KeyError: 1"]) == ("other-error", 1)


def test_a_ranks_own_error_comes_before_the_finding_that_it_has_ended():
    ended = "distcompat: ended-rank: group default_pg waits for rank 2, which will never come."
    assert first([ended, *timeout(0)]) == ("ended-rank", 2)
    failed = "[rank2]: torch.OutOfMemoryError: CUDA out of memory."
    assert first([ended, failed]) == ("device-out-of-memory", 2)


def test_the_watchs_own_words_are_read():
    ranks = job(3)
    for rank in ranks:
        rank.call("barrier" if rank.rank == 1 else "all_reduce").waits(7)
    (finding,) = judge(census(ranks))
    lines = [f"[rank0]: {CLOSED}", *f"distcompat: {finding}".splitlines()]
    assert first(lines) == ("calls-differ", 1)
    assert [one.ranks for one in read(lines).findings] == [finding.ranks]
