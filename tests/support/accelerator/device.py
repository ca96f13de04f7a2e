"""Importing this registers the device "sim", as ``torch.sim``. Only a rank's process may do so."""

import contextlib
import importlib.util
import sys
import types

import torch

from accelerator import build

_spec = importlib.util.spec_from_file_location("sim_extension", build.library())
extension = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(extension)

problems = extension.take_problems
"""The races and early frees since it was last called."""

host_waits = extension.host_waits
"""How often the host has waited for the device."""

state = types.SimpleNamespace(is_initialized=False, is_capturing=False)


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return extension.current_device() if index is None else index


def _set_device(device):
    state.is_initialized = True
    extension.set_device(_index(device))


@contextlib.contextmanager
def _on_device(device):
    previous = extension.current_device()
    extension.set_device(_index(device))
    try:
        yield
    finally:
        extension.set_device(previous)


@contextlib.contextmanager
def _on_stream(stream):
    previous = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)


def act_as_native_neuron():
    """Its module's ``Stream`` takes only keywords."""
    stream = sim.Stream
    sim.Stream = lambda **keywords: stream(**keywords)


def act_as_a_tpu():
    """As torch-tpu 0.2.0, which lets only torch call most of its module. Here tests may too."""

    def internal(name, function):
        def call(*args, **keywords):
            if sys._getframe(1).f_globals["__name__"].startswith("distcompat"):
                raise RuntimeError(f"{name} is internal. Use torch.accelerator.")
            return function(*args, **keywords)

        return call

    extension.act_as_a_tpu()
    state.is_initialized = True
    names = "is_available device_count current_device set_device device current_stream synchronize"
    for name in [*names.split(), "stream", "Stream", "Event"]:  # The last three only warn there.
        setattr(sim, name, internal(name, getattr(sim, name)))


sim = types.ModuleType("torch.sim")
vars(sim).update(
    is_available=lambda: True,
    is_initialized=lambda: state.is_initialized,
    is_current_stream_capturing=lambda: state.is_capturing,
    device_count=extension.device_count,
    current_device=extension.current_device,
    set_device=_set_device,
    device=_on_device,
    stream=_on_stream,
    Stream=lambda device=None, priority=0: torch.Stream(device or "sim"),
    Event=lambda **_: torch.Event("sim"),
    current_stream=lambda device=None: torch.accelerator.current_stream(),
    synchronize=lambda device=None: torch.accelerator.synchronize(),
    get_amp_supported_dtype=lambda: [torch.bfloat16],
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda rng, device=None: torch.set_rng_state(rng),
    _is_in_bad_fork=lambda: False,
)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sim)
