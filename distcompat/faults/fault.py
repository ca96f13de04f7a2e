"""The description of a known fault, and of the situation that it is matched against."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.environment.components import Component
from distcompat.environment.versions import Versions, differs_from_torch, release
from distcompat.faults.traits import family
from distcompat.plan.cells import Cell, Name
from distcompat.plan.fallback_names import Fallback


class Evidence(Name):
    """How a fault is known, in order from the strongest evidence to the weakest."""

    REPRODUCED = "reproduced"
    MOCK = "reproduced in torch's own code, on a mock of CUDA and NCCL"
    SOURCE = "read in the source"
    REPORT = "a public report"


class Condition(Name):
    """What a fault needs in order to occur, besides the versions.

    Each value is a phrase that ends the description of who is affected.
    """

    ONE_RANK = "in a group of one rank"
    SUBGROUP = "in a subgroup"
    MULTI_NODE = "in a job on several nodes"
    NO_DEVICE = "when the ranks have not set their device before init"
    BELOW_SM90 = "unless every GPU is known to be sm90 or later"
    GH200_LL128 = "on several GH200 nodes, unless NCCL_LL128_C2C=0 or NCCL_PROTO rules out LL128"
    ARC_B60 = "on Arc Pro B60, unless CCL_ALLREDUCE=ring is set"
    BOUND_DEVICE = "when init_process_group was given device_id="
    CPU_TENSORS = "when a collective is given CPU tensors"
    NN_FUNCTIONAL = "when torch.distributed.nn.functional is used on a subgroup"
    SETTING = "with a setting"
    """The fault's ``setting`` field describes the setting."""


class Situation(NamedTuple):
    """A backend on a device type, with the versions of the libraries that it runs on."""

    backend: str
    device: str
    versions: Versions
    conditions: frozenset[Condition] = frozenset()
    """The conditions that are known to hold."""


class Span(NamedTuple):
    """The releases of a component from ``first`` up to, but not including, ``fixed``.

    Without ``fixed``, no release is known to be free of the fault. An unreadable version counts
    as inside, and a component that is not installed as outside.
    """

    component: Component
    first: str = ""
    fixed: str = ""

    def holds(self, versions: Versions) -> bool:
        if self.component not in versions:
            return False
        found, first, fixed = map(release, (versions[self.component], self.first, self.fixed))
        return found is None or ((first or ()) <= found and (fixed is None or found < fixed))

    def __str__(self) -> str:
        limits = []
        if self.first:
            limits.append(f"from {self.first}")
        if self.fixed:
            limits.append(f"below {self.fixed}")
        return f"{self.component} {' and '.join(limits) or 'in any version'}"


class Mismatch(NamedTuple):
    """Matches when a component was built for a release of torch other than the installed one."""

    component: Component

    def holds(self, versions: Versions) -> bool:
        return differs_from_torch(versions, self.component)

    def __str__(self) -> str:
        return f"{self.component} built for another release of torch"


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One entry in the catalogue: the symptom, who is affected, the cure and the source."""

    id: str
    """The fault's name. Never change one, since reports and users' scripts contain it."""
    symptom: str
    errors: tuple[str, ...] = ()
    """Literal parts of the fault's error messages. A silent fault has none."""
    backends: tuple[str, ...] = ()
    """The backend families that have the fault. Empty means every backend."""
    device: str = ""
    versions: tuple[Span | Mismatch, ...] = ()
    when: Condition | None = None
    setting: str = ""
    cure: str
    """What to do without distcompat."""
    link: str
    evidence: Evidence
    covers: Callable[[Cell], bool] | None = field(default=None, compare=False)
    """Returns whether the fault affects a cell. Such cells are distrusted, and get a fallback."""
    escapes_probe: bool = False
    """Whether the fault applies even if the probe passes. Others apply only to untested cells."""
    sure_on: tuple[Span, ...] | None = None
    """The versions on which every covered call fails, whatever the size, hardware or peer.

    An empty tuple means all the affected versions, and None means none. Only on these versions is
    the fault repaired on a group whose ranks have not agreed on a plan.
    """
    is_unsafe_to_try: bool = False
    """Whether trying a covered call could end the job. If so, not even the doctor tries one."""
    patch: Fallback | None = None
    """The patch that repairs the fault, if the repair is not a fallback for the covered calls."""
    warns: bool = False
    """Whether to warn of the fault, because it hangs or corrupts a job and nothing repairs it."""
    hangs: bool = False
    """Whether the fault can hang ranks whose calls match. The watch names it in such a hang."""
    silent: bool | None = None
    """Overrides `is_silent`, as for a crash, a slowdown, or a fault that only sometimes raises."""

    def may_affect(self, situation: Situation) -> bool:
        """Return whether the backend, device and versions match, ignoring the fault's condition."""
        return (
            (not self.backends or family(situation.backend) in self.backends)
            and self.device in ("", situation.device)
            and all(version.holds(situation.versions) for version in self.versions)
        )

    def affects(self, situation: Situation) -> bool:
        return (self.when is None or self.when in situation.conditions) and self.may_affect(
            situation
        )

    def is_sure(self, situation: Situation) -> bool:
        """Return whether every call that the fault covers is certain to fail in this situation."""
        return (
            self.sure_on is not None
            and self.affects(situation)
            and self.is_certain(situation)
            and all(span.holds(situation.versions) for span in self.sure_on)
        )

    def is_certain(self, situation: Situation) -> bool:
        """Return whether all the versions that the fault depends on could be read."""
        return all(release(situation.versions.get(part.component, "")) for part in self.versions)

    @property
    def is_repaired(self) -> bool:
        return self.covers is not None or self.patch is not None

    @property
    def is_silent(self) -> bool:
        """Whether the fault gives wrong values with no error.

        Unless ``silent`` says otherwise, that is assumed of a fault with no message and no hang.
        """
        return not (self.errors or self.hangs) if self.silent is None else self.silent

    @property
    def is_torchs_own(self) -> bool:
        """Whether the fault is in torch itself, whatever the backend and other packages are."""
        return not self.backends and all(v.component is Component.TORCH for v in self.versions)

    @property
    def affected(self) -> str:
        """A phrase that says who is affected, such as "gloo, with torch below 2.8"."""
        backend = (
            f"{' or '.join(self.backends) or 'any backend'}{self.device and ' on '}{self.device}"
        )
        versions = " and ".join(map(str, self.versions))
        when = f"when {self.setting}" if self.setting else self.when
        return ", ".join(filter(None, [backend, versions and f"with {versions}", when]))
