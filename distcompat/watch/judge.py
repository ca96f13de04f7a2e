"""Turns the ranks' snapshots into findings.

The judge is a pure function, so a test can describe a job of any size as a table.
"""

from collections.abc import Collection

from distcompat.watch.census import SOON, Census
from distcompat.watch.differences import differences
from distcompat.watch.drift import drifts
from distcompat.watch.findings import Finding, FindingId
from distcompat.watch.hangs import Hang


def judge(census: Census, reported: Collection[str] = ()) -> list[Finding]:
    """Return the findings whose keys are not among those ``reported``."""
    found = list(differences(census, reported))
    if any(one.ended or census.has_waited(rank, SOON) for rank, one in census.snapshots.items()):
        hang = Hang(census)
        # Calls that differ explain any hang, except that a rank may also be late.
        if any(finding.id is FindingId.CALLS_DIFFER for finding in found):
            cause = hang.late(calls_differ=True)
        else:
            cause = hang.ended() or hang.late() or hang.silent() or hang.cycle() or hang.stuck()
        found += filter(None, [cause])
    if f"{FindingId.REPLICAS_DIFFER}/" not in reported:
        found += drifts(census)
    return [finding for finding in found if finding.key not in reported]
