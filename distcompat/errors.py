"""The errors that distcompat raises, and the functions that word their messages."""

from collections.abc import Iterable

from distcompat.environment.secrets import clean


class DistCompatError(RuntimeError):
    """The base class of distcompat's errors. A ``RuntimeError``, like torch.distributed's own."""


class SettingsError(DistCompatError, ValueError):
    """A variable or an argument is missing or has a bad value, or the ranks' releases differ."""


class MissingRanksError(DistCompatError):
    """Some ranks did not take part in the probe. ``ranks`` holds their global ranks."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class UnsupportedError(DistCompatError):
    """A call is invalid, or neither the backend nor a fallback can give its right result."""


class WrongResultError(DistCompatError):
    """A collective's result does not follow from its inputs. Every rank of the group raises this.

    ``ranks`` holds the global ranks at fault, where they can be identified.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class MismatchError(WrongResultError):
    """The ranks have made different calls, or their replicas of a parameter differ.

    ``check()`` raises this on every rank. ``ranks`` holds those in the minority.
    """


class GroupsError(DistCompatError, ValueError):
    """An XLA call's groups or pairs overlap, or name a replica that does not exist."""


class InputError(DistCompatError):
    """The command line, or a file that it names, cannot be used."""


class ProbeError(Exception):
    """The probe itself failed, so nothing was learned about the backend. Users see a warning."""


def counted(number: int, word: str) -> str:
    """Return a number with its noun, such as ``"1 call"`` or ``"2 calls"``."""
    return f"{number} {word}" if number == 1 else f"{number} {word}s"


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    """Join one or more words as ``"a"``, ``"a and b"`` or ``"a, b and c"``."""
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def name_ranks(ranks: Iterable[int]) -> str:
    """Return text such as ``"rank 3"`` or ``"ranks 0-2, 7"``, kept short however large the job."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = [_name_run(first, last) for first, last in runs[:16]]
    if len(runs) > 16:
        shown.append(f"... ({len(ordered)} in all)")
    noun = "rank" if len(ordered) == 1 else "ranks"
    return f"{noun} {', '.join(shown)}"


def _name_run(first: int, last: int) -> str:
    if first == last:
        return str(first)
    if first + 1 == last:
        return f"{first}, {last}"
    return f"{first}-{last}"


def summarize(error: BaseException) -> str:
    """Return an error's type and first line, with secrets removed.

    The later lines are dropped because torch's errors may carry a C++ stack trace.
    """
    if isinstance(error, ProbeError):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {clean(first_line)[:240]}"
