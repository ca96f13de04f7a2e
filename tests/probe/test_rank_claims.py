"""Two processes with one rank are named, and a job that reuses or shares a store is left alone."""

import contextlib
import gc
import os
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import captured_log, init, run

from distcompat.probe import rank_claims
from distcompat.probe.rank_claims import RankClaims


def claim_a_rank(process, ranks, backend, folder):
    rank_claims._FIRST_LOOK = 0.05
    log = captured_log()

    def publish():
        while not any("Two processes" in message for _, message in log):
            threading.Event().wait(0.02)
        Path(folder, f"partial-{process}").write_text(log[-1][1])
        Path(folder, f"partial-{process}").rename(Path(folder, f"{os.getpid()}.txt"))

    threading.Thread(target=publish, daemon=True).start()
    os.environ["RANK"] = str(ranks[process])
    # A backend that connects only at its first call, as NCCL does.
    dist.Backend.register_backend(
        "lazy", lambda store, rank, size, timeout: dist.ProcessGroup(rank, size), devices=["cpu"]
    )
    with contextlib.suppress(Exception):
        init(backend)


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", (0, 0)), ("lazy", (0, 1, 1))])
def test_both_processes_say_so_while_the_init_waits(tmp_path, backend, ranks):
    def said():
        return {path.stem: path.read_text() for path in tmp_path.glob("*.txt")}

    run(claim_a_rank, len(ranks), ranks, backend, tmp_path, until=lambda: len(said()) == 2)
    for text in said().values():
        assert f"Two processes claim rank {ranks[-1]} of {len(ranks)}" in text
        assert all(f"process {pid} on " in text for pid in said())


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def whole_init(claims, store, rank=1):
    with claims.claiming(store, rank, 2):
        pass
    with claims.checking_in():
        pass


def failing_init(claims, store, meanwhile):
    """A claim is always looked at as its init fails, so this needs no waiting."""
    with pytest.raises(TimeoutError), claims.claiming(store, 1, 2):
        meanwhile()
        raise TimeoutError


@pytest.mark.parametrize("other", ["a rival", "another prefix", "a restart", "a later init"])
def test_only_a_process_of_the_same_job_and_init_is_a_rival(store, monkeypatch, other):
    def meanwhile():
        theirs = RankClaims(said.append)
        if other == "a restart":
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        if other == "a later init":
            whole_init(theirs, dist.PrefixStore("a", store), rank=0)
        whole_init(theirs, dist.PrefixStore("b" if other == "another prefix" else "a", store))

    said = []
    monkeypatch.setattr(rank_claims, "_PATIENCE", 60)
    failing_init(RankClaims(said.append), dist.PrefixStore("a", store), meanwhile)
    assert [text[:26] for text in said] == ["Two processes claim rank 1"] * (other == "a rival")


@pytest.mark.stack_independent
def test_a_claim_left_in_the_store_is_mentioned_only_if_the_init_fails(store, monkeypatch):
    said = []
    monkeypatch.setattr(rank_claims, "_PATIENCE", 60)
    for _ in range(2):  # As after a change of members, for which torchrun counts no restart.
        whole_init(RankClaims(said.append), store)
    assert said == []
    failing_init(RankClaims(said.append), store, int)
    assert len(said) == 1 and "If that is still running" in said[0]
    assert "distcompat-claim" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.stack_independent
def test_the_claim_of_a_process_that_has_ended_is_not_mentioned(store, monkeypatch):
    said = []
    monkeypatch.setattr(rank_claims, "_PATIENCE", 60)
    with monkeypatch.context() as earlier:
        earlier.setattr(os, "getpid", lambda: 1 << 30)  # Above any that Linux gives.
        whole_init(RankClaims(said.append), store)
    failing_init(RankClaims(said.append), store, int)
    assert said == []


@pytest.mark.parametrize("kind", ["file", "hash", "none"])
def test_other_stores_let_the_init_through_and_a_file_is_still_removed(tmp_path, kind):
    stores = {"file": lambda: dist.FileStore(str(tmp_path / "store"), 1), "hash": dist.HashStore}
    said, store = [], stores.get(kind, lambda: None)()
    claims = RankClaims(said.append)
    whole_init(claims, store)
    failing_init(claims, store, int)
    del store
    gc.collect()
    assert said == [] and list(tmp_path.iterdir()) == []


def test_a_process_that_can_start_no_thread_still_inits(store, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    said = []
    whole_init(RankClaims(said.append), store)
    assert said == [] and store.num_keys() == 0
