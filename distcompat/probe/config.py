"""The message that each rank sends at check-in, and the configuration that follows for all.

Every rank writes its versions, host and settings to the store. Rank 0 reads them and publishes one
configuration. No rank decides alone, because one that skipped the probe would leave the others
waiting.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from distcompat.errors import name_ranks
from distcompat.plan.advice import Advice, merged
from distcompat.plan.cells import Collective, Grid

_TEAM_SIZE = 3  # Two ranks hide faults of ordering.
_MOST_TEAMS = 4


@dataclass(frozen=True)
class RankInfo:
    """What one rank tells the others about itself at check-in."""

    release: str
    """The version of distcompat."""
    versions: dict[str, str]
    host: str
    spans_nodes: bool
    """Whether the launcher reports several nodes. Their containers may share one host name."""
    devices: dict[str, str | None]
    """For each device type, what identifies this rank's device on its host, or None if unchosen."""
    collectives: list[str]
    dtypes: list[str]
    force: list[str]
    skip: list[str]
    probe: bool = True
    hardware: list[str] = field(default_factory=list)
    """The values of the `Condition`s that this rank's accelerator meets."""
    verify: int = 0
    observe: bool = False
    advice: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each device type, the fields of the `Advice` in this rank's saved report, if any."""
    report_problem: str = ""
    """Why the saved report gave no advice."""
    is_report_bad: bool = False
    """Whether the saved report could not be read at all."""


@dataclass(frozen=True)
class ProbeConfig:
    """The configuration that all the ranks of a group share after the check-in."""

    teams: list[list[int]]
    """The groups of ranks that probe gloo.

    Each set of versions has its own team, since two versions may not make the same calls.
    """
    devices: list[str]
    """The device types for which every rank has chosen a device of its own."""
    reach: int
    """How far the group spreads: 0 for one rank, 1 for one host, and 2 for several hosts.

    A verdict is not reused for a group of greater reach.
    """
    multi_node: bool
    versions: list[dict[str, str]]
    """Each distinct set of versions among the ranks."""
    collectives: list[str]
    dtypes: list[str]
    force: list[str]
    skip: list[str]
    probe: bool
    hardware: list[str]
    differences: list[str]
    conflict: str
    """A problem that the ranks cannot work around, such as different releases, or empty."""
    verify: int = 0
    observe: bool = False
    advice: dict[str, dict[str, Any]] = field(default_factory=dict)
    report_problems: list[str] = field(default_factory=list)
    is_subgroup: bool = False
    token: str = ""
    """A random name for this group's keys in the store, which may outlive the job."""

    @property
    def grid(self) -> Grid:
        return Grid(tuple(map(Collective, self.collectives)), tuple(self.dtypes))


def configure(infos: Mapping[int, RankInfo], members: Sequence[int]) -> ProbeConfig:
    """Combine the ranks' messages into one configuration, by the cautious choice where they differ.

    A fallback is forced if any rank forces it, and skipped only if all skip it. If one rank turns
    the probe off, or only observes, then all do. All ranks verify as often as the one that asks for
    it most often. ``infos`` is keyed by group rank, and ``members`` gives each one's global rank.
    """

    def split(fact: Callable[[RankInfo], Hashable]) -> dict[Hashable, list[int]]:
        ranks = defaultdict(list)
        for rank in sorted(infos):
            ranks[fact(infos[rank])].append(rank)
        return ranks

    def difference(what: str, fact: Callable[[RankInfo], Hashable]) -> str:
        sides = [
            f"{value or 'none'} on {name_ranks(members[rank] for rank in ranks)}"
            for value, ranks in split(fact).items()
        ]
        return f"{what} differs: {'; '.join(sides)}" if len(sides) > 1 else ""

    def common(fact: Callable[[RankInfo], list[str]]) -> list[str]:
        variants = {tuple(fact(info)) for info in infos.values()}
        return [item for item in fact(infos[0]) if all(item in variant for variant in variants)]

    def version(package: str) -> Callable[[RankInfo], Hashable]:
        return lambda info: info.versions.get(package)

    packages = sorted({package for info in infos.values() for package in info.versions})
    differences = [difference(package, version(package)) for package in packages]
    differences.append(difference("DISTCOMPAT_FORCE", lambda info: ",".join(info.force)))
    differences.append(difference("DISTCOMPAT_SKIP", lambda info: ",".join(info.skip)))
    differences.append(difference("DISTCOMPAT_PROBE", lambda info: str(int(info.probe))))
    differences.append(difference("DISTCOMPAT_VERIFY", lambda info: info.verify))
    differences.append(difference("DISTCOMPAT", lambda info: "observe" if info.observe else "1"))
    advice = {
        device: asdict(
            merged(Advice(**i.advice[device]) for i in infos.values() if device in i.advice)
        )
        for device in sorted({device for info in infos.values() for device in info.advice})
    }
    problems = [
        f"DISTCOMPAT_FROM on {name_ranks(members[rank] for rank in ranks)}: {problem}"
        for problem, ranks in split(lambda info: info.report_problem).items()
        if problem
    ]
    conflict = difference("distcompat's release", lambda info: info.release)
    if conflict:
        conflict += ". Install the same release on every rank."
    elif not advice and any(info.is_report_bad for info in infos.values()):
        conflict = " ".join(problems[:_MOST_TEAMS])
    if advice and any(info.advice != infos[0].advice for info in infos.values()):
        differences.append("The report that DISTCOMPAT_FROM names differs between ranks")
    builds = list(split(lambda info: tuple(sorted(info.versions.items()))).values())
    hosts = {info.host for info in infos.values()}
    return ProbeConfig(
        teams=[_team(r, infos) for r in builds[:_MOST_TEAMS]],
        devices=[device for device in infos[0].devices if _is_chosen(device, infos)],
        reach=0 if len(infos) == 1 else min(2, len(hosts)),
        multi_node=len(hosts) > 1 or any(info.spans_nodes for info in infos.values()),
        versions=[infos[ranks[0]].versions for ranks in builds],
        collectives=common(lambda info: info.collectives),
        dtypes=common(lambda info: info.dtypes),
        force=sorted({name for info in infos.values() for name in info.force}),
        skip=common(lambda info: info.skip),
        probe=all(info.probe for info in infos.values()),
        hardware=sorted({name for info in infos.values() for name in info.hardware}),
        differences=[text for text in differences if text],
        conflict=conflict,
        advice=advice,
        report_problems=problems[:_MOST_TEAMS],
        verify=min((info.verify for info in infos.values() if info.verify), default=0),
        observe=any(info.observe for info in infos.values()),
    )


def _team(ranks: list[int], infos: Mapping[int, RankInfo]) -> list[int]:
    """Choose up to three of these ranks to run the probe, from two hosts if there are two."""
    elsewhere = [rank for rank in ranks if infos[rank].host != infos[ranks[0]].host][:1]
    return sorted(list(dict.fromkeys([ranks[0], *elsewhere, *ranks[:_TEAM_SIZE]]))[:_TEAM_SIZE])


def _is_chosen(device: str, infos: Mapping[int, RankInfo]) -> bool:
    """Return whether every rank has chosen a device of this type that no other rank uses.

    Ranks that have not set their device all have device 0, and NCCL refuses to share a device. The
    CPU may be shared.
    """
    places = [(info.host, info.devices.get(device)) for info in infos.values()]
    if any(identity is None for _, identity in places):
        return False
    return device == "cpu" or len(set(places)) == len(places)
