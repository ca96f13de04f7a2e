"""Lists at exit the repairs that would have been made, for ``DISTCOMPAT=observe``."""

import logging
import multiprocessing.util

from distcompat.groups.registry import Registry
from distcompat.groups.repairs import repairs_of
from distcompat.intercept.ledger import Ledger, Patch

logger = logging.getLogger("distcompat")


def list_at_exit(ledger: Ledger, registry: Registry) -> None:
    """Have the list logged when this process exits. Call this on the job's first rank."""
    if __name__ not in ledger:
        # Unlike atexit, this also runs in a rank that multiprocessing has forked, and in no child.
        finalizer = multiprocessing.util.Finalize(None, _list, (registry,), exitpriority=0)
        ledger.record(__name__, Patch("exit", "to list what was observed", finalizer.cancel))


def _list(registry: Registry) -> None:
    repairs = repairs_of(registry)
    lines = "".join(f"\n  {repair}" for repair in repairs)
    what = (
        f"these calls would have been repaired:{lines}" if repairs else "no call needed a repair."
    )
    logger.warning("distcompat: DISTCOMPAT=observe repaired nothing. On rank 0, %s", what)
