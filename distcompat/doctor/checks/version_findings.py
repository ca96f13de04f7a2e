"""Findings from the versions: the catalogue's faults, and pairs that do not match. Pure."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from distcompat.doctor.checks.probe_findings import TURN_ON
from distcompat.doctor.report.model import Finding, Severity
from distcompat.environment.components import Component
from distcompat.environment.likely_backends import NEURON
from distcompat.environment.versions import UNKNOWN, Versions, has_backport, release
from distcompat.faults import catalogue
from distcompat.faults.fault import Condition, Fault, Mismatch, Situation, Span
from distcompat.faults.traits import traits_of

Known = Mapping[Condition, bool]
"""A condition that is absent may or may not hold."""

_NOT_FROM_VERSIONS = (Condition.CPU_TENSORS, Condition.SETTING, Condition.BELOW_SM90)
# Ascend backports a fix to older lines as post-releases, which a fault's span cannot say.
_NPU_BACKPORTS = {
    "hccl-no-avg": ("2.1.0.post12", "2.3.1.post6", "2.4.0.post4", "2.5.1"),
    "hccl-no-premul-sum": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2"),
}


def judge(
    versions: Versions,
    backends: Mapping[str, str],
    known: Known,
    cleared: Collection[str] = (),
    in_use: Collection[str] = (),
) -> Iterator[Finding]:
    """Yield the known faults of these versions, and the packages that do not fit together.

    ``backends`` is empty if the vendor is not known. ``cleared`` has the ids of the faults whose
    calls a probe has found to be right.

    ``in_use`` has the backends that the ranks chose, if any ran. Of the other backends, only the
    faults that come with this stack's versions are worth a finding.
    """
    if _is_too_old(versions):
        message = f"torch {versions[Component.TORCH]} is older than distcompat can repair."
        yield Finding("torch-too-old", Severity.ERROR, message, "Upgrade to torch 2.1 or later.")
    situations = [
        Situation(name, device, _filled(versions, name)) for name, device in backends.items()
    ] or [Situation(UNKNOWN, UNKNOWN, versions)]
    gloo = Situation("gloo", "cpu", versions)
    for fault in catalogue.BY_ID.values():
        situation = next(filter(fault.may_affect, situations), None)
        # Any job may use gloo on the side. Only what a newer torch would cure silently counts then.
        has_a_fix = any(isinstance(part, Span) and part.fixed for part in fault.versions)
        on_the_side = situation is None and has_a_fix and not fault.errors
        is_unused = bool(situation and in_use and situation.backend not in in_use)
        if is_unused and not fault.versions:
            continue
        situation = gloo if on_the_side and fault.may_affect(gloo) else situation
        if situation and fault.id not in cleared and _is_worth_saying(fault, situation, known):
            finding = finding_of(fault, situation, known, on_the_side)
            if is_unused and fault.backends and finding.severity is Severity.WARNING:
                finding = replace(finding, severity=Severity.INFO)
            yield finding
    if Component.IPEX in versions:
        yield Finding(
            "ipex-end-of-life",
            Severity.INFO,
            "intel-extension-for-pytorch is no longer developed, though some sites ship it.",
            "Remove it, unless your site's documentation says that you need it.",
        )
    for name in (Component.TORCH, *NEURON, Component.ONECCL, Component.IPEX, Component.TORCH_XLA):
        if versions.get(name) == UNKNOWN:
            message = f"The version of {name} cannot be read, so its faults were not judged."
            yield Finding("version-unknown", Severity.INFO, message, "Look it up in the catalogue.")


def _is_too_old(versions: Versions) -> bool:
    return (release(versions.get(Component.TORCH, "")) or (2, 1)) < (2, 1)


def is_spared(fault: Fault, versions: Versions) -> bool:
    """Return whether the stack is free of a fault although its versions are in the fault's span."""
    if fault.id == "xccl-not-built":
        return Component.CCL_BINDINGS in versions  # They are its cure.
    if fault.id == "hccl-premul-sum-emulation":  # Before the emulation, the op was refused.
        refusal = catalogue.BY_ID["hccl-no-premul-sum"]
        npu = Situation("hccl", "npu", versions)
        is_refused = refusal.may_affect(npu) and not is_spared(refusal, versions)
        return is_refused and refusal.is_certain(npu)
    return has_backport(versions.get(Component.TORCH_NPU, ""), _NPU_BACKPORTS.get(fault.id, ()))


