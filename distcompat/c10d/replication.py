"""Finds the parameters that should be equal on several ranks: DDP's, and replicated DTensors."""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook")
"""The modules of torch's hooks that leave every rank with the same gradients."""
_FSDP2_GROUP = "_fsdp_param_group.py"


class Replica(NamedTuple):
    """A parameter that should be equal on several ranks, with its local tensor."""

    parameter: Tensor
    local: Tensor
    ranks: tuple[int, ...]
    """The global ranks that should have the same values."""
    groups: tuple[Group, ...]
    name: str = ""
    forwards: int | None = None
    """Under DDP, the number of forward passes whose gradients were averaged."""
    has_changed: bool = False
    """Whether the parameter was moved, cast or replaced after DDP wrapped the model."""


@dataclass(eq=False)
class Wrapped:
    """What is known of one DDP wrapper."""

    model: "weakref.ref[Any]"
    layouts: dict[int, tuple[torch.dtype, torch.device]]
    """The dtype and device of each parameter when the model was wrapped, by the parameter's id."""
    forwards: int = 0
    """The number of forward passes whose gradients are averaged."""
    recent: int = 0
    """The number of forward passes with gradients since the last optimizer step."""
    recently_synced: int = 0
    """How many of those have their gradients averaged."""
    is_stepped: bool = False
    has_stepped_locally: bool = False

    @property
    def is_local(self) -> bool:
        """Whether the model trains under ``no_sync`` on purpose, as in local SGD."""
        return self.has_stepped_locally or (self.recent > 0 and not self.recently_synced)

    def note_step(self) -> None:
        self.has_stepped_locally, self.recent, self.recently_synced = self.is_local, 0, 0


class Models:
    """Keeps track of this process's DDP wrappers."""

    def __init__(self) -> None:
        self._by_reducer: weakref.WeakKeyDictionary[Any, Wrapped] = weakref.WeakKeyDictionary()

    def add(self, model: Any) -> None:
        layouts = {id(one): (one.dtype, one.device) for one in model.module.parameters()}
        self._by_reducer[model.reducer] = Wrapped(weakref.ref(model), layouts)

    @property
    def exist(self) -> bool:
        return bool(self._by_reducer)

    def note_forward(self, reducer: Any) -> None:
        """Call this for each forward pass with gradients."""
        if wrapped := self._by_reducer.get(reducer):
            wrapped.recent += 1

    def note_sync(self, reducer: Any) -> None:
        """Call this for each forward pass whose gradients will be averaged."""
        if wrapped := self._by_reducer.get(reducer):
            wrapped.forwards += 1
            wrapped.recently_synced += 1

    def _live(self) -> Iterator[tuple[Any, Wrapped]]:
        for wrapped in list(self._by_reducer.values()):
            if (model := wrapped.model()) is not None:
                yield model, wrapped

    def holding(self, parameters: Iterable[Tensor]) -> list[Wrapped]:
        """Return the wrappers whose models have any of these parameters."""
        ids = set(map(id, parameters))
        return [w for model, w in self._live() if not ids.isdisjoint(map(id, model.parameters()))]

    def unstepped(self) -> list[Tensor]:
        """Return the parameters of the models that no optimizer has been seen to step."""
        models = [model for model, wrapped in self._live() if not wrapped.is_stepped]
        return [parameter for model in models for parameter in model.module.parameters()]

    def names(self) -> dict[int, str]:
        found = (model.module.named_parameters() for model, _ in self._live())
        return {id(parameter): name for named in found for name, parameter in named}

    def replicas(self, parameters: Iterable[Tensor]) -> list[Replica]:
        """Return those of these trained parameters that should be equal on several ranks."""
        trained = {id(one): one for one in parameters if one.requires_grad}
        found = dict(self._under_ddp(trained))
        meshes: dict[object, tuple[tuple[int, ...], tuple[Group, ...]]] = {}
        for address, parameter in trained.items():
            if address not in found and hasattr(parameter, "placements"):
                layout = id(parameter.device_mesh), parameter.placements  # type: ignore[attr-defined]
                meshes[layout] = meshes.get(layout) or _replicated_over(parameter)
                found[address] = Replica(parameter, _local(parameter), *meshes[layout])
        return [
            one for one in found.values() if one and len(one.ranks) > 1 and _is_plain(one.local)
        ]

    def _under_ddp(self, trained: dict[int, Tensor]) -> Iterator[tuple[int, Replica | None]]:
        """Yield the id and `Replica` of each trained DDP parameter, or None if DDP ignores it."""
        for model, wrapped in self._live():
            group = model.process_group
            is_ours = process_groups.is_registered(group) and process_groups.is_made_by_torch(group)
            is_meant = is_ours and not wrapped.is_local and _keeps_replicas_equal(model)
            ranks = tuple(sorted(process_groups.members(group))) if is_meant else ()
            for name, parameter in model.module.named_parameters():
                if id(parameter) in trained:
                    layout = parameter.dtype, parameter.device
                    has_changed = wrapped.layouts.get(id(parameter)) != layout
                    facts = ranks, (group,), name, wrapped.forwards, has_changed
                    is_ignored = {name, f".{name}"} & set(model.parameters_to_ignore)
                    replica = None if is_ignored else Replica(parameter, _local(parameter), *facts)
                    yield id(parameter), replica


