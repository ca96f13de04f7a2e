"""Every collective of this torch is wrapped, or listed as left alone."""

import pytest
import ranks
import torch
import torch.distributed as dist

import distcompat
from distcompat.intercept import coverage

pytestmark = pytest.mark.stacks("all")


def test_this_torch_has_no_collective_that_is_unknown():
    import torch.distributed._functional_collectives  # noqa: F401

    assert coverage.unknown() == []


def with_newer_collectives(rank):
    dist.ProcessGroup.allreduce_sparse = lambda group, tensors: None
    library = torch.library.Library("_c10d_functional", "FRAGMENT")
    library.define("shuffle(Tensor input, str group_name) -> Tensor")
    ranks.init()
    dist.new_group()
    return distcompat.report().warnings


def test_a_newer_torchs_collectives_are_named_once():
    (warnings,) = ranks.run(with_newer_collectives, 1)
    (line,) = [line for line in warnings if "does not know" in line]
    assert line.endswith("_c10d_functional::shuffle, allreduce_sparse.")
