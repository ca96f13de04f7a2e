"""Measures, now and then, the parameters that should be equal on several ranks.

A measure is taken as an optimizer's step begins, when every wrapper of the previous step has
finished. Its sums are computed on the device, and are read at a later step, once they have reached
the host.
"""

import collections
import contextlib
import hashlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import devices, replication, transfers
from distcompat.c10d.replication import Replica, Wrapped
from distcompat.watch import sites
from distcompat.watch.recorder import Recorder
from distcompat.watch.snapshot import FIGURES, Measure

_EARLY, _EVERY = (0, 1, 3, 7, 15, 31, 47), 64
"""The early steps at which the parameters are measured, and the interval after those."""
_MOST_MEASURES, _MOST_PARAMETERS, _ANSWERS = 32, 4096, 3
_NOT_FINITE = 1e300
_BYPASSED = (
    "No forward pass has gone through DDP, so no gradient was averaged. Call the DDP wrapper "
    "itself, and not its .module or the model that it was given."
)
_CHANGED = (
    "It was moved, cast or replaced after the model was wrapped in DDP, which then no longer "
    "averages its gradient. Do that before wrapping."
)


@dataclass
class _Stepper:
    """What we know of one optimizer."""

    optimizer: "weakref.ref[Any]"
    is_nested: bool
    """Whether another optimizer steps this one, and so may give each rank different parameters."""
    steps: int = 0
    number: int | None = None
    """The optimizer's position among those that have replicated parameters."""
    models: list[Wrapped] = field(default_factory=list)
    forwards: int = 0
    clock: int = -1
    """Counts DDP's forward passes, and the steps that follow none.

    Unlike ``steps``, this stays equal across ranks when one of them skips a step.
    """

    def parameters(self) -> list[Tensor]:
        groups = getattr(self.optimizer(), "param_groups", ())
        return [parameter for group in groups for parameter in group["params"]]

    def tick(self) -> bool:
        """Advance the clock for one step, and return whether it is time to measure."""
        earlier, forwards = self.clock, sum(model.forwards for model in self.models)
        self.clock += max(forwards - self.forwards, 1)
        self.forwards = forwards
        is_early = any(earlier < due <= self.clock for due in _EARLY)
        return is_early or earlier // _EVERY < self.clock // _EVERY


@dataclass
class _Reading:
    """One measure, with the parameters that it covers."""

    key: str
    measure: Measure
    """Has no figures until ``copy`` has reached the host."""
    parameters: list["weakref.ref[Tensor]"]
    copy: transfers.HostCopy | None
    digest: str = ""
    answers: int = 0


