"""Turning the stage `timing` into the report's table of times, and into findings. Pure."""

import statistics
from collections.abc import Iterator

from distcompat.doctor.checks.naming import Ranks, where
from distcompat.doctor.loading import load
from distcompat.doctor.report.model import DoctorReport, Finding, Severity, Timing
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.stages import Stage
from distcompat.faults import catalogue

_TAIL_FACTOR, _TAIL_MILLISECONDS = 4, 10.0
_OVERRAN = "a short sleep overran by"
_AS_MUCH, _AS_MUCH_ON_A_CPU = 0.9, 2.5
"""A CPU's replicas have no links, and a sound permute there costs about one all-reduce."""
_FEWEST_FOR_A_RING = 4
"""Among fewer, a ring all-reduce sends little more over each link than a permute does."""


def judge(report: DoctorReport, ranks: Ranks) -> None:
    """Add the ranks' times and the findings on them.

    On XLA a process may have several replicas, and each of them gets a row.
    """
    results = {rank: progress.results.get(Stage.TIMING, {}) for rank, progress in ranks.items()}
    report.timings = [
        load(Timing, {"permute": None, "rank": rank, **times, "host": ranks[rank].host})
        for rank, result in results.items()
        if "pause" in result
        for times in result.get("replicas", [result])
    ]
    first = results.get(0, {})
    pause = "a short sleep and tracing took an extra" if "replicas" in first else _OVERRAN
    report.add(*_long_tails(report.timings, pause))
    if "costs" in first and len(report.timings) >= _FEWEST_FOR_A_RING:
        is_on_a_cpu = ranks[0].results[Stage.DEVICE]["platform"] == "CPU"
        share = _AS_MUCH_ON_A_CPU if is_on_a_cpu else _AS_MUCH
        report.add(*_costly_permute(share, **first["costs"]))


def _costly_permute(share: float, all_reduce: float, permute: float) -> Iterator[Finding]:
    """Warn if a permute costs ``share`` of an all-reduce, or more.

    Both times are the least milliseconds that the call has added to a step.
    """
    if permute >= share * all_reduce > 0:
        fault = catalogue.BY_ID["neuron-permute-as-all-reduce"]
        yield Finding(
            "slow-permute",
            Severity.WARNING,
            f"A ring permute takes {permute:.2f} ms, and an all-reduce of the same tensor "
            f"{all_reduce:.2f} ms. It moves far less, so the compiler may have made an all-reduce "
            f"of it, as in {fault.id}.",
            "Try another release of the compiler, and tell its vendor.",
        )


def _long_tails(timings: list[Timing], words_for_a_pause: str) -> Iterator[Finding]:
    """Warn of the ranks that are much slower than the median rank.

    A slow rank makes the others wait in a collective, so each rank's own pauses are judged first.
    """
    ranks = {timing.rank: Progress(timing.host) for timing in timings}
    names = {
        "pause": words_for_a_pause,
        "permute": "a ring permute took",
        "all_reduce": "an all-reduce took",
    }
    for measure, words in names.items():
        times = {t.rank: value for t in timings if (value := getattr(t, measure)) is not None}
        usual = statistics.median_low(times.values()) if times else 0
        slow = [
            r for r, value in times.items() if value > _TAIL_FACTOR * usual + _TAIL_MILLISECONDS
        ]
        if slow:
            yield Finding(
                "long-tail",
                Severity.WARNING,
                f"On {where(slow, ranks)}, {words} up to {max(times.values()):.1f} ms; the "
                f"median rank needs {usual:.1f} ms. Every step waits for the slowest rank.",
                "Look there for other processes, a bad CPU binding or a slow link.",
            )
            return
