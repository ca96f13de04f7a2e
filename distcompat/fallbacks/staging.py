"""Staging: a call on tensors that the group has no backend for is made on copies that it has.

The call on the wire stays the same, so members may differ in where their tensors are. Every copy
blocks the host, so a result that has arrived is there for any stream.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distcompat.c10d import devices
from distcompat.fallbacks import layout
from distcompat.plan.calls import Call


@dataclass(frozen=True)
class Target:
    device: torch.device
    keeps_strides: bool
    """For a peer that may run stock torch, which sends a dense tensor's memory as it lies."""

    def blank(self, like: Tensor) -> Tensor:
        with torch.inference_mode(False):  # Another thread may write to it.
            blank = layout.blank(like, device=self.device)
        if self.keeps_strides and layout.is_dense(like):
            return blank.as_strided(like.shape, like.stride())
        return blank

    def copy(self, tensor: Tensor) -> Tensor:
        return layout.copy(writable(tensor), self.blank(tensor))

    def stage(self, call: Call) -> Call:
        """Return the same call on copies."""
        inputs = list(map(self.copy, call.inputs))
        make = self.copy if call.may_write_a_part else self.blank
        outputs = inputs if call.in_place else list(map(make, call.outputs))
        factor = call.factor
        if isinstance(factor, Tensor) and factor.device.type != self.device.type:
            factor = factor.item()  # A copy would have to outlive the backend's kernel.
        return call.but(inputs=inputs, outputs=outputs, factor=factor, owns_inputs=True)

    def copy_back(self, results: list[Tensor], outputs: list[Tensor]) -> None:
        for result, output in zip(results, outputs, strict=True):
            layout.copy(result, writable(output))
        if not outputs:  # As for any CPU tensor, wait means that it has been sent.
            devices.wait_for_stream(self.device)


def writable(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return layout.alias(tensor)
