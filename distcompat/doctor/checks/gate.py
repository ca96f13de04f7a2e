"""What a cluster asks of a host: its devices and its bandwidth. Pure.

What was asked for and could not be measured is an error, so that no gate opens by default.
"""

from collections.abc import Iterator

from distcompat.doctor.checks.naming import Ranks, grouped, where
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.sweep import table
from distcompat.errors import counted
from distcompat.plan.cells import Cell, Collective, Op

_ALL_REDUCE = Cell(Collective.ALL_REDUCE, Op.SUM, "float32")
_LOOK_AT_DEVICES = (
    "Check the driver with nvidia-smi, rocm-smi or xpu-smi, and that the job or the container has "
    "been given the devices."
)
_OTHERS_FIRST = "Act on the other findings, and on the checks that failed or were skipped."


def missing_devices(ranks: Ranks) -> Iterator[Finding]:
    """Warn of the ranks whose torch is built for an accelerator, and found none."""

    def reason(progress: Progress) -> str:
        return str(progress.results.get(Stage.DEVICE, {}).get("no_device", ""))

    for why, members in grouped(ranks, reason).items():
        if why:
            message = f"{why} So {where(members, ranks)} ran on the CPU."
            yield Finding("no-device", Severity.WARNING, message, _LOOK_AT_DEVICES)


def judge_devices(report: DoctorReport, ranks: Ranks, least: int) -> None:
    """Check ``--devices``. A device works if its own rank has passed the sweep on it."""
    chosen = ranks[0].results.get(Stage.DEVICE, {})
    chosen = chosen | ranks[0].results.get(Stage.RENDEZVOUS, {})  # XLA counts them only then.
    kind, seen = chosen.get("device"), chosen.get("devices", 0)
    fix = _LOOK_AT_DEVICES
    if kind == "cpu" or chosen.get("platform") == "CPU":
        trouble = "the ranks ran on the CPU, which does not count"
        fix = "See no-device."
        if not chosen.get("no_device"):
            fix = "Install the torch for this host's accelerators, and use their --backend."
    elif unfinished := _why_unswept(report):
        trouble = f"none was shown to work, as {unfinished}"
        fix = _OTHERS_FIRST
    elif seen < least:
        trouble = f"torch sees only {counted(seen, f'{kind} device')}"
    elif report.sweep and report.sweep.ranks < least:
        trouble = f"only {report.sweep.ranks} of {seen} got a rank"
        fix = "Leave out --nproc. MPI's ranks must come from its own launcher."
    else:
        report.checks.append(Check("devices", Outcome.PASSED, f"at least {least} work"))
        return
    message = f"--devices asks for {counted(least, 'working device')}, but {trouble}."
    _fail(report, "devices", Finding("too-few-devices", Severity.ERROR, message, fix))


def judge_bandwidth(report: DoctorReport, least: float, has_named_backend: bool) -> None:
    """Check ``--min-bandwidth``, in GB/s, against the sweep's largest all-reduce."""
    sweep, ids = report.sweep, {finding.id for finding in report.findings}
    series = table.by_cell(sweep.rows if sweep else ()).get(_ALL_REDUCE)
    fix = _OTHERS_FIRST
    if unfinished := _why_unswept(report):
        trouble = unfinished
    elif "no-device" in ids and not has_named_backend:
        trouble = "no accelerator was found"
        fix = "See no-device. To judge the CPUs' bandwidth instead, add --backend gloo."
    elif sweep and sweep.ranks == 1:
        trouble = "there is one rank, and so no link to measure"
        fix = "Leave out --min-bandwidth on a host with one device."
    elif "sweep-cut-short" in ids:
        trouble, fix = "the sweep did not reach --max-size", "Raise --timeout."
    elif not series or (measured := series[-1].bus_gb_per_s) is None:
        trouble = "no all-reduce of the largest size came back"
    else:
        _compare_bandwidth(report, measured, least, series[-1].bytes)
        return
    message = f"--min-bandwidth could not be checked: {trouble}."
    _fail(report, "bandwidth", Finding("bandwidth-unmeasured", Severity.ERROR, message, fix))


def _compare_bandwidth(report: DoctorReport, measured: float, least: float, size: int) -> None:
    found = f"{measured:g} GB/s in an all-reduce of {table.size_text(size)}"
    if measured >= least:
        report.checks.append(Check("bandwidth", Outcome.PASSED, f"{found}, of {least:g} needed"))
        return
    message = f"The bus bandwidth is {found}, and --min-bandwidth asks for {least:g}."
    fix = (
        "Look for a slow link, a device that is throttled, or other work on this host. Take the "
        "limit from a healthy host with the same --max-size, since small calls are slower."
    )
    _fail(report, "bandwidth", Finding("low-bandwidth", Severity.ERROR, message, fix))


def _why_unswept(report: DoctorReport) -> str:
    """Say what kept the ranks from passing the sweep. Empty if they passed it."""
    statuses = {check.name: check.status for check in report.checks}
    for stage in (Stage.WITHIN, Stage.SWEEP):
        if statuses.get(stage) is Outcome.FAILED:
            return f"the stage `{stage}` failed"
    if statuses.get(Stage.SWEEP) is not Outcome.PASSED or not report.sweep:
        return "the sweep did not run"
    return ""


def _fail(report: DoctorReport, name: str, finding: Finding) -> None:
    report.checks.append(Check(name, Outcome.FAILED))
    report.add(finding)
