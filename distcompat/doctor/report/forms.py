"""The two JSON forms of a saved report: the doctor's, and a job's own.

These classes drive the loader, and tests/support/report_schema.py writes the schema from them.
A field that an earlier release did not save must have a default.
"""

from dataclasses import dataclass, field
from typing import Any

from distcompat.doctor.loading import Count, Measure, Positive
from distcompat.doctor.report.model import Check, Finding, Timing
from distcompat.doctor.sweep.table import Sweep


@dataclass
class Facts:
    source: str
    """What was examined: this machine, a job, or pasted files."""
    versions: dict[str, str]
    variables: dict[str, str]
    """The variables of the backends, the rendezvous and distcompat."""


@dataclass
class Verdict:
    """What is known about one kind of call."""

    collective: str
    op: str | None
    dtype: str | None
    trait: str | None
    """A layout or shape of the tensors, such as strided."""
    status: str
    """One of native, untested, distrusted, refused and wrong."""
    detail: str
    """The error if refused, the values if wrong, and the fault's id if distrusted."""
    fallbacks: list[str]
    """The fallbacks that repair the call, outermost first."""
    evidence: str = ""
    """How it is known."""


@dataclass
class Backend:
    backend: str
    device: str
    verdicts: list[Verdict]


@dataclass
class Capabilities:
    """The verdicts on one group's backends."""

    backends: list[Backend]
    notes: list[str] = field(default_factory=list)


@dataclass
class Change:
    what: str
    before: str
    now: str
    is_regression: bool


@dataclass
class Comparison:
    """What has changed since the report that --compare names."""

    has_regressed: bool
    versions: list[Change]
    verdicts: list[Change]
    findings: list[Change]
    bandwidth: list[Change]


@dataclass
class OfTheDoctor:
    """What `distcompat doctor --json` prints."""

    schema: Positive
    facts: Facts
    capabilities: list[Capabilities]
    checks: list[Check]
    findings: list[Finding]
    timings: list[Timing]
    stacks: dict[str, str]
    """Where the ranks that stuck or crashed were, by their names."""
    sweep: Sweep | None = None
    subgroup_sweep: Sweep | None = None
    """On XLA, the same calls with groups. Its ranks are those of one group."""
    comparison: Comparison | None = None


@dataclass
class Patch:
    target: str
    reason: str


@dataclass
class Repair:
    """How often a call was repaired at one line of the script."""

    call: str
    fallbacks: list[str]
    line: str
    times: Count


@dataclass
class Verified:
    """Counts of the calls that DISTCOMPAT_VERIFY saw. Empty if it was off."""

    calls: Count | None = None
    checked: Count | None = None
    right: Count | None = None
    wrong: Count | None = None
    skipped: Count | None = None
    unsettled: Count | None = None
    by_call: dict[str, Count] = field(default_factory=dict)


@dataclass
class WatchFinding:
    """A hang or a disagreement that the watch found."""

    id: str
    ranks: list[Count]
    """The ranks at fault."""
    hosts: list[str]
    is_proved: bool
    """Whether the job cannot go on, or only to a wrong result."""
    text: str


@dataclass
class Wait:
    """How long a rank has lately kept the others waiting."""

    rank: Count
    seconds: Measure
    share: Measure


@dataclass
class Job:
    """Which job wrote the file that DISTCOMPAT_REPORT names."""

    id: str | None
    time: str
    hosts: list[str]


@dataclass
class OfAJob:
    """What `distcompat.report().to_json()` returns, and DISTCOMPAT_REPORT writes."""

    schema: Positive
    installed: bool
    versions: dict[str, str]
    settings: dict[str, Any]
    capabilities: list[Capabilities]
    patches: list[Patch]
    fallback_counts: dict[str, Count]
    warnings: list[str]
    out_of_reach: list[str]
    """Call paths that reach the backend unrepaired."""
    repairs: list[Repair] = field(default_factory=list)
    verified: Verified = field(default_factory=Verified)
    findings: list[WatchFinding] = field(default_factory=list)
    waiting: list[Wait] = field(default_factory=list)
    watch_limit: str = ""
    """Why the watch could not compare the ranks, if so."""
    unavailable: list[str] = field(default_factory=list)
    """What distcompat cannot do in this job, such as verifying on XLA."""
    job: Job | None = None
