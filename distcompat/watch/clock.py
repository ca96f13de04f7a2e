"""Estimating how far this host's clock is from rank 0's, through the store."""

import math
import time

from distcompat.watch.snapshot import Clock

BEAT = 0.1
"""Rank 0 posts its time at each multiple of this many seconds."""
_FINEST = 0.002
_DRIFT = 1e-5


class ClockEstimate:
    """A reading is as stale as the time since rank 0's last beat, so the freshest one is the best.

    Each is timed to come a step sooner after a beat than the best so far. If it finds that beat,
    the best was too stale. If not, it was within that step.
    """

    def __init__(self) -> None:
        self.readings = 0
        self._lead, self._step, self._read_at = math.inf, BEAT / 2, time.monotonic()

    def until_next_reading(self) -> float:
        return (self._lead - self._step - time.monotonic()) % BEAT if self.readings else 0.0

    def read(self, posted: bytes) -> None:
        """Call this with rank 0's time, as soon as that has come from the store."""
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
