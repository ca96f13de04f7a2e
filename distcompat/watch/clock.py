"""Estimates the offset between this host's clock and rank 0's, through the store."""

import math
import time

from distcompat.watch.snapshot import Clock

BEAT = 0.1
"""Rank 0 posts its time at each multiple of this many seconds."""
_FINEST = 0.002
_DRIFT = 1e-5


class ClockEstimate:
    """Estimates the clock's offset from the freshest reading of rank 0's posted time.

    A reading is stale by the time since rank 0 last posted. So each reading is timed to come one
    step sooner after a posting than the best reading so far. If it sees that posting, it is the new
    best. If not, the best one was already accurate to within that step.
    """

    def __init__(self) -> None:
        self.readings = 0
        self._lead, self._step, self._read_at = math.inf, BEAT / 2, time.monotonic()

    def until_next_reading(self) -> float:
        """Return the seconds to sleep before the next reading."""
        return (self._lead - self._step - time.monotonic()) % BEAT if self.readings else 0.0

    def read(self, posted: bytes) -> None:
        """Update the estimate with rank 0's posted time. Call this as soon as it has been read."""
        now = time.monotonic()
        try:
            lead = now - float(posted[:32])
        except ValueError:
            return
        if not math.isfinite(lead):
            return
        self._lead += _DRIFT * (now - self._read_at)
        is_fresher = lead < self._lead - self._step / 4
        self._step = min(max(self._step * (1.25 if is_fresher else 0.5), _FINEST), BEAT / 2)
        self._lead, self._read_at, self.readings = min(self._lead, lead), now, self.readings + 1

    def clock(self) -> Clock:
        return Clock(True, self._lead, 2 * self._step + _FINEST) if self.readings else Clock()
