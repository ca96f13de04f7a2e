"""Estimating how far this host's clock is from rank 0's, through the store."""

import collections
import math
import time

from distcompat.watch.snapshot import Clock

BEAT = 0.1
"""Seconds between rank 0's postings of its time."""
_MOST_READINGS, _FEWEST_READINGS = 64, 8
_ROUND_TRIP = 0.002


class ClockEstimate:
    """A reading is as stale as the time since rank 0's last beat. The freshest one is the best."""

    def __init__(self) -> None:
        self._leads: collections.deque[float] = collections.deque(maxlen=_MOST_READINGS)

    def read(self, posted: bytes) -> None:
        """Call this with rank 0's time, as soon as that has come from the store."""
        try:
            lead = time.monotonic() - float(posted[:32])
        except ValueError:
            return
        if math.isfinite(lead):
            self._leads.append(lead)

    def clock(self) -> Clock:
        leads = sorted(self._leads)
        if not leads:
            return Clock()
        if len(leads) < _FEWEST_READINGS:
            return Clock(True, leads[0], 2 * BEAT)
        # The true offset lies below the freshest reading, about as far as the next ones lie above.
        return Clock(True, leads[0], leads[3] - leads[0] + _ROUND_TRIP)
