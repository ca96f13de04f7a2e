"""The stage `probe`: turn distcompat on, and see what it repairs. Only in the doctor's child."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

import distcompat
from distcompat.api import install
from distcompat.c10d import process_groups, versions
from distcompat.doctor.run.connection import Connection
from distcompat.doctor.run.stages import Skip
from distcompat.doctor.sweep import table, witnesses
from distcompat.doctor.sweep.orders import WORLD, Leader
from distcompat.doctor.sweep.schedule import SMALL_PARTS
from distcompat.doctor.sweep.table import Row
from distcompat.doctor.sweep.team import Team
from distcompat.environment.settings import read_settings
from distcompat.errors import UnsupportedError
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.faults.traits import traits_of
from distcompat.plan.cells import Cell
from distcompat.plan.notices import NoticeKind
from distcompat.plan.verdicts import TRIED
from distcompat.probe import ordinary

# About how many calls each makes.
_FULL_GRID, _AS_GLOO_STARTS, _IN_PLACE = 4000, 600, 100
_ALWAYS = 2.0
"""Seconds. With less left than that, it is not the backend that is slow."""
_FAILURE = re.compile("probe failed|nothing is repaired|there is no probe", re.IGNORECASE)


def run(
    team: Team, link: Connection, rows: list[Row], seconds_left: Callable[[], float]
) -> dict[str, Any]:
    """Run as much of the probe as there is time for, and return the stage's result."""
    each = witnesses.seconds_a_call(rows)
    least = _AS_GLOO_STARTS if traits_of(_backend(link)).probes_privately else _IN_PLACE
    fits = [calls * each < max(_ALWAYS, seconds_left()) for calls in (least, _FULL_GRID)]
    may_probe, thorough = team.agree(None, lambda _: fits)
    too_slow = f"a call takes {1e3 * each:.0f} ms, so the full grid needs a longer --timeout"
    if not may_probe:
        raise Skip(too_slow)
    logging.getLogger("distcompat").disabled = True
    install.turn_on(thorough=thorough)
    with contextlib.suppress(UnsupportedError):  # Some groups are probed only at a collective.
        dist.all_reduce(torch.zeros(1, device=team.device))
    repaired = team.follow(_recheck(link, rows))
    if team.rank:
        return {}
    detail = {} if thorough else {"detail": f"only a job's own calls; {too_slow}"}
    return detail | outcome(team.device.type, repaired)


def outcome(device_type: str, repaired: list[Cell] | None) -> dict[str, Any]:
    """Return the stage's result, once the probe has run."""
    found = distcompat.capabilities().to_dict()
    found["backends"] = [b for b in found["backends"] if b["device"] == device_type]
    # The doctor judges known faults and differences between ranks itself, with more facts.
    installation = install.current()
    notices = installation.notices if installation else []
    warnings = [notice.text for notice in notices if notice.kind is NoticeKind.OTHER]
    result: dict[str, Any] = {"capabilities": found, "repaired": repaired}
    result["warnings"] = [text for text in warnings if not _FAILURE.search(text)]
    was_tried = any(row["evidence"] == TRIED for b in found["backends"] for row in b["verdicts"])
    if failures := [text for text in warnings if _FAILURE.search(text)]:
        result["failed"] = " ".join(failures)
    elif not was_tried and not read_settings().probe:
        result["skipped"] = "DISTCOMPAT_PROBE=0 is set, so the catalogue decides"
    elif not was_tried:
        result["failed"] = f"The probe gave no verdict. {' '.join(found['notes'])}"
    return result


def distrusted(link: Connection, cells: Iterable[Cell]) -> set[Cell]:
    """Return the calls among ``cells`` that a job avoids because of a known fault."""
    situation = Situation(_backend(link), link.device.type, versions.all_versions(link.names))
    verdicts = catalogue.judge(cells, {}, [situation])
    return {cell for cell, verdict in verdicts.items() if verdict.is_gap}


def _backend(link: Connection) -> str:
    names = process_groups.backends(process_groups.default_group())
    return names.get(link.device.type, link.backend)


def _recheck(link: Connection, rows: list[Row]) -> Leader[list[Cell]]:
    """Return the sweep's wrong calls that distcompat would repair in any job.

    The doctor's probe tries more than a job's, and may have met by luck a fault that comes and
    goes. So only the calls that a job is sure to repair are run again.
    """
    traits = traits_of(_backend(link))
    tried = {trial.cell for trial in ordinary.trials(link.size, traits)}
    sure = distrusted(link, table.CELLS) | {
        row.cell
        for row in rows
        if row.bytes <= table.bytes_of(row.cell, max(SMALL_PARTS), link.size)
        if 0 < row.wrong_calls == row.calls
        if row.cell in tried or not traits.catalogue_decides
    }
    series = [
        witness.on(link.size, witness.repeats)
        for witness in witnesses.wrong((row for row in rows if row.cell in sure), link.size)
    ]
    if not series:
        return []
    readings = yield {WORLD: series}
    failed = {
        one.cell
        for found in readings.values()
        for one, reading in zip(series, found, strict=True)
        if reading.wrong_calls or reading.refused
    }
    return [one.cell for one in series if one.cell not in failed]
