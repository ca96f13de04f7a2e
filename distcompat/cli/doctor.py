"""``distcompat doctor``."""

import json
import os
import signal
import sys
import time
from argparse import Namespace
from types import FrameType

from distcompat.cli.output import StatusLine, show
from distcompat.doctor.checks import privacy, sources
from distcompat.doctor.pasted.files import of_files
from distcompat.doctor.report import markdown, render, reproducer, saved
from distcompat.doctor.report.compare import compare
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.run.supervisor import Supervisor, Terminated
from distcompat.doctor.run.task import Task
from distcompat.doctor.sweep.schedule import MAX_SIZE
from distcompat.environment.launcher import read_launch
from distcompat.errors import InputError

TIMEOUT, LONGEST_TIMEOUT = 60, 86400
_SECONDS_A_SWEEP = 8
"""Allowed for making each call once, at every size up to `MAX_SIZE`."""


def doctor(options: Namespace) -> int:
    files = [path for path in (options.packages, options.env) if path is not None]
    if (options.saved is not None and files) or "" in files:
        raise InputError("Give --from alone, or --packages and --env with a file each.")
    if [*files, options.saved, options.compare].count("-") > 1:
        raise InputError("Standard input can stand for only one file. Give a file each.")
    if options.compare is not None and options.reproducer:
        raise InputError("Give either --compare or --reproducer.")
    launch = read_launch(os.environ)
    # `srun --pty bash` is a step with several tasks, of which only this one runs anything.
    is_a_shell = launch and launch.launcher == "Slurm" and "SLURM_PTY_PORT" in os.environ
    starts_ranks = not (files or options.saved is not None or options.no_probe)
    job = launch if starts_ranks and launch and launch.rank is not None and not is_a_shell else None
    # Before the run, so that a bad file wastes none. Only rank 0's host need have it.
    old = None if options.compare is None or (job and job.rank) else saved.load(options.compare)
    status = StatusLine(is_wanted_in_a_log=not options.json)

    def conclude(report: DoctorReport) -> int:
        status.clear()
        for one in filter(None, (report, old)):
            one.remove_secrets(privacy.secrets_in(os.environ))
        return _show(report, old, options)

    if options.saved is not None:
        return conclude(saved.load(options.saved))
    if files:
        return conclude(of_files(options.packages, options.env, options.backend))
    if options.no_probe:
        return conclude(sources.of_this_machine(None, None, options.backend))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _terminate)
    try:
        with Supervisor(_task(options), status.tell) as supervisor:
            if job:
                return sources.of_the_job(supervisor, job, conclude)
            return conclude(sources.of_this_machine(supervisor, options.nproc, options.backend))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM
    finally:
        status.clear()


def _task(options: Namespace) -> Task:
    """A sweep that is asked to go further gets more time, unless the time is given too."""
    size = options.max_size / MAX_SIZE
    further = options.repeats * max(size, 1 / 16) if options.repeats else max(0, size - 1)
    timeout = options.timeout or min(LONGEST_TIMEOUT, TIMEOUT + _SECONDS_A_SWEEP * further)
    deadline = time.monotonic() + timeout
    return Task(
        options.backend, timeout, deadline, options.modules, options.max_size, options.repeats
    )


def _show(report: DoctorReport, old: DoctorReport | None, options: Namespace) -> int:
    colour = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    text = render.Text(colour, options.verbose)
    if old is not None:
        found = compare(old, report, options.compare)
        if options.json:
            show(json.dumps({**report.to_dict(), "comparison": found.to_dict()}, indent=1))
        else:
            show((markdown if options.markdown else text).of_a_comparison(found))
        return int(found.has_regressed)
    if options.json:
        show(json.dumps(report.to_dict(), indent=1))
    elif options.reproducer:
        show(reproducer.script(report, options.modules))
    elif options.markdown:
        show(markdown.of_a_report(report, options.verbose))
    else:
        show(text.of_a_report(report))
    return report.exit_code(options.strict)


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # Once is enough: what follows is brief.
    raise Terminated
