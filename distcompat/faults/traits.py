"""How each backend must be handled. The engine asks this table, and never a backend's name.

Every trait is stated here. None follows from a backend's being named in some fault.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from distcompat.environment.components import Component
from distcompat.plan.cells import COALESCED_GATHERS, Collective


@dataclass(frozen=True, kw_only=True)
class BackendTraits:
    """The defaults are what is assumed of a backend that nobody has listed."""

    family: str = ""
    """The name under which the catalogue lists its faults, if that is not its own."""
    device: str = ""
    """The device type that a job uses it for, where that is always the same."""
    libraries: tuple[Component, ...] = ()
    """What it runs on besides torch, the collective library first."""
    plugins: tuple[str, ...] = ()
    """The modules that register it. With none of them installed, a stack lacks it."""
    moves_data: bool = True
    is_traced: bool = False
    """Its calls are traced into a graph, so all of ``xla/`` takes the place of the rest."""
    is_reconfigurable: bool = False
    """One group object serves other members as the job goes on, so only ``attach`` can vouch."""
    is_called_directly: bool = False
    """Its vendor replaces some of ``torch.distributed``'s functions with calls of the backend."""
    has_store: bool = True
    sees_closed_connections: bool = False
    """A recv from a peer that has died raises at once."""
    counts_calls: bool = False
    """Its sequence number moves alike on all members with each collective, from C++ too."""
    aborts_on_a_longer_message: bool = False

    probes_privately: bool = False
    """A second group is harmless, and takes hundreds of calls at once. Others probe in place."""
    connects_at_creation: bool = False
    """For CPU tensors. If it serves no other device, that is assumed."""
    catalogue_decides: bool = False
    """For the calls that the probe leaves out. Otherwise each is tried before its first use."""
    first_call_needs_all_ranks: bool = False
    """It sets up its transport with a process's first group: oneccl-first-call-on-a-subgroup."""
    skip_risky: bool = False
    """Even on a CPU, the doctor leaves out the calls that have hung or crashed accelerators."""
    aborts_on_refusal: bool = False
    """So not even the doctor tries what the catalogue distrusts."""
    not_probed_at_init: tuple[Collective, ...] = ()

    most_in_flight: int = 1
    """For one fallback. See mooncake-two-calls-in-flight and oneccl-many-calls-in-flight."""
    orders_calls: bool = True
    """A group's calls run one after another, so a script may chain them with no wait between."""
    orders_sync_calls: bool = False
    """So do its sync calls, whatever their streams. XCCL does not put those after async ones."""
    wait_blocks_host: bool | None = None
    """For an accelerator's tensors. None: it does unless a call's future is done from the start."""
    blocking_variables: tuple[str, ...] = ()
    """Any of these makes ``wait`` block the host."""
    runs_callbacks_first: bool = False
    """It runs a future's callbacks before it wakes a waiter or makes a call that must follow."""
    reduce_scatter_copies: bool = False
    """Its reduce-scatter is an all-reduce of a copy of the input, which ``wait`` copies out of."""

    @property
    def divides_first(self) -> bool:
        """Whether a step after the sum would cost an async AVG its overlap."""
        return self.orders_calls and not self.runs_callbacks_first

    def is_in_blocking_mode(self, env: Mapping[str, str]) -> bool:
        return any(env.get(name, "").lower() in _ON for name in self.blocking_variables)


_ON = ("1", "y", "yes", "t", "true")  # As torch reads them.

