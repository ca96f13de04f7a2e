"""How a group's members agree: each sends a message, and all get one decision."""

import contextlib
import json
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from distcompat.errors import DistCompatError, ProbeError, name_ranks, summarize

Decide = Callable[[dict[int, Any]], Any]
"""From the messages by group rank to the decision. Both must survive JSON."""

# What to tell the user when a member does not come, by what is known of that member.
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
    @property
    def name(self) -> str:
        """The same on all members after the first round, and never used again."""

    def agree(
        self, message: Any, decide: Decide, timeout: float, among: Collection[int] | None = None
    ) -> Any:
        """Every member calls this and gets the decision. Only those ``among`` are waited for."""

    def abandon(self, reason: str, timeout: float) -> None:
        """Instead of the remaining rounds: make them raise `ProbeError` on the others."""

    def close(self) -> None: ...


@contextlib.contextmanager
def abandoning(consensus: Consensus, timeout: float) -> Iterator[None]:
    """Turn an error on this rank alone into a `ProbeError` on every member."""
    try:
        yield
    except (DistCompatError, ProbeError):
        raise  # Every member has raised the same.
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
    """The first few distinct errors, each with the global ranks that had it."""
    ranks: dict[str, list[int]] = {}
    for rank, error in sorted(errors.items()):
        if error:
            ranks.setdefault(error, []).append(members[rank])
    return [f"on {name_ranks(where)}: {error}" for error, where in list(ranks.items())[:3]]
