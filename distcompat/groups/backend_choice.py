"""Chooses another backend for a new group when this build lacks the one that the script names.

A rank with no accelerator keeps torch's error, unless the user has asked for the swap. Scripts and
frameworks choose their device separately, and take a "nccl" that starts as proof of a GPU. On a
CPU, transformers' Trainer would go on without DDP, and train a different model on each rank.
"""

import contextlib
import contextvars
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from distcompat.c10d import backend_names, devices, intel, placement, process_groups
from distcompat.environment import backend_string, rendezvous
from distcompat.environment.settings import read_settings
from distcompat.faults.traits import traits_of
from distcompat.intercept.creation import Request
from distcompat.plan.fallback_names import Fallback

if TYPE_CHECKING:
    from distcompat.groups.services import Services

_is_in_init = contextvars.ContextVar("is_in_init", default=False)
_begun_by_init: "weakref.WeakSet[process_groups.Group]" = weakref.WeakSet()


@contextlib.contextmanager
def with_own_device() -> Iterator[None]:
    """Allow any backend to stand in for a missing one, in the job that begins in this block.

    ``init()`` uses this. The swap is safe there because it also tells the script its device.
    """
    token = _is_in_init.set(True)
    try:
        yield
    finally:
        _is_in_init.reset(token)
    if (world := process_groups.default_group()) is not None:
        _begun_by_init.add(world)


def choose(services: "Services", request: Request) -> Request:
    """Return the request for a new group, with a backend and ``device_id`` that can work here."""
    skip = services.settings().skip
    if services.settings().observe:
        return request
    if Fallback.OTHER_BACKEND not in skip:
        request = _on_this_build(services, request)
    device = request.device_id
    is_for_the_host = request.backend in ("gloo", "mpi") and Fallback.VIA_CPU not in skip
    if device and is_for_the_host and not backend_names.serves(request.backend, device.type):
        return request._replace(device_id=None)  # torch would look for that device's backend.
    return request


def has_accelerator() -> bool:
    """Return whether this rank has a device that frameworks train on. MPS does not count."""
    return placement.best_device() in devices.built_accelerators()


def _may_swap() -> bool:
    if _is_in_init.get() or process_groups.default_group() in _begun_by_init:
        return True
    return has_accelerator() or Fallback.OTHER_BACKEND in read_settings().force


def _on_this_build(services: "Services", request: Request) -> Request:
    """Replace the request's missing backends with this build's own, and warn of it.

    Where the swap is not allowed, the request gets advice to add to torch's error instead.
    """
    asked = intel.existing(request.backend, services.warn)
    found = backend_names.of_this_build(asked)
    if found == request.backend:
        return request
    if not _may_swap():
        advice = f"distcompat: To use {found!r} in its place, set DISTCOMPAT_FORCE=other_backend."
        return request._replace(advice=advice)
    services.registry.count(Fallback.OTHER_BACKEND)
    if request.size == -1 and traits_of(found).has_store:
        request = _with_a_store(request)
    logs = None if request.ranks else request.rank == 0
    if asked != request.backend:
        renamed = f"This stack has no backend {request.backend!r}, so the group uses {asked!r}."
        services.warn(renamed)
    if found != asked:
        absent = [name for name in backend_string.names(asked) if backend_names.is_absent(name)]
        lacking = " or ".join(map(repr, dict.fromkeys(absent)))
        services.warn(f"This build of torch has no {lacking}, so it uses {found!r} instead.", logs)
    owner = getattr(request.options, "backend", None)
    if request.options is not None and owner not in backend_string.names(found):
        services.warn(f"The options that were given for {request.backend!r} are dropped.", logs)
        request = request._replace(options=None)
    return request._replace(backend=dist.Backend(found))


def _with_a_store(request: Request) -> Request:
    """Return the request with a store, rank and size, for a backend that stands in for MPI.

    For MPI, torch leaves the ranks to the MPI library and makes no rendezvous.
    """
    rendezvous.fill(os.environ)
    store, rank, size = process_groups.default_store(request.timeout or timedelta(minutes=30))
    return request._replace(size=size, rank=rank, store=store)