_GLOO = BackendTraits(
    family="gloo",
    device="cpu",
    sees_closed_connections=True,
    counts_calls=True,
    aborts_on_a_longer_message=True,
    probes_privately=True,
    connects_at_creation=True,
    not_probed_at_init=COALESCED_GATHERS,  # gloo-coalesced-gather-race
    most_in_flight=32,
    orders_calls=False,
    wait_blocks_host=True,
    runs_callbacks_first=True,
    reduce_scatter_copies=True,
)
_NCCL = BackendTraits(
    family="nccl",
    device="cuda",
    libraries=(Component.NCCL, Component.TORCHCOMMS),
    counts_calls=True,
    catalogue_decides=True,
    most_in_flight=32,
    orders_sync_calls=True,
    wait_blocks_host=False,
    blocking_variables=("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"),
)
_XCCL = BackendTraits(
    family="xccl",
    device="xpu",
    libraries=(Component.ONECCL,),
    counts_calls=True,
    catalogue_decides=True,
    first_call_needs_all_ranks=True,
    skip_risky=True,
    most_in_flight=32,
    wait_blocks_host=False,
    blocking_variables=("TORCH_XCCL_BLOCKING_WAIT", "XCCL_BLOCKING_WAIT"),
)
_TPU = BackendTraits(
    family="tpu_dist", device="tpu", libraries=(Component.TORCH_TPU, Component.LIBTPU)
)
_MOONCAKE = BackendTraits(family="mooncake", catalogue_decides=True, aborts_on_refusal=True)

TRAITS: dict[str, BackendTraits] = {
    "gloo": _GLOO,
    # All but the first are torch 2.16's other names for it.
    **dict.fromkeys(("nccl", "nccl2", "nccl-lazy", "nccl-legacy", "nccl4py"), _NCCL),
    **dict.fromkeys(
        ("ncclx", "rccl", "rcclx"), BackendTraits(device="cuda", libraries=_NCCL.libraries)
    ),
    "xccl": _XCCL,
    "ccl": BackendTraits(
        libraries=(Component.ONECCL, Component.CCL_BINDINGS),
        plugins=("oneccl_bindings_for_pytorch",),
        connects_at_creation=True,
        catalogue_decides=True,
        first_call_needs_all_ranks=True,
        most_in_flight=32,
        wait_blocks_host=True,
    ),
    "mpi": BackendTraits(
        has_store=False,
        connects_at_creation=True,
        catalogue_decides=True,
        most_in_flight=32,
        orders_sync_calls=True,
        runs_callbacks_first=True,
        wait_blocks_host=True,
    ),
    "ucc": BackendTraits(catalogue_decides=True, most_in_flight=32, wait_blocks_host=True),
    "hccl": BackendTraits(
        libraries=(Component.TORCH_NPU,),
        plugins=("torch_npu", "habana_frameworks"),
        blocking_variables=("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"),
        is_called_directly=True,
    ),
    "mccl": BackendTraits(device="musa", plugins=("torch_musa",)),
    "cncl": BackendTraits(device="mlu", plugins=("torch_mlu",)),
    **dict.fromkeys(("tpu_dist", "tpu"), _TPU),
    "neuron": BackendTraits(
        device="neuron", libraries=(Component.TORCH_NEURONX, Component.NEURONX_CC)
    ),
    "mooncake": replace(_MOONCAKE, device="cuda"),
    "mooncake-cpu": replace(_MOONCAKE, device="cpu"),
    "threaded": BackendTraits(connects_at_creation=True),
    # torchft's wrappers, some of which run the backend in a child process.
    **{
        f"torchft-{baby}{inner.family}": BackendTraits(
            family=inner.family,
            device=inner.device,
            libraries=inner.libraries,
            is_reconfigurable=True,
            orders_calls=inner.orders_calls,
        )
        for inner in (_GLOO, _NCCL, _XCCL)
        for baby in ("", "baby-")
    },
    "xla": BackendTraits(
        device="xla",
        libraries=(
            Component.TORCH_XLA,
            Component.NEURONX_CC,
            Component.LIBNEURONXLA,
            Component.LIBTPU,
        ),
        is_traced=True,
    ),
    "fake": BackendTraits(moves_data=False),
}
_UNLISTED = BackendTraits()


def traits_of(backend: str) -> BackendTraits:
    return TRAITS.get(backend.partition(":")[0], _UNLISTED)  # torchft adds the group's own name.


def is_listed(backend: str) -> bool:
    return traits_of(backend) is not _UNLISTED


def family(backend: str) -> str:
    return traits_of(backend).family or backend
