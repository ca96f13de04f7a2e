"""How a group's ranks agree: in each round every rank sends a message, and all get one decision."""

import contextlib
import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from distcompat.errors import DistCompatError, ProbeError, name_ranks, summarize

Decide = Callable[[dict[int, Any]], Any]
"""Makes the decision from the messages, which are keyed by group rank. Both go through JSON."""

# What to tell the user when a rank does not arrive, depending on how far that rank had got.
AT_CHECK_IN = (
    "It may only be slow to get here: then raise DISTCOMPAT_TIMEOUT. Or it may lack distcompat: "
    "every rank must `import distcompat.auto`, with DISTCOMPAT=0 on all or on none."
)
AT_ATTACH = (
    "Every member must call distcompat.attach(group). If one is only slow to get here, raise "
    "DISTCOMPAT_TIMEOUT."
)
AFTER_CHECK_IN = (
    "It has died, is slow, or is in another call: look at its log. A group's first collective "
    "waits for every member, even if it is async. DISTCOMPAT_PROBE=0 turns the probe off."
)


class Consensus(Protocol):
    """A way for a group's ranks to reach the same decision, through a store or by collectives."""

    @property
    def name(self) -> str:
        """A name that all ranks share after the first round. Through a store, it is unique."""

    def agree(
        self, message: Any, decide: Decide, timeout: float, among: Collection[int] | None = None
    ) -> Any:
        """Send ``message``, and return what ``decide`` makes of the ranks' messages.

        Every rank must call this. If ``among`` is given, only those ranks' messages are needed.
        Raises `MissingRanksError` if a rank does not arrive within ``timeout`` seconds, and
        `ProbeError` if a rank has abandoned the consensus or ``decide`` raises.
        """

    def abandon(self, reason: str, timeout: float) -> None:
        """Leave instead of joining the remaining rounds, so the other ranks raise `ProbeError`."""

    def close(self) -> None: ...


@contextlib.contextmanager
def abandoning(consensus: Consensus, timeout: float) -> Iterator[None]:
    """Turn an error on this rank alone into a `ProbeError` on every rank, and close on exit."""
    try:
        yield
    except (DistCompatError, ProbeError):
        raise  # Every rank has raised the same error.
    except Exception as error:
        consensus.abandon(summarize(error), timeout)
        raise ProbeError(summarize(error)) from None
    finally:
        consensus.close()


def pack(value: Any) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def decided(envelopes: dict[int, Any], decide: Decide) -> dict[str, Any]:
    """Return a round's outcome: the decision, or else the first failure.

    Each envelope is a pair of a rank's failure, which is usually empty, and its message.
    """
    for failure, _ in envelopes.values():
        if failure:
            return {"failure": failure}
    try:
        return {"decision": decide({rank: message for rank, (_, message) in envelopes.items()})}
    except Exception as error:
        return {"failure": summarize(error)}


def decision_in(outcome: dict[str, Any]) -> Any:
    """Return the decision from what `decided` gave, or raise its failure."""
    if "failure" in outcome:
        raise ProbeError(outcome["failure"])
    return outcome["decision"]


def errors_by_rank(errors: Mapping[int, str], members: Sequence[int]) -> list[str]:
    """Describe the first three distinct errors, each with the global ranks that had it."""
    ranks: dict[str, list[int]] = {}
    for rank, error in sorted(errors.items()):
        if error:
            ranks.setdefault(error, []).append(members[rank])
    return [f"on {name_ranks(where)}: {error}" for error, where in list(ranks.items())[:3]]
