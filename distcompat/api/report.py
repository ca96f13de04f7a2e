"""``report()``: what distcompat has found and done in this job."""

import json
import platform
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

import distcompat
from distcompat.api import install
from distcompat.api.capabilities import Capabilities, capabilities, wrapped
from distcompat.api.overview import Overview
from distcompat.c10d import process_groups, versions
from distcompat.environment.saved_report import SCHEMA
from distcompat.environment.secrets import clean
from distcompat.errors import counted, listed
from distcompat.groups.registry import Registry
from distcompat.groups.repairs import RepairCount, repairs_of
from distcompat.groups.state import GroupState
from distcompat.watch.findings import Finding, Share

_MOST_REPAIRS, _MOST_WARNINGS = 8, 3

OUT_OF_REACH = (
    "C++ that calls a group itself: extensions, AOTInductor and inductor's cpp_wrapper, and "
    "DTensor's shard-to-shard all-to-all on an accelerator",
    "send and recv inside a compiled graph",
    "on XLA: SPMD, direct calls of torch_xla._XLAC, and a collective inside a kernel (NKI, Pallas)",
    "a backend object that is called without its group, such as a bare ProcessGroupGloo",
    "sparse, nested and quantized tensors, and subclasses with __torch_dispatch__",
    "a ProcessGroup method that is given several tensors for one rank, the old multi-GPU form",
)
"""The ways in which a call can reach the backend without being repaired."""


@dataclass(frozen=True)
class JobReport:
    """What distcompat had found and done on this rank when `report` was called.

    Print it for a summary, or use `to_dict` or `to_json` for everything.
    """

    installed: bool
    versions: Mapping[str, str]
    settings: Mapping[str, object]
    capabilities: tuple[Capabilities, ...]
    """One entry for each distinct set of verdicts among this rank's groups."""
    patches: Mapping[str, str]
    """The reason for each patch, by the name of what it replaced."""
    fallback_counts: Mapping[str, int]
    warnings: tuple[str, ...]
    repairs: tuple[RepairCount, ...] = ()
    """The repairs made, by kind of call and line of the user's code, with the commonest first."""
    verified: Mapping[str, Any] = field(default_factory=dict)
    """The counts of verified calls. Empty unless verification is on."""
    is_full: bool = False
    """Whether the printed text also lists every verdict and patch."""
    findings: tuple[Finding, ...] = ()
    """What the watch has found, on any rank."""
    waiting: tuple[Share, ...] = ()
    """The few ranks that have lately kept the others waiting longest."""
    watch_limit: str = ""
    """Why the watch cannot compare the ranks, or empty if it can."""
    unavailable: tuple[str, ...] = ()
    """A sentence for each thing that distcompat cannot do in this job, as on XLA."""

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as plain data that JSON can hold."""
        return {
            "schema": SCHEMA,
            "installed": self.installed,
            "versions": dict(self.versions),
            "settings": dict(self.settings),
            "capabilities": [found.to_dict() for found in self.capabilities],
            "patches": [{"target": t, "reason": reason} for t, reason in self.patches.items()],
            "fallback_counts": dict(self.fallback_counts),
            "repairs": [{**r._asdict(), "fallbacks": list(r.fallbacks)} for r in self.repairs],
            "verified": dict(self.verified),
            "findings": [finding.to_dict() for finding in self.findings],
            "waiting": list(map(asdict, self.waiting)),
            "watch_limit": self.watch_limit,
            "unavailable": list(self.unavailable),
            "warnings": list(self.warnings),
            "out_of_reach": list(OUT_OF_REACH),
        }

    def to_json(self, indent: int | None = None) -> str:
        """Return `to_dict` as JSON text. ``indent`` is passed to ``json.dumps``."""
        return json.dumps(self.to_dict(), indent=indent)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        observes = self.settings.get("observe")
        mode = "on" if self.installed else "off"
        if observes:
            mode = "observing"
        backends = Overview(self.capabilities, bool(observes))
        yield f"{self._verdict()} distcompat is {mode} ({versions})."
        if self.unavailable:
            yield textwrap.fill(" ".join([backends.scope(), *self.unavailable]), 100)
        elif self.installed:
            yield f"{backends.scope()} {self._watch()}"
            yield self._verification()
        if self.findings:
            yield "\nFindings"
            texts = [textwrap.indent(str(finding), "  ") for finding in self.findings]
            yield from self._first(texts, _MOST_WARNINGS)
        if self.warnings:
            yield "\nWarnings"
            yield from self._first(list(map(wrapped, self.warnings)), _MOST_WARNINGS)
        if silent := list(backends.silent_faults()):
            yield "\nSilently wrong without distcompat"
            yield from map(wrapped, silent)
        if self.installed:
            title = "Repairs that would have run" if observes else "Repairs that ran"
            yield f"\n{title} on this rank{'' if self.repairs else ': none'}"
            yield from self._first(list(map(str, self.repairs)), _MOST_REPAIRS)
            if counts := [f"{name}: {n:,}" for name, n in self.fallback_counts.items()]:
                yield wrapped(f"By fallback: {', '.join(counts)}")
            if shares := [f"rank {s.rank} {s.share:.0%} ({s.seconds:.2f} s)" for s in self.waiting]:
                yield f"\nWaited for lately: {', '.join(shares)}."
        if self.is_full:
            yield from self._details()
        elif self.installed:
            yield ""
            if loud := backends.loud_faults():
                yield loud
            yield "Out of reach: C++ that calls a group itself, as inductor's cpp_wrapper does."
            yield "distcompat.report(full=True) has every verdict, patch and limit."

    def _verdict(self) -> str:
        """Return the report's first sentence, which says whether anything is wrong."""
        if not self.installed:
            return "Nothing was checked."
        # An observed call runs as stock torch would run it.
        missed = sum(one.times for one in self.repairs) if self.settings.get("observe") else 0
        counts = {
            "finding": len(self.findings),
            "wrong result": self.verified.get("wrong", 0),
            "unrepaired call": missed,
            "warning": len(self.warnings),
        }
        found = [counted(number, word) for word, number in counts.items() if number]
        return f"Found {listed(found)}." if found else "No trouble found."

    def _watch(self) -> str:
        if self.settings.get("watch") == "off":
            return "The watch is off."
        if self.watch_limit:
            return f"The watch cannot compare the ranks: {self.watch_limit}."
        return "The watch is on."

    def _first(self, lines: list[str], most: int) -> list[str]:
        """Return at most ``most`` lines and a count of the rest, or all in a full report."""
        if self.is_full or len(lines) <= most:
            return lines
        return [*lines[:most], f"  and {len(lines) - most} more"]

    def _verification(self) -> str:
        found = self.verified
        if not found:
            return "Verified: nothing. DISTCOMPAT_VERIFY=N checks one call in N."
        text = (
            f"Verified: {found['checked']:,} of {counted(found['calls'], 'call')} checked, "
            f"{found['right']:,} found right, {counted(found['wrong'], 'error')} raised"
        )
        if found["skipped"]:
            text += f", {found['skipped']:,} unreadable"
        if found["unsettled"]:
            text += f"; distcompat.check() settles {found['unsettled']:,} more"
        return f"{text}."

    def _details(self) -> Iterator[str]:
        for found in self.capabilities:
            yield f"\n{found}"
        by_reason: dict[str, list[str]] = {}
        for target, reason in self.patches.items():
            by_reason.setdefault(reason, []).append(target)
        sections = {
            "Patched": [f"{reason}: {', '.join(targets)}" for reason, targets in by_reason.items()],
            "Found right": [f"{call}: {n}" for call, n in self.verified.get("by_call", {}).items()],
            "Out of reach": OUT_OF_REACH if self.installed else (),
        }
        for title, items in sections.items():
            if items:
                yield f"\n{title}"
                yield from map(wrapped, items)