def _filled(versions: Versions, backend: str) -> Versions:
    """Return the versions with the backend's own library, whose version may be unknown."""
    libraries = traits_of(backend).libraries
    if not libraries:
        return versions
    is_rccl = libraries[0] is Component.NCCL and Component.ROCM in versions
    return {str(Component.RCCL if is_rccl else libraries[0]): UNKNOWN, **versions}


def _is_worth_saying(fault: Fault, situation: Situation, known: Known) -> bool:
    if fault.when in _NOT_FROM_VERSIONS or (fault.when and known.get(fault.when) is False):
        return False
    if is_spared(fault, situation.versions):
        return False
    unread = [
        s
        for s in fault.versions
        if isinstance(s, Span) and not release(situation.versions[s.component])
    ]
    if [span.component for span in unread] == [Component.ONECCL]:
        # A module's oneCCL is in no list of packages. torch is built with 2021.17 from 2.10.
        return (release(situation.versions.get(Component.TORCH, "")) or ()) < (2, 10)
    torch = release(situation.versions.get(Component.TORCH, "")) or (2, 8)
    if any(
        s.component is Component.NCCL and (release(s.first) or ()) >= (2, 27) for s in unread
    ) and torch < (2, 8):
        return False  # torch's wheels have NCCL 2.27 from 2.8.
    return not any(span.fixed or span.component is Component.TORCH for span in unread)


def finding_of(
    fault: Fault, situation: Situation, known: Known, on_the_side: bool = False
) -> Finding:
    """Return the finding for a known fault, with the conditions under which it applies."""
    holds = fault.when is None or known.get(fault.when, False)
    certain = fault.is_certain(situation)
    severity = Severity.INFO
    if not on_the_side and _is_a_warning(fault, known):
        severity = Severity.WARNING
    is_hang = fault.warns and fault.when is Condition.MULTI_NODE and holds and certain
    if is_hang or any(isinstance(part, Mismatch) for part in fault.versions):
        severity = Severity.ERROR
    names = dict.fromkeys(part.component for part in fault.versions)
    if severity is Severity.ERROR and not is_hang:
        names[Component.TORCH] = None
    here = [f"{name} {situation.versions[name]}" for name in names]
    if fault.backends:
        here.insert(0, situation.backend)
    conditions = [
        f"with {part}"
        for part in fault.versions
        if not certain and isinstance(part, Span) and (part.first or part.fixed)
    ]
    if not holds:
        conditions.append(str(fault.when))
    if on_the_side:
        conditions.append(f"in a group that uses {situation.backend}")
    message = f"{', '.join(here)}: {fault.symptom}" if here else fault.symptom
    message += f" This applies only {' and '.join(conditions)}." if conditions else ""
    is_repaired = fault.is_repaired and not _is_too_old(situation.versions)
    fix = f"{TURN_ON} Without it: {fault.cure}" if is_repaired else fault.cure
    return Finding(fault.id, severity, message, fix, is_repaired, fault.link)


def _is_a_warning(fault: Fault, known: Known) -> bool:
    """Return whether an ordinary job may meet a fault unawares. The other faults are notes."""
    if fault.is_torchs_own:
        return False
    if not fault.backends:  # A package is unfit for this torch.
        return True
    if fault.is_repaired:
        return fault.is_silent
    # Most jobs have several nodes. Few have any other condition, such as one model of GPU.
    is_met = fault.when is Condition.MULTI_NODE or (fault.when and known.get(fault.when))
    return fault.warns and bool(is_met)


def oneccl_copies(copies: Mapping[str, str]) -> Iterator[Finding]:
    """Warn if the copies of oneCCL on a machine are of different releases."""
    if len({release(version) for version in copies.values()} - {None}) > 1:
        listed = ", ".join(f"{version} ({where})" for where, version in copies.items())
        yield Finding(
            "oneccl-copies-differ",
            Severity.WARNING,
            f"There are several oneCCLs: {listed}. The library path decides which one a job loads.",
            "Keep the one that torch was built for: unload the module, or uninstall the wheel.",
        )
