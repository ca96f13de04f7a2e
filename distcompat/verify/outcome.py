"""The result of comparing the ranks' records of one call."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """An error or a warning about one call's result."""

    is_wrong: bool
    """False for a warning: rounding could explain the result, but it is far from the true one."""
    text: str
    suspects: tuple[int, ...] = ()
    """The global ranks at fault. Empty if the records do not show which they are."""
    may_be_rounding: bool = False
    """The ranks' results differ, as they would if each added the inputs in a different order."""
