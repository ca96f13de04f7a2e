"""The errors that ``explain`` knows besides the catalogue's faults, a file for each source."""

from distcompat.explain.known import (
    backends,
    calls,
    checkpoints,
    ddp,
    devices,
    findings,
    frameworks,
    fsdp,
    fsdp_wrapping,
    gloo,
    groups,
    launchers,
    level_zero,
    meshes,
    missing_calls,
    nccl,
    nccl_drivers,
    nccl_infiniband,
    nccl_network,
    nccl_setup,
    nccl_watchdog,
    neuron,
    neuron_collectives,
    oneccl,
    oneccl_transports,
    other_backends,
    own,
    pipelines,
    ports,
    processes,
    rendezvous,
    sharding,
    stores,
    sweep,
    watch,
    xla,
)
from distcompat.explain.known_error import Role

# Of the errors that match one line, the first counts. So a library comes before those whose words
# it quotes: distcompat quotes any, Neuron's collectives are a fork of NCCL, and all use a store.
_SOURCES = (
    *(watch, own, backends, missing_calls, groups),
    *(neuron_collectives, neuron, xla, oneccl_transports, oneccl, level_zero, other_backends),
    *(nccl_watchdog, nccl_setup, nccl_drivers, nccl, nccl_infiniband, nccl_network),
    *(gloo, ports, rendezvous, stores),
    *(calls, ddp, sharding, meshes, checkpoints, pipelines, fsdp_wrapping, fsdp, frameworks),
    *(devices, processes, launchers),
)
# These take whatever else a library warns of, the narrowest first.
_CATCH_ALLS = ("nccl-fabric-warning", "nccl-ib-warning", "nccl-warning", "oneccl-routine-warning")
# Any library may quote these words of the system, which say more than its own.
_QUOTED = ("too-many-open-files", "device-hardware-error", "device-kernel-crashed")
# Warnings that may well be errors, so they are shown before those that are known to be harmless.
SUSPECT_WARNINGS = (
    "store-name-unknown",
    "nccl-no-libcuda",
    "nccl-driver-lacks-functions",
    "nccl-ib-adapter-skipped",
    "nccl-ib-merged-differently",
    "nccl-fabric-warning",
    "nccl-ib-warning",
    "nccl-warning",
)
# What names a cause comes before what does not.
ERRORS = sorted(
    (error for source in _SOURCES for error in source.ERRORS),
    key=lambda error: (
        _CATCH_ALLS.index(error.id) if error.id in _CATCH_ALLS else -1,
        error.role is Role.SUMMARY,
        error.role is Role.GENERAL,
        error.role is Role.AFTERMATH and error not in own.ERRORS,
        error.id not in _QUOTED and error not in own.ERRORS,
    ),
)
FINDINGS = (*findings.FINDINGS, *sweep.FINDINGS)
BY_ID = {error.id: error for error in (*ERRORS, *FINDINGS)}
