"""One rank's checks. This runs only in the doctor's child."""

import contextlib
import copy
import os
import socket
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

import distcompat
from distcompat.api import install
from distcompat.c10d import devices, hardware, no_device, process_groups, versions
from distcompat.doctor.checks import cures, probe_check
from distcompat.doctor.loading import load
from distcompat.doctor.run import guard
from distcompat.doctor.run.aborts import Kind
from distcompat.doctor.run.connection import Connection
from distcompat.doctor.run.stages import Skip, Stage
from distcompat.doctor.run.task import Task
from distcompat.doctor.sweep import schedule, witnesses
from distcompat.doctor.sweep.calls import Buffers, Caller
from distcompat.doctor.sweep.isolation import Isolation
from distcompat.doctor.sweep.orders import Series
from distcompat.doctor.sweep.table import CELLS, Row
from distcompat.doctor.sweep.team import Team
from distcompat.environment.versions import release
from distcompat.errors import DistCompatError
from distcompat.plan.cells import Cell, Collective, Op
from distcompat.probe.quiet import without_preemption

_REPEATS, _LEAST_REPEATS, _ELEMENTS, _SLEEP = 20, 3, 1 << 16, 0.005
_CALLS_IN_A_REPEAT = 6
_TOLERANCE = 1e-3
_FIRST_CALLS = (
    Cell(Collective.ALL_REDUCE, Op.SUM, "float32"),
    Cell(Collective.BROADCAST, None, "float32"),
)

Data = dict[str, Any]


