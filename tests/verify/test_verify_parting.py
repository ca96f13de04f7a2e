"""Settling the last checks at exit, whoever leaves first and whatever the store does."""

import json
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, SUPPORT, free_port, run, run_script

import distcompat

pytestmark = pytest.mark.stack_independent

# Each way to end is a job of its own, forked from one interpreter, as importing torch is slow.
JOBS = """
import atexit, json, multiprocessing, os, sys, time
import injected, ranks, torch, torch.distributed as dist
import distcompat, distcompat.groups.setup

def job(rank, how, port):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_PORT": str(port)}
    os.dup2(os.open(f"{how}.{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    global unflushed
    unflushed = open(f"{how}.{rank}.txt", "w")
    atexit.register(unflushed.write, "kept")
    injected.start(rank, every=100)
    group = dist.new_group([1, 2]) if how == "host first" else None
    if how == "destroys at exit":
        atexit.register(dist.destroy_process_group)
    if how == "host first" and rank == 0:
        return
    dist.all_reduce(torch.ones(3), group=group)
    if how != "right":
        injected.arm(injected.after(injected.halve))
    dist.all_reduce(torch.ones(5000), group=group)
    if how == "host first":
        time.sleep(1)
    if how == "one destroys" and rank == 1:
        dist.destroy_process_group()
    if how == "one crashes" and rank == 1:
        raise KeyError

def start(*arguments):
    if arguments[1] == "forked":
        process = multiprocessing.get_context("fork").Process(target=job, args=arguments)
        process.start()
        return process.pid
    if pid := os.fork():
        return pid
    job(*arguments)
    sys.exit()

codes = {}
for port, how in enumerate(sys.argv[1:], int(os.environ["MASTER_PORT"])):
    pids = [start(rank, how, port) for rank in range(3)]
    codes[how] = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
print(json.dumps(codes), flush=True)
os._exit(0)
"""
CODES = {
    "right": [0, 0, 0],
    "just ends": [1, 1, 1],
    "forked": [1, 1, 1],
    "destroys at exit": [1, 1, 1],
    "one destroys": [1, 1, 1],
    "host first": [0, 1, 1],
    "one crashes": [0, 1, 0],
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_job_that_ends_with_a_wrong_call_fails_and_loses_nothing(tmp_path):
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(SUPPORT)])}
    ((_, output),) = run_script(["-c", JOBS, *CODES], 1, 240, env, cwd=tmp_path)
    assert json.loads(output.splitlines()[-1]) == CODES, output
    for how, codes in CODES.items():
        for rank, code in enumerate(codes):
            log = (tmp_path / f"{how}.{rank}.log").read_text()
            if how == "one crashes":
                assert ("the last calls are not verified" in log) == (rank != 1), log
            else:
                assert ("0.5 times the right result" in log) == bool(code), log
                assert "not verified" not in log and "TCPStore" not in log, log
            if how != "forked":  # There, multiprocessing itself flushes no file.
                assert (tmp_path / f"{how}.{rank}.txt").read_text() == "kept"


def with_a_frozen_store(rank, port):
    from distcompat.groups import parting

    parting._FOR_AN_ANSWER = 0.5
    distcompat.install(verify=100)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    host, pair = int(store.get("host")), dist.new_group()
    dist.all_reduce(torch.ones(1), group=pair)
    dist.all_reduce(torch.ones(1))
    os.kill(host, signal.SIGSTOP)
    dist.barrier()
    dist.destroy_process_group(pair)
    dist.destroy_process_group()
    return dist.is_initialized(), distcompat.report().warnings


def hosting(rank, port):
    if rank < 2:
        return with_a_frozen_store(rank, port)
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    store.set("host", str(os.getpid()))
    return signal.pause()


def test_a_frozen_store_does_not_hang_destroy_process_group():
    for is_initialized, (warning,) in run(hosting, 3, free_port(), lost=[2])[:2]:
        assert not is_initialized and "the store did not answer" in warning