def _keeps_replicas_equal(model: Any) -> bool:
    """Whether a DDP model's hooks and settings are known to keep its parameters equal."""
    hooks = [hook for hook, _ in getattr(model, "_comm_hooks", ())]
    modules = [str(getattr(hook, "__module__", "")).rpartition(".")[2] for hook in hooks]
    is_wrapping = any("wrapper" in getattr(hook, "__name__", "") for hook in hooks)
    averages = not is_wrapping and all(module in _AVERAGING_HOOKS for module in modules)
    return averages and not model._join_config.enable and model.mixed_precision is None


def _local(parameter: Tensor) -> Tensor:
    local: Tensor = getattr(parameter, "_local_tensor", parameter)
    return local


def _is_plain(tensor: Tensor) -> bool:
    """Whether this is an allocated, dense float tensor that can be summed on its device now."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in _FLOATS
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.device.type not in ("meta", "xla", "lazy")
        and tensor.numel() > 0
        and tensor.untyped_storage().size() > 0
    )


def _replicated_over(dtensor: Any) -> tuple[tuple[int, ...], tuple[Group, ...]]:
    """Return the ranks that hold the same shard of a DTensor as this one, and their groups."""
    mesh, placements = dtensor.device_mesh, dtensor.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None or not hasattr(mesh, "get_group"):
        return (), ()
    dims = [dim for dim, placement in enumerate(placements) if placement.is_replicate()]
    index = tuple(slice(None) if dim in dims else at for dim, at in enumerate(coordinate))
    groups = tuple(map(mesh.get_group, dims))
    if not all(map(process_groups.is_registered, groups)):
        return (), ()
    return tuple(sorted(mesh.mesh[index].flatten().tolist())), groups


def is_in_two_steps() -> bool:
    """Whether the caller is inside an optimizer's ``step`` that another optimizer has called."""
    frame: FrameType | None = sys._getframe()
    optimizers = set()
    while frame is not None:
        if (
            frame.f_code.co_name == "wrapper"
            and frame.f_globals["__name__"] == "torch.optim.optimizer"
        ):
            optimizers.add(id(frame.f_locals.get("self")))
        frame = frame.f_back
    return len(optimizers) > 1


def gathered_module(frame: Any) -> str | None:
    """Return the module that FSDP2 is gathering in this frame or a near caller, if it is."""
    for _ in range(12):
        if frame is None:
            break
        if frame.f_code.co_name == "unshard" and frame.f_code.co_filename.endswith(_FSDP2_GROUP):
            return getattr(frame.f_locals.get("self"), "_module_fqn", None) or "the root module"
        frame = frame.f_back
    return None


def name_of(parameter: Tensor, models: Models) -> str:
    """Return a parameter's name in its model, or "".

    A DTensor has no reference to its module, so all live modules are searched.
    """
    if name := models.names().get(id(parameter)):
        return name
    fsdp = [module for name, module in list(sys.modules.items()) if name.endswith("._fsdp_param")]
    classes = {nn.Module, *(one.FSDPParam for one in fsdp if hasattr(one, "FSDPParam"))}
    pending = list(classes)
    while pending:
        new = set(type.__subclasses__(pending.pop())) - classes
        classes |= new
        pending += new
    names = [""]
    for owner in gc.get_referrers(*classes):
        if issubclass(type(owner), nn.Module) and "_modules" in vars(owner):
            names += [name for name, one in _named_parameters(owner, "") if one is parameter]
        elif type(owner) in classes and vars(owner).get("sharded_param") is parameter:
            names.append(vars(owner).get("_param_fqn") or "")
    return max(names, key=len)


def _named_parameters(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield what ``named_parameters`` would, safely while another thread swaps the parameters."""
    yield from ((prefix + name, one) for name, one in list(module._parameters.items()))
    for name, child in list(module._modules.items()):
        if child is not None and prefix.count(".") < 32:
            yield from _named_parameters(child, f"{prefix}{name}.")
