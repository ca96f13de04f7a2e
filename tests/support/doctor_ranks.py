"""The doctor's stages on real ranks, without the seconds that starting its own children takes."""

import ctypes
import json
import os
import tempfile
import time

from ranks import on_hosts, run

from distcompat.doctor.checks import diagnosis
from distcompat.doctor.checks.rank_checks import RankChecks
from distcompat.doctor.report.model import DoctorReport
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.stages import Skip, Stage
from distcompat.doctor.run.task import Task

KIB, MIB = 1 << 10, 1 << 20


def examine(
    size, backend="faulty", until=Stage.ISOLATION, env=None, places=None, prepare=int, **sweep
):
    """The report on ``size`` ranks. ``env`` holds `faulty`'s faults.

    ``places`` gives each rank a host's number and a network namespace.
    Each first calls ``prepare``.
    """
    later = list(Stage)[list(Stage).index(until) + 1 :]
    with tempfile.TemporaryDirectory() as folder:
        start = {"init_method": f"file://{folder}/store", "done": later}
        task = Task(backend, 80, time.monotonic() + 80, **start, **sweep)
        events = run(_stages, size, task, places, prepare, env=env)
    ranks = {rank: Progress("host") for rank in range(size)}
    for rank, progress in ranks.items():
        for event in json.loads(events[rank]):
            progress.apply(event)
    report = DoctorReport("a test")
    diagnosis.judge_ranks(report, ranks, False, ())
    return report, ranks


def _stages(rank, task, places, prepare):
    import faulty  # noqa: F401

    os.environ["LOCAL_RANK"] = str(rank)
    prepare()
    if places:
        host, namespace = places[rank]
        on_hosts(host, 1)
        with open(f"/run/netns/{namespace}") as file:
            assert not ctypes.CDLL(None).setns(file.fileno(), 0)
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    events = []
    checks = RankChecks(task, 0, lambda **event: events.append(event))
    first = [(Stage.IMPORT, dict), (Stage.DEVICE, checks.facts)]
    for name, action in [*first, *checks.stages()]:
        try:
            data = action()
        except Skip as reason:
            data = {"skipped": str(reason)}
        events.append({"kind": "ended", "stage": name, "data": data})
    events += [{"kind": "ended", "stage": name, "data": {"skipped": "no"}} for name in task.done]
    return json.dumps([*events, {"kind": "finished"}])


def found(report, id):
    return [finding for finding in report.findings if finding.id == id]


def status(report, name):
    (check,) = (check for check in report.checks if check.name == name)
    return check.status
