"""The tests' own ranks: a test whose body runs on them must be able to fail, and say why."""

import importlib
import os
import re
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, on_ranks, on_shared_ranks

pytestmark = pytest.mark.stack_independent


@on_ranks("size")
def wrong_on_the_last_rank(rank, size):
    values = torch.tensor([7, rank // (size - 1)])
    assert values.tolist() == [7, 0]


def test_a_failed_assert_shows_the_rank_and_the_values():
    with pytest.raises(pytest.fail.Exception) as failure:
        wrong_on_the_last_rank(size=3)
    assert str(failure.value).startswith("rank 2 of 3 failed:")
    assert "assert [7, 1] == [7, 0]" in str(failure.value)


@on_ranks(2)
def exits(rank):
    if rank == 1:
        os._exit(0)


def test_a_rank_that_exits_has_not_passed():
    with pytest.raises(pytest.fail.Exception, match=r"rank 1 of 2 .*\nit died with exit code 0"):
        exits()


@on_ranks(1, deadline=0.2)
def hangs(rank):
    threading.Event().wait()


def test_a_rank_that_hangs_fails_at_the_deadline():
    with pytest.raises(AssertionError, match=r"ranks \[0\] did not finish in 0.2 s"):
        hangs()


def test_a_body_without_a_rank_is_refused():
    with pytest.raises(TypeError, match="must be rank"):
        on_ranks(2)(lambda tmp_path: None)


@on_shared_ranks(2)
def leaves_its_pid(rank, folder, fails=False):
    assert not (fails and rank == 1)
    dist.barrier()
    (folder / str(os.getpid())).touch()


def test_shared_ranks_are_reused_until_a_test_fails_on_them(tmp_path):
    for _ in range(2):
        leaves_its_pid(folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(pytest.fail.Exception, match="rank 1 of 2 failed"):
        leaves_its_pid(folder=tmp_path, fails=True)
    leaves_its_pid(folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def test_the_contributors_example_passes(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "contributing.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "contributors_example.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("contributors_example").test_avg_gives_the_mean(dtype=torch.int16)
