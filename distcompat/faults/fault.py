"""What a known fault looks like, and the situation that it is judged against."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.environment.components import Component
from distcompat.environment.versions import Versions, differs_from_torch, release
from distcompat.faults.traits import family
from distcompat.plan.cells import Cell, Name
from distcompat.plan.fallback_names import Fallback


class Evidence(Name):
    """From strongest to weakest."""

    REPRODUCED = "reproduced"
    MOCK = "reproduced in torch's own code, on a mock of CUDA and NCCL"
    SOURCE = "read in the source"
    REPORT = "a public report"


class Condition(Name):
    """What a fault needs besides the versions. Each value completes "who is affected"."""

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
    """The fault's ``setting`` says which."""


class Situation(NamedTuple):
    """A backend on a device type, with the versions beneath it."""

    backend: str
    device: str
    versions: Versions
    conditions: frozenset[Condition] = frozenset()
    """Those known to hold."""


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
    component: Component

    def holds(self, versions: Versions) -> bool:
        return differs_from_torch(versions, self.component)

    def __str__(self) -> str:
        return f"{self.component} built for another release of torch"


@dataclass(frozen=True, kw_only=True)
class Fault:
    id: str
    """Stable: reports and users' scripts hold it."""
    symptom: str
    errors: tuple[str, ...] = ()
    """Literal parts of the messages. A silent fault has none."""
    backends: tuple[str, ...] = ()
    """Empty: any."""
    device: str = ""
    versions: tuple[Span | Mismatch, ...] = ()
    when: Condition | None = None
    setting: str = ""
    cure: str
    """What to do without distcompat."""
    link: str
    evidence: Evidence
    covers: Callable[[Cell], bool] | None = field(default=None, compare=False)
    """The calls to distrust, so that they get a fallback."""
    escapes_probe: bool = False
    """A passing probe does not clear it. Other faults count only where there was no probe."""
    sure_on: tuple[Span, ...] | None = None
    """The versions on which every call that it covers fails, whatever the size, the hardware or the
    peer; empty for all that it affects. Only then is it repaired on a group with no agreement.
    """
    is_unsafe_to_try: bool = False
    """A trial could end the job, so not even the doctor makes one."""
    patch: Fallback | None = None
    """What repairs it, if that is not a fallback for the calls that it covers."""
    warns: bool = False
    """Nothing repairs it, and it hangs a job or corrupts it, so distcompat says so."""
    hangs: bool = False
    """It can hang ranks whose calls match, so the watch names it when that happens."""
    silent: bool | None = None
    """Overrules `is_silent`: for a crash or a slowness, or a fault that only some calls refuse."""

    def may_affect(self, situation: Situation) -> bool:
        """Whether it does if its condition holds."""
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
        return (
            self.sure_on is not None
            and self.affects(situation)
            and self.is_certain(situation)
            and all(span.holds(situation.versions) for span in self.sure_on)
        )

    def is_certain(self, situation: Situation) -> bool:
        """Whether the versions that it depends on could be read."""
        return all(release(situation.versions.get(part.component, "")) for part in self.versions)

    @property
    def is_repaired(self) -> bool:
        return self.covers is not None or self.patch is not None

    @property
    def is_silent(self) -> bool:
        """Whether it gives wrong values with no error. One with no message and no hang does."""
        return not (self.errors or self.hangs) if self.silent is None else self.silent

    @property
    def is_torchs_own(self) -> bool:
        """Whether it lies in a feature of torch, whatever the backend and other packages are."""
        return not self.backends and all(v.component is Component.TORCH for v in self.versions)

    @property
    def affected(self) -> str:
        backend = (
            f"{' or '.join(self.backends) or 'any backend'}{self.device and ' on '}{self.device}"
        )
        versions = " and ".join(map(str, self.versions))
        when = f"when {self.setting}" if self.setting else self.when
        return ", ".join(filter(None, [backend, versions and f"with {versions}", when]))
