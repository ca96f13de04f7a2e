"""``distcompat explain``."""

import contextlib
import itertools
import os
import re
from argparse import ArgumentParser, Namespace

from distcompat import explain as explaining
from distcompat.cli import explanation
from distcompat.cli.output import show
from distcompat.doctor.pasted import package_list, text
from distcompat.environment.versions import release
from distcompat.errors import InputError
from distcompat.explain.answers import Explanation, Stack
from distcompat.explain.lines import CHUNK

_HEAD = 1 << 15  # A job prints its versions as it starts.
_GZIP = b"\x1f\x8b\x08".decode(errors="replace")
_LIKE_A_PATH = re.compile(r"\S*\.(?:log|out|err|txt)|[.~]*/\S*")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="ID-MESSAGE-OR-FILE")
    add("--log", metavar="FILE", help="find the first failure in a log of any size; - is stdin")
    add("--packages", metavar="FILE", help="the job's versions (default: this machine's)")
    add("--json", action="store_true", help="print only JSON")
    parser.set_defaults(command=explain)


def explain(options: Namespace) -> int:
    """Explain an id, a message or a log. Return 0 if anything in it is known, and 1 if not."""
    if bool(options.words) == (options.log is not None):
        raise InputError("Give a fault's id, an error message, or a log's file.")
    path = _file_among(options.words) if options.words else options.log
    if path == options.packages == "-":
        raise InputError("Only one of --log and --packages can be standard input.")
    stack = None
    if options.packages is not None:
        name = text.name_of(options.packages)
        listing = package_list.parse(text.read(options.packages), name)
        stack = Stack(name, listing.stacks[0].versions)
    query = " ".join(options.words).strip()
    found = _of_a_query(query, stack) if path is None else _of_a_log(path, stack)
    is_log = path is not None or "\n" in query
    show(found.to_json() if options.json else explanation.as_text(found, is_log))
    return 0 if found.is_answered else 1


def _file_among(words: list[str]) -> str | None:
    """Return the path that the words are, or None if they are a message."""

    def is_a_file(word: str) -> bool:  # A pipe counts, as in `<(kubectl logs ...)`.
        return word == "-" or (os.path.exists(word) and not os.path.isdir(word))

    if is_a_file(" ".join(words)):
        return " ".join(words)
    if all(map(is_a_file, words)):
        raise InputError("Give one file. For several, run `cat FILES | distcompat explain -`.")
    return None


def _of_a_query(query: str, stack: Stack | None) -> Explanation:
    if not query:
        raise InputError("The message is empty.")
    found = explaining.of_query(query, stack or _stack_in(query))
    if not found.answers and _LIKE_A_PATH.fullmatch(query):
        raise InputError(f"{text.name_of(query)} is not a file, or a message that explain knows.")
    return found


def _of_a_log(path: str, stack: Stack | None) -> Explanation:
    with text.opened(path) as file:
        chunks = text.chunks(file, CHUNK)
        first = next(chunks, "")
        name = "Standard input" if path == "-" else text.name_of(path)
        if not first.strip() and len(first) < _HEAD:
            raise InputError(f"{name} is empty.")
        if first.startswith(_GZIP):
            raise InputError(f"{name} is compressed. Run `zcat FILE | distcompat explain -`.")
        return explaining.of_log(itertools.chain([first], chunks), stack or _stack_in(first))


def _stack_in(content: str) -> Stack:
    """Return the versions that a text lists at its start, or else this machine's."""
    with contextlib.suppress(InputError):
        listing = package_list.parse(content[:_HEAD], "The text")
        versions = listing.stacks[0].versions
        # A version in a sentence may be one that an error only asks for.
        if len(listing.stacks) == 1 and not listing.guesses and release(versions.get("torch", "")):
            return Stack("The text", versions)
    return explaining.this_machine()
