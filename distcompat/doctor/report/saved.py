"""Opening a saved report. It may have been edited or cut, so it is checked against its form."""

from collections.abc import Iterator

from distcompat.doctor import loading
from distcompat.doctor.pasted import text
from distcompat.doctor.report import forms
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.environment import saved_report
from distcompat.errors import counted


def load(path: str) -> DoctorReport:
    name = text.name_of(path)
    data = saved_report.parse(text.read(path, saved_report.MOST_MEBIBYTES), name)
    try:
        if "installed" in data:
            report = _of_a_job(loading.load(forms.OfAJob, data))
        else:
            report = _of_the_doctor(loading.load(forms.OfTheDoctor, data))
    except ValueError as error:
        raise saved_report.damaged(name, error) from None
    report.capabilities = data["capabilities"]  # A report keeps these as JSON.
    return report


def _of_the_doctor(saved: forms.OfTheDoctor) -> DoctorReport:
    return DoctorReport(
        saved.facts.source,
        saved.facts.versions,
        saved.facts.variables,
        checks=saved.checks,
        findings=saved.findings,
        timings=saved.timings,
        tracebacks=saved.stacks,
        sweep=saved.sweep,
        subgroup_sweep=saved.subgroup_sweep,
    )


def _of_a_job(saved: forms.OfAJob) -> DoctorReport:
    settings = {name: str(value) for name, value in saved.settings.items()}
    report = DoctorReport("a job's own report", saved.versions, settings)
    for found in saved.findings:
        severity = Severity.ERROR if found.is_proved else Severity.WARNING
        report.add(Finding(found.id, severity, found.text.removeprefix(f"{found.id}: "), ""))
    report.add(*(Finding("job", Severity.WARNING, line, "") for line in saved.warnings))
    counts = [f"{name}: {count}" for name, count in saved.fallback_counts.items()]
    notes = {
        "patched": [f"{patch.target} ({patch.reason})" for patch in saved.patches],
        "fallbacks-run": [*counts, *map(_described, saved.repairs)],
        "out-of-reach": saved.out_of_reach,
        "job": list(_circumstances(saved)),
    }
    report.add(*(Finding(id, Severity.INFO, "; ".join(n), "") for id, n in notes.items() if n))
    if totals := [f"{key}: {n}" for key, n in vars(saved.verified).items() if isinstance(n, int)]:
        status = Outcome.FAILED if saved.verified.wrong else Outcome.PASSED
        report.checks.append(Check("verify", status, ", ".join(totals)))
    if saved.verified.wrong:
        message = f"Verifying found {counted(saved.verified.wrong, 'wrong result')} in this job."
        fix = "Run the doctor on the job's ranks, to find the rank, host or link at fault."
        report.add(Finding("wrong-values", Severity.ERROR, message, fix))
    return report


def _described(repair: forms.Repair) -> str:
    how = f"by {', '.join(repair.fallbacks) or 'no fallback'}"
    words = [f"{repair.times} x", repair.call, how, repair.line and f"at {repair.line}"]
    return " ".join(filter(None, words))


def _circumstances(saved: forms.OfAJob) -> Iterator[str]:
    if job := saved.job:
        yield f"{job.id or 'A job'} saved this at {job.time}"
        if job.hosts:
            yield f"it ran on {', '.join(job.hosts)}"
    for wait in saved.waiting:
        yield f"rank {wait.rank} was waited for {wait.seconds:.2f} s ({wait.share:.0%})"
    if saved.watch_limit:
        yield saved.watch_limit
    yield from saved.unavailable