class RankChecks:
    """The stages that one rank goes through, on any backend but XLA."""

    def __init__(self, task: Task, import_seconds: float, say: Callable[..., None]) -> None:
        warnings.simplefilter("ignore", FutureWarning)  # torch is renaming its collectives.
        self._task, self._import_seconds, self._say = task, import_seconds, say
        self._link = link = Connection(task)
        self._rank, self._size, self._device = link.rank, link.size, link.device
        self._nodes: list[list[int]] = []
        self._node_groups = contextlib.ExitStack()
        self._rows = [load(Row, row) for row in task.rows]
        """The sweep's, on rank 0."""

    def facts(self) -> Data:
        """Return the result of the stage `device`."""
        is_on_a_cpu = self._device.type == "cpu"
        return {
            "backend": self._link.backend,
            "device": self._device.type,
            "versions": versions.all_versions(self._link.names),
            "ranks": self._size,
            "devices": 0 if is_on_a_cpu else devices.count(self._device.type),
            "no_device": no_device.of_this_build() if is_on_a_cpu else "",
            "spare": self._rank >= self._size,
            "has_store": self._link.has_store,
            "hardware": hardware.by_name(self._device),
        }

    def stages(self) -> list[tuple[str, Callable[[], Data]]]:
        """Return the stages that this rank has still to run, in order."""
        first = [(Stage.WITHIN, self._within), (Stage.ACROSS, self._across)]
        if any(traits.first_call_needs_all_ranks for traits in self._link.traits):
            first.reverse()
        everything = [
            (Stage.RENDEZVOUS, self._meet),
            *first,
            (Stage.SWEEP, self._sweep),
            (Stage.ISOLATION, self._isolate),
            (Stage.PROBE, self._probe),
            (Stage.FSDP2, self._fsdp2),
            (Stage.TIMING, self._time),
        ]
        is_spare = self._rank >= self._size
        return [stage for stage in everything if not is_spare and stage[0] not in self._task.done]

    def _budget(self, share: float) -> Callable[[], float]:
        """Return a function that gives the seconds that a stage has left.

        Time is kept back so that a slow job still gets through the later stages. Those mostly
        compute and import, so they take a few times as long as `import torch` did.
        """
        left = self._task.deadline - time.monotonic()
        end = time.monotonic() + share * max(left / 4, left - 2.5 * self._import_seconds)
        return lambda: end - time.monotonic()

    def _meet(self) -> Data:
        def by_node(nodes: dict[int, Any]) -> list[list[int]]:
            ranks: dict[str, list[int]] = {}
            for rank, node in sorted(nodes.items()):
                ranks.setdefault(node, []).append(rank)
            return list(ranks.values())

        def tell(text: str) -> None:
            self._say(kind="doing", text=text)

        link = self._link
        with without_preemption():
            consensus = link.open()
        self._team = Team(
            self._rank, self._size, self._device, consensus, link.timeout, tell, link.has_store
        )
        self._nodes = self._team.agree(_node(), by_node)
        if self._task.attempt:
            guard.stand_guard(
                type(process_groups.default_group()),
                [Kind(*kind) for kind in self._task.left_out],
                lambda kind: self._say(kind="calling", call=kind),
            )
        return {"ranks": self._size, "nodes": len(self._nodes), "host": socket.gethostname()}

    def _within(self) -> Data:
        if len(self._nodes) == 1:
            return self._first_calls(self._nodes[0], None)
        # They are kept for now: waiting for the others would hide which node is stuck.
        index, group = self._node_groups.enter_context(self._team.groups(self._nodes))
        return self._first_calls(self._nodes[index or 0], group)

    def _across(self) -> Data:
        if len(self._nodes) == 1:
            raise Skip("all ranks are on one node")
        return self._first_calls(list(range(self._size)), None)

    def _first_calls(self, members: list[int], group: Any) -> Data:
        """Make a small all-reduce and a broadcast.

        Raise only if the group does not work at all, since the sweep explains a wrong value better.
        """
        caller, refused, wrong = Caller(group, members, Buffers(self._device)), [], ""
        for cell in _FIRST_CALLS:
            reading = caller.run(Series(cell, schedule.SMALL_PARTS[-1], 2), 0)
            refused += [reading.refused] if reading.refused else []
            if len(refused) == len(_FIRST_CALLS) or cures.is_a_lost_connection(reading.refused):
                raise DistCompatError(f"{cell.collective} failed: {reading.refused}")
            if reading.example:
                wrong = wrong or f"in {cell.collective}, {reading.example}"
        return {"wrong": wrong}

    def _sweep(self) -> Data:
        def keep(rows: list[Row]) -> None:
            self._say(kind="rows", rows=list(map(asdict, rows)))

        task, cells = self._task, list(CELLS)
        if any(traits.aborts_on_refusal for traits in self._link.traits):
            cells = [c for c in cells if c not in probe_check.distrusted(self._link, cells)]
        steps = schedule.steps(task.max_size, self._size, cells)
        place = self._size, self._device.type
        plan = schedule.Schedule(steps, *place, task.repeats, self._budget(0.5), keep)
        is_whole = self._team.follow(plan.lead())
        self._rows = list(plan.rows.values())
        reached = all(key in plan.rows for key in steps[-1].items())
        return {"is_whole": is_whole, "has_all_sizes": reached}

    def _isolate(self) -> Data:
        found = witnesses.for_pairs(self._rows, self._size, len(self._nodes))
        if self._size == 1:
            raise Skip("there is one rank")
        if not self._team.agree(None, lambda _: bool(found)):
            raise Skip("the sweep was neither wrong nor slow")
        isolation = Isolation(found, self._nodes, self._budget(0.6))
        places = self._team.follow(isolation.lead()) or []
        return {"places": list(map(asdict, places)), "rounds": isolation.rounds}

    def _probe(self) -> Data:
        seconds = self._budget(0.8)
        self._team.agree(None, len)
        self._node_groups.close()
        return probe_check.run(self._team, self._link, self._rows, seconds)

    def _filled(self, length: int, value: float) -> torch.Tensor:
        return torch.full([length], float(value), device=self._device)

    def _fsdp2(self) -> Data:
        """Compare FSDP2's gradients with a single process's.

        Try the default divide factor, and the one that torchtitan sets.
        """
        if (release(torch.__version__) or (3,)) < (2, 8):
            raise Skip(f"needs torch 2.8, and this is {torch.__version__}")
        if install.current() is None:
            raise Skip("needs the probe")
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh, errors = init_device_mesh(self._device.type, (self._size,)), []
        for factor in (None, 1.0):
            torch.manual_seed(0)
            layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8, bias=False)
            single = torch.nn.Sequential(*layers).to(self._device)
            model: Any = copy.deepcopy(single)
            for module in (model[0], model):
                fully_shard(module, mesh=mesh)
                if factor:
                    module.set_gradient_divide_factor(factor)
            batch = torch.randn(self._size, 4, 8).to(self._device)
            (single(batch).square().sum() / (factor or self._size)).backward()
            model(batch[self._rank]).square().sum().backward()
            for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
                assert theirs.grad is not None
                right = theirs.grad
                errors.append((ours.grad.full_tensor() - right).abs().max() / right.abs().max())
        error = torch.stack(errors).max().item()
        if not error < _TOLERANCE:
            raise DistCompatError(f"the gradients differ from a single process's by {error:.2g}")
        return {"error": error}

    def _time(self) -> Data:
        """Return the mean milliseconds of an all-reduce, a ring permute and a sleep's overrun."""
        tensor, received = self._filled(_ELEMENTS, 0), self._filled(_ELEMENTS, 0)
        peers = (self._rank + 1) % self._size, (self._rank - 1) % self._size

        def permute() -> None:
            sides = zip((dist.isend, dist.irecv), (tensor, received), peers, strict=True)
            for work in dist.batch_isend_irecv([dist.P2POp(*side) for side in sides]):
                work.wait()

        actions = {
            "all_reduce": lambda: dist.all_reduce(tensor),
            "pause": lambda: time.sleep(_SLEEP),
        }
        may_send = install.current() and not distcompat.capabilities().verdict("send").is_broken
        if self._size > 1 and may_send:
            actions["permute"] = permute
        each = _CALLS_IN_A_REPEAT * witnesses.seconds_a_call(self._rows)
        fitting = (self._task.deadline - time.monotonic()) / 2 // max(each, 1e-6)
        repeats = self._team.agree(None, lambda _: max(_LEAST_REPEATS, min(_REPEATS, int(fitting))))
        self._team.consensus.close()
        totals = dict.fromkeys(actions, 0.0)
        for index in range(repeats + 1):  # The first makes the connections.
            for name, action in actions.items():
                dist.all_reduce(received[:1])
                received[0].item()
                start = time.perf_counter()
                action()
                received[0].item()
                if index > 0:
                    totals[name] += time.perf_counter() - start
        totals["pause"] -= _SLEEP * repeats
        dist.all_reduce(received[:1])
        return {name: round(1e3 * total / repeats, 3) for name, total in totals.items()}


def _node() -> str:
    """Return a name for this rank's node.

    Containers on one host may share its name and still talk through a network, so the network
    namespace is part of it.
    """
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    return f"{socket.gethostname()} {namespace}"