def report(full: bool = False) -> JobReport:
    """Return what distcompat has found, repaired and verified on this rank.

    This does not communicate, so one rank may call it alone.

    Args:
        full: Whether the printed text also lists every verdict, patch and limit.

    Returns:
        A `JobReport`, which can be printed or turned into a dict or JSON.
    """
    installation = install.current()
    groups = process_groups.live_groups() if dist.is_initialized() else []
    uses_xla_alone = not groups and installation and installation.xla_state()
    found = [capabilities()] if uses_xla_alone else []
    for group in groups:
        if (one := capabilities(group)) not in found:
            found.append(one)
    known = {
        "distcompat": distcompat.__version__,
        "python": platform.python_version(),
        **versions.all_versions(
            name for group in groups for name in process_groups.backends(group).values()
        ),
    }
    if installation is None:
        return JobReport(False, known, {}, tuple(found), {}, {}, (), is_full=full)
    settings, registry = installation.settings, installation.registry
    states = [state for group in groups if (state := registry.bound(group))]
    return JobReport(
        installed=True,
        versions=known,
        settings={
            "timeout": settings.timeout,
            "force": sorted(settings.force),
            "skip": sorted(settings.skip),
            "probe": settings.probe,
            "verify": settings.verify,
            "from": clean(settings.from_report),
            "observe": settings.observe or any(state.observes for state in states),
            "watch": settings.watch,
            "stall": settings.stall,
        },
        capabilities=tuple(found),
        patches={patch.target: patch.reason for patch in installation.ledger.patches()},
        fallback_counts={str(name): n for name, n in sorted(registry.counts.items())},
        warnings=tuple(notice.text for notice in installation.notices),
        repairs=tuple(repairs_of(registry)),
        verified=_verified(registry, states),
        is_full=full,
        findings=tuple(installation.watched.findings),
        waiting=tuple(installation.watched.shares),
        watch_limit=installation.watched.limit,
        unavailable=tuple(installation.unavailable()),
    )


def _verified(registry: Registry, states: list[GroupState]) -> dict[str, Any]:
    totals = registry.verified
    verifiers = {verifier for state in states for verifier in state.verifiers.values()}
    if not verifiers and not totals.calls:
        return {}
    return {
        "calls": totals.calls,
        "checked": totals.checked,
        "right": totals.right.total(),
        "wrong": totals.wrong,
        "skipped": totals.skipped,
        "unsettled": sum(verifier.unsettled for verifier in verifiers),
        "by_call": dict(totals.right),
    }