class Replicas:
    """Takes and keeps the measures of this rank's replicated parameters."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steppers: dict[int, _Stepper] = {}
        self._numbered = 0
        self._readings: collections.deque[_Reading] = collections.deque(maxlen=_MOST_MEASURES)
        self._pending: list[_Reading] = []
        self._lock = threading.Lock()
        self.steps = 0
        """The most steps that any optimizer has taken."""
        self.site = ""
        self.serial = 0
        """Grows with each new measure."""
        self.checked: list[str] = []

    def before_step(self, optimizer: Any) -> None:
        """Count an optimizer's step, and measure its parameters if that is due."""
        stepper = self._steppers.get(id(optimizer)) or self._meet(optimizer)
        if stepper.is_nested:
            return
        if self._pending:
            self.collect()
        if stepper.steps:  # With a closure, the first step's last forward pass is yet to come.
            for model in stepper.models:
                model.note_step()
        if stepper.tick():
            # Early steps count as progress even with no replicas, so that rounds are held for them.
            self.serial += stepper.steps < 3 * _EVERY
            self._find_models(stepper)
            self._measure_optimizer(stepper, check="")
        stepper.steps += 1
        self.steps = max(self.steps, stepper.steps)

    def _meet(self, optimizer: Any) -> _Stepper:
        """Start tracking an optimizer, until it is garbage collected."""
        address, steppers = id(optimizer), self._steppers  # An optimizer need not have a hash.
        held = weakref.ref(optimizer, lambda _: steppers.pop(address, None))
        stepper = steppers[address] = _Stepper(held, replication.is_in_two_steps())
        self.site = self.site or sites.site_of(sys._getframe())
        return stepper

    def _find_models(self, stepper: _Stepper) -> None:
        stepper.models = self._recorder.models.holding(stepper.parameters())
        stepper.forwards = sum(model.forwards for model in stepper.models)
        for model in stepper.models:
            model.is_stepped = True

    def measure_now(self, check: str) -> None:
        """Measure all replicated parameters and wait for the result. ``check`` names the moment."""
        keys = []
        for stepper in list(self._steppers.values()):
            if not stepper.is_nested:
                keys += self._measure_optimizer(stepper, check)
        models = self._recorder.models
        keys += self._measure(
            models.replicas(models.unstepped()), "ddp", self.steps, lambda _: check
        )
        self.collect(waits=True)
        self.checked = keys

    def _measure_optimizer(self, stepper: _Stepper, check: str) -> list[str]:
        found = self._recorder.models.replicas(stepper.parameters())
        if found and stepper.number is None:
            stepper.number = self._numbered = self._numbered + 1
        return self._measure(
            found, stepper.number, stepper.steps, lambda one: check or self._moment(stepper, one)
        )

    def _moment(self, stepper: _Stepper, replica: Replica) -> object:
        """Return a value that is equal on two ranks only if both have trained equally far."""
        tracks, device = self._recorder.tracks, replica.local.device
        found = [tracks.log_for(id(group), device) for group in replica.groups] if tracks else []
        counts = [log.counter() - log.skew for log in found if log and log.is_counted]
        return stepper.clock, replica.forwards, counts or stepper.steps

    def _measure(
        self,
        found: Iterable[Replica],
        owner: object,
        steps: int,
        moment: Callable[[Replica], object],
    ) -> list[str]:
        """Start a measure for each set of ranks and device in ``found``, and return their keys.

        A key has two parts: which parameters are measured, and at which ``moment``.
        """
        by_place: dict[object, list[Replica]] = {}
        for replica in found:
            by_place.setdefault((replica.ranks, replica.local.device), []).append(replica)
        keys = []
        for alike in by_place.values():
            alike, device = alike[:_MOST_PARAMETERS], alike[0].local.device
            if devices.is_capturing(device.type):
                continue
            layout = sorted((one.name, *one.local.shape) for one in alike)
            key = f"{_digest((alike[0].ranks, layout, owner))}/{_digest(moment(alike[0]))}"
            causes = {i: _CHANGED for i, one in enumerate(alike) if one.has_changed}
            if steps and alike[0].forwards == 0:
                causes[-1] = _BYPASSED
            copy = transfers.HostCopy(_figures([one.local for one in alike]))
            measure = Measure(len(alike[0].ranks), steps, [], causes)
            parameters = [weakref.ref(one.parameter) for one in alike]
            self._pending.append(_Reading(key, measure, parameters, copy))
            keys.append(key)
        self.collect()
        return keys

    def collect(self, waits: bool = False) -> None:
        """Finish the measures that have reached the host. Only the job's threads may call this."""
        for reading in list(self._pending):
            values = reading.copy.result(waits) if reading.copy else None
            if values is None:
                continue
            with contextlib.suppress(ValueError):
                self._pending.remove(reading)
            figures = [one if math.isfinite(one) else _NOT_FINITE for one in values.tolist()]
            reading.measure, reading.copy = replace(reading.measure, figures=figures), None
            reading.digest = _digest(sorted(reading.measure.rows()))
            with self._lock:
                self._readings.append(reading)
                self.serial += 1

    def tell(self) -> tuple[dict[str, str], dict[str, Measure]]:
        """Return the digests and the measures for this rank's snapshot, by key."""
        with self._lock:
            readings = [one for one in self._readings if one.answers < _ANSWERS]
            readings = list(self._readings)[-max(len(readings), 2, len(self.checked)) :]
        digests = {one.key: one.digest for one in readings}
        return digests, {one.key: one.measure for one in readings}

    def note_answer(self) -> None:
        with self._lock:
            for reading in self._readings:
                reading.answers += 1

    def name(self, key: str, index: int) -> str:
        """Return the name of a measure's parameter ``index``, or "" if it is unknown here."""
        with self._lock:
            found = [one.parameters for one in self._readings if one.key == key]
        parameter = found[0][index]() if found and index < len(found[0]) else None
        return "" if parameter is None else replication.name_of(parameter, self._recorder.models)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _figures(tensors: list[Tensor]) -> Tensor:
    """Return each tensor's `FIGURES`: the sums of its two halves, and its norm.

    One sum would miss a softmax layer's drift, since that layer's gradients sum to zero.
    """
    figures: list[Tensor] = []
    with torch.no_grad():
        for tensor in tensors:
            rows = tensor.reshape(1) if not tensor.dim() else tensor
            dtype = torch.float32 if rows.element_size() <= 4 else None
            figures += [half.sum(dtype=dtype) for half in rows.tensor_split(FIGURES - 1)]
            figures.append(torch.linalg.vector_norm(rows, dtype=dtype))
        return torch.stack([figure.float() for figure in figures])
