"""How the watch starts and ends, with rank 0 holding the store, and with no store."""

import gc
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import ranks
import torch
import torch.distributed as dist
import watched
from watched import QUICK

import distcompat
from distcompat.environment import saved_report
from distcompat.environment.settings import read_settings

slow = pytest.mark.slow

START = """
import distcompat.auto, os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
"""


def script(tmp_path, body, size=2, **env):
    (tmp_path / "job.py").write_text(START + body)
    return ranks.run_script(["job.py"], size, env={"DISTCOMPAT_PROBE": "0", **env}, cwd=tmp_path)


def without_torchs_lines(output):
    """gloo announces its connections, and torch may fail to look up the loopback's name."""
    noise = ("[Gloo]", "hostname of the client socket", "Address family not supported")
    return [line for line in output.splitlines() if not any(text in line for text in noise)]


@slow
@pytest.mark.parametrize(
    ("first", "ending"),
    [(0, ""), (1, ""), (0, "dist.destroy_process_group()"), (0, "os._exit(0)")],
)
def test_a_healthy_job_prints_nothing_whichever_rank_ends_first(tmp_path, ending, first):
    body = f"time.sleep(0.6 if rank == {first} else 1.6)\n{ending}"
    for code, output in script(tmp_path, body):
        assert (code, without_torchs_lines(output)) == (0, [])


@slow
def test_rank_0s_exception_outlives_its_store(tmp_path):
    body = "if rank == 0: raise KeyError('shard')\ntime.sleep(1)\ndist.barrier()"
    (_, first), (_, second), (_, third) = script(tmp_path, body, 3)
    assert (first + second + third).count("distcompat: ended-rank") == 1
    assert "has raised, with KeyError: 'shard' (at job.py:6 in <module>)" in first + second + third


@slow
def test_rank_0_stops_and_its_store_with_it(tmp_path):
    body = """
import logging, threading
pids = [None] * 3
dist.all_gather_object(pids, os.getpid())
time.sleep(1)
if rank == 0: os.kill(os.getpid(), signal.SIGSTOP)
def resume():
    while not distcompat.report().findings: time.sleep(0.1)
    time.sleep(3.5)
    os.kill(pids[0], signal.SIGCONT)
if rank == 1: threading.Thread(target=resume).start()
dist.barrier()
"""
    (_, _), (code, second), (_, third) = script(tmp_path, body, 3, DISTCOMPAT_STALL="2")
    assert code == 0 and "silent-rank" not in third
    assert watched.side(second, "rank 0").startswith("is stopped, by a signal or a debugger; last")
    assert "stalled-rank: rank 2 has waited" in third and "job.py:17 in <module>" in third


