"""The ``distcompat`` command. It imports no torch."""

import sys

from distcompat.environment.secrets import clean
from distcompat.errors import DistCompatError


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        # Handle `run` without argparse, which must not touch the script's own arguments.
        if arguments[:1] != ["run"] or arguments[1:] in (["-h"], ["--help"]):
            from distcompat.cli import commands

            return commands.main(arguments)
        from distcompat.cli import run

        program = run.prepare(arguments[1:])
    except DistCompatError as error:
        print(f"distcompat: {clean(str(error))}", file=sys.stderr)
        return 2
    program()
    return 0
