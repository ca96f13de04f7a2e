"""Staging: running a call on copies, when the group has no backend for the tensors' device.

The backend sees the same call either way, so ranks may keep their tensors on different devices.
Every copy blocks the host, so any stream can use a result once it has been copied back.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distcompat.c10d import devices
from distcompat.fallbacks import layout
from distcompat.plan.calls import Call


@dataclass(frozen=True)
class Target:
    """The device that a staged call's tensors are copied to."""

    device: torch.device
    keeps_strides: bool
    """Whether the copy of a dense tensor keeps its strides.

    A peer that runs stock torch sends such a tensor in the order of its memory.
    """

    def blank(self, template: Tensor) -> Tensor:
        with torch.inference_mode(False):  # Another thread may write to it.
            blank = layout.blank(template, device=self.device)
        if self.keeps_strides and layout.is_dense(template):
            return blank.as_strided(template.shape, template.stride())
        return blank

    def copy(self, tensor: Tensor) -> Tensor:
        return layout.copy(writable(tensor), self.blank(tensor))

    def stage(self, call: Call) -> Call:
        """Return the same call on copies of its tensors on the target device."""
        inputs = list(map(self.copy, call.inputs))
        make = self.copy if call.may_write_a_part else self.blank
        outputs = inputs if call.in_place else list(map(make, call.outputs))
        factor = call.factor
        if isinstance(factor, Tensor) and factor.device.type != self.device.type:
            factor = factor.item()  # A copy would have to outlive the backend's kernel.
        return call.but(inputs=inputs, outputs=outputs, factor=factor, owns_inputs=True)

    def copy_back(self, results: list[Tensor], outputs: list[Tensor]) -> None:
        """Copy a staged call's results into the script's output tensors."""
        for result, output in zip(results, outputs, strict=True):
            layout.copy(result, writable(output))
        # With no copy to block on, block here: on a CPU, wait() means that the data was sent.
        if not outputs:
            devices.wait_for_stream(self.device)


def writable(tensor: Tensor) -> Tensor:
    """Return an alias of the tensor that can be written to, even if it is an inference tensor."""
    with torch.inference_mode(False):
        return layout.alias(tensor)
