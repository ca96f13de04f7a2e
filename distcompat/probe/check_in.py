"""The first round on a new group, in which the ranks share their versions, devices and settings."""

import os
import socket
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import distcompat
from distcompat.c10d import devices, hardware, versions
from distcompat.c10d.process_groups import GroupInfo
from distcompat.c10d.spelling import LOCAL_GRID
from distcompat.environment.launcher import read_launch
from distcompat.environment.settings import Settings
from distcompat.errors import SettingsError
from distcompat.probe import from_report
from distcompat.probe.config import ProbeConfig, RankInfo, configure
from distcompat.probe.consensus import Consensus
from distcompat.probe.result import ProbeResult


def check_in(
    info: GroupInfo,
    settings: Settings,
    remembered: Mapping[tuple[str, str], ProbeResult],
    consensus: Consensus,
    timeout: float,
) -> tuple[ProbeConfig, dict[str, ProbeResult]]:
    """Check in with the other ranks, and return the shared configuration and the reusable results.

    ``remembered`` holds the results of earlier private probes, by backend and device type. Those
    that also serve this group are returned by device type. Raises `SettingsError` if the ranks have
    a conflict that they cannot work around.
    """

    def decide(messages: dict[int, Any]) -> Any:
        config = configure({rank: RankInfo(**m) for rank, m in messages.items()}, info.members)
        # Rank 0's earlier results count for all, since the others may not have been in that group.
        known = {
            device: result.encoded(config.grid)
            for device in info.private_devices
            if (result := remembered.get((info.backends[device], device))) and result.serves(config)
        }
        return asdict(replace(config, token=consensus.name)), known

    own = _rank_info(info, settings)
    if path := settings.from_report:
        own = from_report.with_advice(own, path, info.backends)
    agreed, known = consensus.agree(asdict(own), decide, timeout)
    config = replace(ProbeConfig(**agreed), is_subgroup=info.is_subgroup)
    if config.conflict:
        raise SettingsError(config.conflict)
    return config, {kind: ProbeResult.decoded(data, config.grid) for kind, data in known.items()}


def assumed_config(info: GroupInfo, settings: Settings) -> ProbeConfig:
    """Return a configuration without communicating, as if every rank were like this one.

    The probe and verification are off in it, since both need the other ranks.
    """
    config = configure({0: _rank_info(info, settings)}, [0])
    reach = min(1, info.size - 1)
    return replace(config, reach=reach, probe=False, verify=0, is_subgroup=info.is_subgroup)


def _rank_info(info: GroupInfo, settings: Settings) -> RankInfo:
    launch = read_launch(os.environ)
    chosen = [devices.chosen_device(k, info.bound_device) for k in info.backends if k != "cpu"]
    return RankInfo(
        release=distcompat.__version__,
        versions=versions.versions_for(info.backends.values()),
        host=socket.gethostname(),
        spans_nodes=bool(launch and launch.spans_nodes),
        devices={kind: devices.identity(kind, info.bound_device) for kind in info.backends},
        collectives=list(LOCAL_GRID.collectives),
        dtypes=list(LOCAL_GRID.dtypes),
        force=sorted(settings.force),
        skip=sorted(settings.skip),
        probe=settings.probe,
        hardware=[str(met) for met in hardware.conditions(next(filter(None, chosen), None))],
        verify=settings.verify,
        observe=settings.observe,
    )
