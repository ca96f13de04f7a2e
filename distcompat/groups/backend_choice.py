"""The backend that a new group gets, where this build lacks the one that the script names."""

import os
from datetime import timedelta

import torch.distributed as dist

from distcompat.c10d import backend_names, intel, process_groups
from distcompat.environment import backend_string, rendezvous
from distcompat.faults.traits import traits_of
from distcompat.groups.services import Services
from distcompat.intercept.creation import Request
from distcompat.plan.fallback_names import Fallback


def choose(services: Services, request: Request) -> Request:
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


def _on_this_build(services: Services, request: Request) -> Request:
    asked = intel.existing(request.backend, services.warn)
    found = backend_names.of_this_build(asked)
    if found == request.backend:
        return request
    services.registry.count(Fallback.OTHER_BACKEND)
    if request.size == -1 and traits_of(found).has_store:
        request = _with_a_store(request)
    logs = None if request.ranks else request.rank == 0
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
    """For MPI, torch has left the ranks to the MPI library and has made no rendezvous."""
    rendezvous.fill(os.environ)
    store, rank, size = process_groups.default_store(request.timeout or timedelta(minutes=30))
    return request._replace(size=size, rank=rank, store=store)