@slow
def test_rank_0_is_not_blamed_while_its_store_waits_for_a_rank(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import logging, os, time
if os.environ["RANK"] == "2":
    while not os.path.exists("found"): time.sleep(0.1)
class Found(logging.Handler):
    def emit(self, record): print(record.getMessage(), file=open("found", "a"))
logging.getLogger("distcompat").addHandler(Found())
"""
        + START
    )
    ranks.run_script(["job.py"], 3, env=QUICK | {"DISTCOMPAT_STALL": "4"}, cwd=tmp_path)
    assert "for rank 2, with no answer" in (tmp_path / "found").read_text().splitlines()[0]


@slow
def test_when_gloo_aborts_the_log_has_each_ranks_call_and_line(tmp_path):
    body = (
        "if rank:\n  dist.all_reduce(torch.ones(4094))\nelse:\n  dist.all_reduce(torch.ones(4096))"
    )
    (_, first), (code, second) = script(tmp_path, body)
    assert code == -6
    assert "all_reduce SUM of 4094 float32, at job.py:7 in <module>" in second
    assert "all_reduce SUM of 4096 float32" in first and "job.py:9 in <module>" in first


@slow
def test_abort_ends_every_rank_and_leaves_a_report(tmp_path):
    body = "os.chdir('/')\ntime.sleep(600) if rank == 2 else dist.recv(torch.ones(1), 1 - rank)"
    env = {"DISTCOMPAT_WATCH": "abort", "DISTCOMPAT_REPORT": "out.json", "SLURM_JOB_ID": "77"}
    outcomes = script(tmp_path, body, 3, DISTCOMPAT_STALL="3", **env)
    assert [code for code, _ in outcomes] == [1, 1, 1]
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["findings"][-1]["id"], report["findings"][-1]["ranks"]) == ("deadlock", [0, 1])
    assert report["job"]["id"] == "77" and report["job"]["hosts"] and report["job"]["time"]
    assert sorted(os.listdir(tmp_path)) == ["job.py", "out.json"]


@slow
@pytest.mark.parametrize("watch", ["1", "0"])
def test_the_report_of_a_healthy_job_is_written_at_exit(tmp_path, watch):
    body = "dist.destroy_process_group()"
    script(tmp_path, body, DISTCOMPAT_REPORT="out.json", DISTCOMPAT_WATCH=watch)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["schema"] == saved_report.SCHEMA and report["findings"] == []
    assert report["capabilities"] and len(report["job"]["hosts"]) == 1


def a_report_that_cannot_be_written(rank):
    ranks.init()
    dist.destroy_process_group()
    return distcompat.report().warnings


def test_a_report_that_cannot_be_written_is_a_warning(tmp_path):
    env = {"DISTCOMPAT_REPORT": str(tmp_path), "DISTCOMPAT_PROBE": "0"}
    ((warning,),) = ranks.run(a_report_that_cannot_be_written, 1, env=env)
    assert "DISTCOMPAT_REPORT could not be written" in warning and tmp_path.is_dir()


def own_threads():
    return [thread.name for thread in threading.enumerate() if "distcompat" in thread.name]


def again_and_again(rank):
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    watchs_keys = []
    for attempt in range(4):
        ranks.init(store=store, rank=rank, world_size=2)
        for _ in range(attempt + 1):
            dist.all_reduce(torch.ones(attempt + 1))
        if (child := os.fork()) == 0:
            os._exit(len(own_threads()) + bool(distcompat.report().findings))
        assert os.waitpid(child, 0)[1] == 0
        distcompat.check()
        dist.destroy_process_group()
        assert own_threads() == []
        if hasattr(store, "list_keys"):
            watchs_keys.append(sum("watch" in key for key in store.list_keys()))
        store.add(f"left {attempt}", 1)
        while store.add(f"left {attempt}", 0) < 2:
            time.sleep(0.01)
        for key in store.list_keys() if hasattr(store, "list_keys") else ():
            if "distcompat" not in key and "left" not in key:
                store.delete_key(key)  # gloo would read its peer's earlier address.
        store.add(f"left {attempt}", 1)
        while store.add(f"left {attempt}", 0) < 4:
            time.sleep(0.01)
    assert len(set(watchs_keys)) == 1


@ranks.needs_torch(2, 10)
def test_inits_on_one_store_leave_no_thread_and_no_more_keys():
    assert watched.run(again_and_again, 2, env={"DISTCOMPAT_PROBE": "0"}) == []


def on_a_file(rank, path):
    ranks.init(init_method=f"file://{path}", rank=rank, world_size=2)
    dist.barrier() if rank else time.sleep(600)


@slow
def test_a_file_store_serves_too(tmp_path):
    messages = watched.run(on_a_file, 2, tmp_path / "store", until="late-rank", env=QUICK)
    assert "for rank 0." in watched.only(messages, "late-rank")


def done_with_a_file(rank, path):
    gc.disable()
    ranks.init(init_method=f"file://{path}", rank=rank, world_size=2)
    dist.barrier()
    distcompat.check()
    dist.destroy_process_group()


def test_a_file_store_still_removes_its_file(tmp_path):
    ranks.run(done_with_a_file, 2, tmp_path / "store", env={"DISTCOMPAT_PROBE": "0"})
    assert not (tmp_path / "store").exists()


def with_no_store(rank):
    from distcompat.c10d import stores

    def refuse(store, size):
        raise stores.StoreGoneError("this job has no store")

    stores.address_of = refuse
    log = ranks.captured_log()
    ranks.init()
    distcompat.check()
    assert sum("the watch cannot compare" in text for _, text in log) == (rank == 0)
    dist.barrier() if rank else time.sleep(600)


@slow
def test_with_no_store_a_stalled_rank_prints_its_own_call_and_stack():
    messages = watched.run(with_no_store, 2, until="stalled-rank", env=QUICK)
    (found,) = (one for one in messages if one.startswith("stalled-rank"))
    assert "because this job has no store" in found
    assert found.count(watched.line_of(with_no_store, "barrier")) == 2


def a_watch_that_breaks(rank):
    from distcompat.watch import recorder

    ranks.init()
    if rank:
        recorder.describe = lambda *_: 1 / 0
    for size in range(1, 4):
        dist.all_reduce(value := torch.ones(size))
        time.sleep(0.2)
    dist.destroy_process_group()
    assert value.tolist() == [2.0] * 3


def test_a_watch_that_breaks_says_so_once_and_the_job_goes_on():
    (message,) = watched.run(a_watch_that_breaks, 2, env={"DISTCOMPAT_PROBE": "0"})
    assert message.startswith("the watch has failed, and it has stopped on rank 1 (ZeroDivision")


def switched_off(rank):
    ranks.init()
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MIN if rank else dist.ReduceOp.MAX)
    distcompat.check()
    assert own_threads() == []


def test_the_switch_turns_it_off():
    env = {"DISTCOMPAT_WATCH": "0", "DISTCOMPAT_PROBE": "0"}
    assert watched.run(switched_off, 2, env=env) == []


@pytest.mark.parametrize("setting", ["WATCH=loud", "STALL=0", "STALL=nan", "STALL=soon"])
def test_a_bad_setting_is_refused(setting):
    name, value = f"DISTCOMPAT_{setting}".split("=")
    with pytest.raises(distcompat.SettingsError, match=f"{name}='{value}' is not valid"):
        read_settings({name: value})


LOOKING_ALL_THE_TIME = """
import gc, sys, threading, time
from distcompat.watch import stacks

def look():
    for _ in range(300):
        stacks.Threads().stack(threading.main_thread().ident)

def wide(depth):
    a = b = c = d = e = f = g = h = [depth]
    return narrow(depth - 1) if depth else time.sleep(0)

def narrow(depth):
    return (wide if depth % 3 else narrow)(depth - 1) if depth else time.sleep(0)

# Any finalizer may let another thread run during a collection.
gc.callbacks.append(lambda *_: threading.current_thread() is thread and time.sleep(1e-4))
thread = threading.Thread(target=look)
gc.set_threshold(1)
thread.start()
while thread.is_alive():
    assert gc.isenabled()
    for depth in range(12):
        narrow(depth)
"""


@slow
def test_looking_at_a_running_thread_cannot_crash_it():
    subprocess.run([sys.executable, "-c", LOOKING_ALL_THE_TIME], check=True, timeout=200)


READING_BESIDE_A_BUSY_THREAD = """
import sys, threading, torch.distributed as dist
from distcompat.c10d.stores import Connection
from distcompat.watch.board import Board, Notice

board = Board(Connection(dist.HashStore(), lambda: None), "test")
board.lay_out(1)
board.notice()
board.replace_notice(Notice())
thread = threading.Thread(target=lambda: [board.notice() for _ in range(20_000)])
sys.setswitchinterval(1e-5)
thread.start()
while thread.is_alive():
    [bytes(size) for size in range(2, 64)]
"""


@pytest.mark.stacks("2.1")
@pytest.mark.skipif(ranks.TORCH >= (2, 6), reason="only old releases allocate without the GIL")
def test_reading_the_store_beside_a_busy_thread_cannot_crash():
    subprocess.run([sys.executable, "-c", READING_BESIDE_A_BUSY_THREAD], check=True, timeout=200)
