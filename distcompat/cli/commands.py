"""Defines the command line's subcommands and options."""

import argparse
import keyword
import math
import re
from collections.abc import Callable

import distcompat
from distcompat.cli import doctor, explain, run
from distcompat.doctor.pasted.text import MOST_MEBIBYTES
from distcompat.doctor.sweep.schedule import REPEATS

_MOST_RANKS, _MOST_REPEATS = 64, 10_000
_MOST_DEVICES, _MOST_GB_PER_S = 1024, 10**12
_SIZES = range(4, (16 << 30) + 1)
_SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(?:([KMG])I?)?B?", re.IGNORECASE)


def main(arguments: list[str]) -> int:
    description = "Make torch.distributed give the right answer on whatever backend you have."
    parser = argparse.ArgumentParser(prog="distcompat", description=description)
    parser.add_argument("--version", action="version", version=distcompat.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, summary: str, **keywords: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, **keywords)  # type: ignore[arg-type]

    _doctor(
        command(
            "doctor",
            "check this machine, a job's ranks, or files from another machine",
            epilog="Started by torchrun, mpiexec or srun, it checks the job's ranks. It exits with "
            "0 if there is no error, 1 if there is, and 2 for bad usage or input.",
        )
    )
    explain.add_arguments(command("explain", "give the cause and cure of a known fault"))
    command("run", "run a script or module as python would, with distcompat on", usage=run.USAGE)
    options = parser.parse_args(arguments)
    return int(options.command(options))


def _doctor(parser: argparse.ArgumentParser) -> None:
    add, limit = parser.add_argument, f"up to {MOST_MEBIBYTES} MiB; - is stdin"
    add("--backend", help="default: the best that this machine has")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        type=_module,
        metavar="MODULE",
        help="import it on every rank, to register a third party's backend",
    )
    add(
        "--nproc",
        type=_up_to(_MOST_RANKS),
        metavar="N",
        help="local ranks to start (default: 2, or XLA's own)",
    )
    add(
        "--max-size",
        type=_size,
        metavar="SIZE",
        help="the sweep's largest tensor, such as 512KiB or 1GiB (default: 64MiB, or 4MiB "
        "for XLA on a CPU; at most 16GiB)",
    )
    add(
        "--repeats",
        type=_up_to(_MOST_REPEATS),
        metavar="N",
        help=f"of each call at each size (default: {REPEATS}, and fewer above 1 MiB on a CPU)",
    )
    add(
        "--timeout",
        type=_above_zero(doctor.LONGEST_TIMEOUT),
        metavar="SECONDS",
        help=f"for all of it (default: {doctor.TIMEOUT}, and more for a longer sweep or for XLA)",
    )
    add("--no-probe", action="store_true", help="judge versions and variables only")
    add(
        "--packages",
        metavar="FILE",
        help=f"pip freeze, pip list, conda list or collect_env; {limit}",
    )
    add("--env", metavar="FILE", help=f"a job script or env dump, never executed; {limit}")
    add("--from", dest="saved", metavar="REPORT.json", help="show a saved report")
    add(
        "--compare",
        metavar="OLD.json",
        help="show what has changed; exit with 1 only if something became wrong or refused",
    )
    add("--verbose", action="store_true", help="show every finding, check, size and capability")
    _gate(parser.add_argument_group("as a gate for a host").add_argument)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print only JSON")
    formats.add_argument("--markdown", action="store_true", help="for a bug report")
    formats.add_argument("--prometheus", action="store_true", help="for a node exporter")
    formats.add_argument(
        "--reproducer", action="store_true", help="print a torch script for the wrong results"
    )
    parser.set_defaults(command=doctor.doctor)


def _gate(add: Callable[..., object]) -> None:
    """Add the options for using the doctor as a health check of one host."""
    add(
        "--local",
        action="store_true",
        help="check this host alone, with a rank for each device, even under a launcher",
    )
    add(
        "--devices",
        type=_up_to(_MOST_DEVICES),
        metavar="N",
        help="fail unless at least N accelerators work",
    )
    add(
        "--min-bandwidth",
        type=_above_zero(_MOST_GB_PER_S),
        metavar="GBPS",
        help="fail unless the all-reduce's bus bandwidth at --max-size is at least GBPS GB/s",
    )
    add(
        "--strict",
        action="store_true",
        help="fail on warnings too, except for the backend's own faults that distcompat repairs",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="ID",
        help="keep this finding from deciding the exit code; may be repeated",
    )


def _up_to(most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {most}")
        return int(text)

    return number


def _size(text: str) -> int:
    """Parse a size in bytes. K, KB and KiB all mean 1,024, as in nccl-tests; so too M and G."""
    found = _SIZE.fullmatch(text.strip())
    size = 0
    if found:
        unit = 1024 ** " KMG".index((found[2] or " ").upper())
        size = int(float(found[1]) * unit)
    if size not in _SIZES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4B to 16GiB, such as 64MiB")
    return size


def _module(text: str) -> str:
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a module's name, such as my.backend")
    return text


def _above_zero(most: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, up to {most:,}")
        return value

    return number
