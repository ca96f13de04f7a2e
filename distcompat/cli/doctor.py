"""The command ``distcompat doctor``: it chooses what to examine, and how to show the report."""

import difflib
import json
import os
import signal
import sys
import time
from argparse import Namespace
from types import FrameType

from distcompat import explain
from distcompat.cli.output import StatusLine, show
from distcompat.doctor.checks import gate, privacy, sources
from distcompat.doctor.pasted.files import of_files
from distcompat.doctor.report import markdown, prometheus, render, reproducer, saved
from distcompat.doctor.report.compare import compare
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.report.verdict import Verdict
from distcompat.doctor.run.supervisor import Supervisor, Terminated
from distcompat.doctor.run.task import Task
from distcompat.doctor.sweep.schedule import MAX_SIZE
from distcompat.doctor.xla import settings as xla
from distcompat.environment import packages
from distcompat.environment.launcher import Launch, read_launch
from distcompat.errors import InputError

TIMEOUT, LONGEST_TIMEOUT = 60, 86400
_SECONDS_A_SWEEP = 8
"""The seconds allowed for making each call once, at every size up to `MAX_SIZE`."""
_EXCLUDES = {
    "--from": ("--packages", "--env", "--local", "--devices"),
    "--packages": ("--local", "--devices", "--min-bandwidth"),
    "--env": ("--local", "--devices", "--min-bandwidth"),
    "--no-probe": ("--devices", "--min-bandwidth"),
    "--compare": ("--reproducer", "--prometheus", "--devices", "--min-bandwidth", "--ignore"),
}
"""The options that each of these would leave unanswered."""


def doctor(options: Namespace) -> int:
    """Run the command, and return its exit code."""
    _refuse_conflicts(options)
    has_files = options.packages is not None or options.env is not None
    starts_ranks = not (has_files or options.saved is not None or options.no_probe)
    job = _job() if starts_ranks and not options.local else None
    if job and options.devices:
        raise InputError(
            f"--devices counts one host's devices, and {job.launcher} has made this process a "
            "job's rank. Add --local, and start one doctor on each host."
        )
    # Before the run, so that a bad file or id wastes none. Only rank 0's host need have the file.
    old = None if options.compare is None or (job and job.rank) else saved.load(options.compare)
    shown = None if options.saved is None else saved.load(options.saved)
    _refuse_unknown_ids(options.ignore, shown)
    status = StatusLine(is_wanted_in_a_log=not (options.json or options.prometheus))

    def conclude(report: DoctorReport) -> int:
        status.clear()
        if options.min_bandwidth:
            gate.judge_bandwidth(report, options.min_bandwidth, bool(options.backend))
        for one in filter(None, (report, old)):
            one.remove_secrets(privacy.secrets_in(os.environ))
        return _show(report, old, options)

    if shown:
        return conclude(shown)
    if has_files:
        return conclude(of_files(options.packages, options.env, options.backend))
    is_alone = options.local or bool(options.devices)
    if options.no_probe:
        return conclude(sources.of_this_machine(None, None, options.backend, is_alone))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _terminate)
    try:
        with Supervisor(_task(options), status.tell) as supervisor:
            if job:
                return sources.of_the_job(supervisor, job, conclude)
            report = sources.of_this_machine(supervisor, options.nproc, options.backend, is_alone)
            if options.devices:
                gate.judge_devices(report, supervisor.ranks, options.devices)
            return conclude(report)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM
    finally:
        status.clear()


def _refuse_conflicts(options: Namespace) -> None:
    values = {**vars(options), "from": options.saved}
    given = {f"--{name.replace('_', '-')}" for name, value in values.items() if value}
    files = [options.packages, options.env, options.saved, options.compare]
    if "" in files:
        raise InputError("A file's name is empty. Give a file, or - for standard input.")
    if files.count("-") > 1:
        raise InputError("Standard input can stand for only one file. Give a file each.")
    for option, excluded in _EXCLUDES.items():
        for other in excluded:
            if {option, other} <= given:
                raise InputError(f"{other} cannot be combined with {option}. Leave one out.")


def _refuse_unknown_ids(ids: list[str], shown: DoctorReport | None) -> None:
    """Refuse a mistyped id, which would otherwise show only once its finding fails a host."""
    if not ids:
        return
    known = {*explain.by_id(), *(finding.id for finding in (shown.findings if shown else ()))}
    for id in (id for id in ids if id not in known):
        similar = difflib.get_close_matches(id[:100].lower(), known, n=1)
        hint = f"Did you mean {similar[0]}?" if similar else "Give one id, as a report shows it."
        raise InputError(f"--ignore: no finding has the id {id!r}. {hint}")


def _job() -> Launch | None:
    """Return the job of which a launcher has made this process a rank, if one has."""
    launch = read_launch(os.environ)
    if launch is None or launch.rank is None:
        return None
    # `srun --pty bash` is a step with several tasks, of which only this one runs anything.
    is_a_shell = launch.launcher == "Slurm" and "SLURM_PTY_PORT" in os.environ
    return None if is_a_shell else launch


def _task(options: Namespace) -> Task:
    """Return what the ranks are to do.

    A larger sweep gets more time, unless ``--timeout`` is given too.
    """
    backend, max_size, seconds = options.backend, options.max_size or MAX_SIZE, TIMEOUT
    if xla.has_an_accelerator(packages.installed(), os.environ):
        backend = backend or "xla"
        seconds = xla.TIMEOUT if xla.is_xla(backend) else TIMEOUT
    elif xla.is_xla(backend):
        max_size = options.max_size or xla.MAX_SIZE_ON_A_CPU
    size = max_size / MAX_SIZE
    further = options.repeats * max(size, 1 / 16) if options.repeats else max(0, size - 1)
    timeout = options.timeout or min(LONGEST_TIMEOUT, seconds + _SECONDS_A_SWEEP * further)
    deadline = time.monotonic() + timeout
    return Task(backend, timeout, deadline, options.modules, max_size, options.repeats)


def _show(report: DoctorReport, old: DoctorReport | None, options: Namespace) -> int:
    """Print the report, or its comparison with ``old``, and return the exit code."""
    colour = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    text = render.Text(colour, options.verbose, options.strict, options.ignore)
    if old is not None:
        found = compare(old, report, options.compare)
        if options.json:
            show(json.dumps({**report.to_dict(), "comparison": found.to_dict()}, indent=1))
        else:
            show((markdown if options.markdown else text).of_a_comparison(found))
        return int(found.has_regressed)
    verdict = Verdict(report, options.strict, options.ignore)
    if options.json:
        show(json.dumps(report.to_dict(), indent=1))
    elif options.prometheus:
        show(prometheus.of_a_report(verdict))
    elif options.reproducer:
        show(reproducer.script(report, options.modules))
    elif options.markdown:
        show(markdown.of_a_report(verdict, options.verbose))
    else:
        show(text.of_a_report(report))
    return report.exit_code(options.strict, options.ignore)


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # Once is enough: what follows is brief.
    raise Terminated
