"""Running a function on ranks that have an accelerator, and failing on any race or early free.

That is the test accelerator, unless hardware.py has named a real one in TEST_HARDWARE.
"""

import gc
import os

import pytest
import ranks
import torch
from accelerator import build
from vendors import VENDORS, Vendor

REAL_BACKEND, _, REAL_DEVICE = os.environ.get("TEST_HARDWARE", "").partition(":")
DEVICE = REAL_DEVICE or "sim"

_obstacle = build.obstacle()
simulated = [
    pytest.mark.stack_independent,
    pytest.mark.skipif(bool(_obstacle), reason=_obstacle),
]
"""For a test that needs the test accelerator itself."""

any_accelerator = [] if REAL_DEVICE else simulated


def run(function, size, *args, **keywords):
    if not REAL_DEVICE:
        build.library()  # Here, so that no rank's deadline has to allow for it.
    return ranks.run(_checked, size, function, args, **keywords)


def on_ranks(size, **keywords):
    """Decorate a test as `ranks.on_ranks` does, with the checks of this module's `run`."""
    return ranks.on_ranks(size, run=run, **keywords)


def _checked(rank, function, args):
    if REAL_DEVICE:
        return function(rank, *args)
    from accelerator import device

    result = function(rank, *args)
    gc.collect()
    problems = device.problems()
    assert not problems, "\n".join(dict.fromkeys(problems))
    return result


def set_device(rank):
    module = getattr(torch, DEVICE)
    module.set_device(rank % module.device_count())


def start(rank, vendor, on=True, device_set="before init", timeout=None, **keywords):
    """``vendor``: a `Vendor` or its name. On real hardware the real backend takes its place."""
    vendor = vendor if isinstance(vendor, Vendor) else VENDORS[vendor]
    if REAL_DEVICE:
        ranks.share_one_gpu(rank)
    else:
        vendor.register_on_the_accelerator(**keywords)
    if device_set == "before init":
        set_device(rank)
    given = {"timeout": timeout} if timeout else {}
    if device_set == "device_id":
        given["device_id"] = torch.device(DEVICE, rank % getattr(torch, DEVICE).device_count())
    ranks.init(REAL_BACKEND or vendor.backend, on=on, **given)
    set_device(rank)


def on_it(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)
