"""``distcompat explain``."""

from argparse import ArgumentParser, Namespace

from distcompat import explain as explaining
from distcompat.cli.output import show
from distcompat.doctor.pasted import text
from distcompat.errors import InputError
from distcompat.explain import render


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="ID-OR-MESSAGE")
    add("--log", metavar="FILE", help="find the first failure in a log of any size; - is stdin")
    add("--packages", metavar="FILE", help="the job's versions (default: this machine's)")
    add("--json", action="store_true", help="print only JSON")
    parser.set_defaults(command=explain)


def explain(options: Namespace) -> int:
    query = " ".join(options.words).strip()
    if bool(query) == (options.log is not None):
        raise InputError("Give a fault's id, an error message, or --log FILE.")
    if options.log == options.packages == "-":
        raise InputError("Only one of --log and --packages can be standard input.")
    stack = None
    if options.packages is not None:
        stack = explaining.stack_of(text.read(options.packages), text.name_of(options.packages))
    if query:
        found = explaining.of_query(query, stack)
    else:
        with text.opened(options.log) as file:
            found = explaining.of_log(file, stack)
    show(found.to_json() if options.json else render.as_text(found, not query or "\n" in query))
    return 0 if found.is_answered else 1
