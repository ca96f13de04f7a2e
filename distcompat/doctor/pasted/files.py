"""The doctor's report on files from another machine."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from distcompat.doctor.checks import launch_findings, version_findings, wheel_findings
from distcompat.doctor.checks.judging import (
    backends_of,
    judge_variables,
    judge_versions,
    record,
    record_versions,
)
from distcompat.doctor.pasted import job_script, package_list, text
from distcompat.doctor.pasted.package_list import Listing, Stack
from distcompat.doctor.pasted.starts import Starts
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.environment import backend_string
from distcompat.environment.components import Component
from distcompat.environment.launcher import read_launch
from distcompat.environment.likely_backends import NEURON
from distcompat.environment.versions import UNKNOWN, Versions, release
from distcompat.faults import catalogue
from distcompat.faults.fault import Mismatch, Situation

_VENDOR_UNKNOWN = Finding(
    "vendor-unknown",
    Severity.WARNING,
    "The vendor is unknown: nothing in the list tells which devices torch was built for. So no "
    "backend's own faults were judged.",
    "Name it with --backend nccl, rccl, xccl or gloo. Or give the output of "
    "`python -m torch.utils.collect_env`.",
)
_VENDORS = {"nccl": Component.CUDA, "rccl": Component.ROCM, "xccl": Component.XPU}


def of_files(packages_path: str | None, env_path: str | None, backend: str | None) -> DoctorReport:
    """Return the report on a list of packages, a job script, or both."""
    names = (text.name_of(os.path.basename(path)) for path in (packages_path, env_path) if path)
    report, script = DoctorReport(" and ".join(names)), job_script.Script()
    if env_path:
        script = job_script.parse(text.read(env_path), text.name_of(env_path))
    root = re.search(r"ccl/(20\d\d(?:\.\d{1,9}){1,3})", script.variables.get("CCL_ROOT", ""))
    loaded = {str(Component.ONECCL): root[1]} if root else {}
    if packages_path:
        listing = package_list.parse(text.read(packages_path), text.name_of(packages_path))
        _judge_listing(report, listing, loaded, backend)
    elif loaded:
        report.versions = loaded
        judge_versions(report, backends_of({Component.XPU: ""}, backend), {})
    else:
        report.checks.append(Check("versions", Outcome.SKIPPED, "no --packages file was given"))
    if env_path:
        launch = read_launch(script.variables)
        launcher = script.launcher or (launch.launcher if launch else None)
        spans_nodes = False if launch_findings.stays_on_one_node(script.starts) else None
        judge_variables(report, script.variables, launcher, spans_nodes, script.uncertain)
        _judge_launch(report, script.starts)
    else:
        report.checks.append(Check("variables", Outcome.SKIPPED, "no --env file was given"))
    report.checks.append(Check("ranks", Outcome.SKIPPED, "a file cannot be probed"))
    return report


def _judge_launch(report: DoctorReport, starts: Starts) -> None:
    if starts.is_unreadable:
        why = "the script is too long, or leaves a quote open"
        report.checks.append(Check("launch", Outcome.SKIPPED, why))
    elif starts.found:
        found = list(dict.fromkeys(launch_findings.judge(starts)))
        record(report, "launch", found, "the nodes, their ranks and their address")


def _judge_listing(
    report: DoctorReport, listing: Listing, loaded: dict[str, str], asked: str | None
) -> None:
    """Add the findings on a list of packages.

    ``loaded`` has the oneCCL of an environment module, which counts before the wheel.
    """
    found = [*_listed_twice(listing), *wheel_findings.judge(listing.installed)]
    if loaded and Component.ONECCL in listing.versions:
        wheel = listing.versions[Component.ONECCL][0]
        found += version_findings.oneccl_copies({"CCL_ROOT": loaded["oneccl"], "wheel": wheel})
    all_backends: dict[str, str] = {}
    for stack in listing.stacks:
        versions, backends = _with_backends(
            Stack(stack.versions | loaded, stack.vendor), asked or listing.plugin
        )
        report.versions = report.versions or versions
        all_backends |= backends
        found += version_findings.judge(
            versions, backends, {}, _false_mismatches(listing, versions)
        )
        found += _unlisted_compiler(versions)
        if not backends:
            found.append(_VENDOR_UNKNOWN)
    record_versions(report, _merged(found), all_backends)
    report.checks += [Check("listed versions", Outcome.SKIPPED, why) for why in listing.guesses]
    if Component.TORCH not in report.versions:
        report.checks.append(Check("torch's own faults", Outcome.SKIPPED, "the list has no torch"))


def _with_backends(stack: Stack, asked: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """Return a stack's versions and backends.

    ``asked`` is the backend that the user names, which may tell the vendor. Without it, the
    backends are empty if the vendor is not known.
    """
    versions = dict(stack.versions)
    if not asked:
        likely = backends_of(versions, None)
        return versions, {} if stack.vendor == UNKNOWN and "gloo" in likely else likely
    if stack.vendor == UNKNOWN:
        named = (_VENDORS[name] for name in backend_string.names(asked) if name in _VENDORS)
        versions |= dict.fromkeys(map(str, named), UNKNOWN)
    # torch calls RCCL "nccl", which alone would not tell AMD from NVIDIA.
    return versions, backends_of(versions, re.sub(r"(?i)\brccl\b", "nccl", asked))


def _false_mismatches(listing: Listing, versions: Versions) -> set[str]:
    return {
        fault.id
        for fault in catalogue.BY_ID.values()
        for part in fault.versions
        if isinstance(part, Mismatch)
        and listing.has_torch_for(part.component, versions.get(part.component, ""))
    }


def _merged(findings: list[Finding]) -> list[Finding]:
    """Join the findings on a fault that several of the listed versions have, and name them all."""
    groups: dict[tuple[str, str], dict[str, Finding]] = {}
    for finding in findings:
        where, _, what = finding.message.partition(": ")
        groups.setdefault((finding.id, what or where), {}).setdefault(where, finding)
    merged = []
    for group in groups.values():
        where, first = next(iter(group.items()))
        merged.append(replace(first, message="; ".join(group) + first.message.removeprefix(where)))
    return merged


def _listed_twice(listing: Listing) -> Iterator[Finding]:
    for component, versions in listing.versions.items():
        if len(versions) > 1:
            yield Finding(
                "package-listed-twice",
                Severity.WARNING,
                f"{component} is listed as {' and '.join(versions)}. Each was judged.",
                "If one environment holds several, remove those that the job should not use.",
            )


def _unlisted_compiler(versions: Versions) -> Iterator[Finding]:
    """Note that a Neuron list leaves out the compiler, whose faults are the worst."""
    if Component.NEURONX_CC in versions or versions.keys().isdisjoint(NEURON):
        return
    message = "neuronx-cc is not listed, so the compiler's faults are in doubt."
    yield Finding("version-unknown", Severity.INFO, message, "Add `pip list | grep neuron`.")
    # torch 2.5 came with Neuron SDK 2.21, whose compiler has the fix.
    if (release(versions.get(Component.TORCH, "")) or ()) < (2, 5):
        situation = Situation("xla", "xla", {**versions, Component.NEURONX_CC: "not listed"})
        yield version_findings.finding_of(catalogue.BY_ID["neuron-groups-ignored"], situation, {})
