"""The table of how each backend must be handled.

Code elsewhere asks this table about a backend's behaviour, and tests a backend's name only to work
around something that is peculiar to that backend. Every trait is stated here: none is derived from
the catalogue of faults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from distcompat.environment.components import Component
from distcompat.plan.cells import COALESCED_GATHERS, Collective


@dataclass(frozen=True, kw_only=True)
class BackendTraits:
    """How one backend behaves. The defaults are what we assume of a backend that is not listed."""

    family: str = ""
    """The name under which the catalogue lists the backend's faults, if that is not its own name.
    """
    device: str = ""
    """The device type that jobs use the backend for, if that is always the same."""
    libraries: tuple[Component, ...] = ()
    """The libraries that the backend runs on besides torch, with the collective library first."""
    plugins: tuple[str, ...] = ()
    """The modules that register the backend. If none is installed, the backend is not available."""
    moves_data: bool = True
    is_traced: bool = False
    """Whether calls are traced into a graph. If so, ``xla/`` probes and repairs them instead."""
    is_reconfigurable: bool = False
    """Whether a group's ranks can change during the job. Only ``attach`` probes such a group."""
    is_called_directly: bool = False
    """Whether the vendor replaces some ``torch.distributed`` functions with direct backend calls.
    """
    has_store: bool = True
    sees_closed_connections: bool = False
    """Whether a recv from a peer that has died raises at once."""
    counts_calls: bool = False
    """Whether its sequence number counts every collective, C++'s too, equally on all ranks."""
    aborts_on_a_longer_message: bool = False
    """Whether the process aborts when a peer sends more data than this rank expects."""

    probes_privately: bool = False
    """Whether to probe on a second, private group. Other backends are probed on the job's own.

    A second group must be harmless on this backend, and must take hundreds of calls at once.
    """
    connects_at_creation: bool = False
    """Whether a new group connects at once for CPU tensors. Assumed if it serves only the CPU."""
    catalogue_decides: bool = False
    """Whether the catalogue judges the calls that the probe leaves out.

    If not, each such call is tried just before the job first makes it.
    """
    first_call_needs_all_ranks: bool = False
    """Whether a process's first group sets up the transport (oneccl-first-call-on-a-subgroup)."""
    skip_risky: bool = False
    """Whether the doctor skips calls that have hung or crashed accelerators, even on a CPU."""
    aborts_on_refusal: bool = False
    """Whether an unsupported call aborts. If so, not even the doctor tries a distrusted call."""
    not_probed_at_init: tuple[Collective, ...] = ()

    most_in_flight: int = 1
    """How many calls one fallback may have in flight at once.

    See mooncake-two-calls-in-flight and oneccl-many-calls-in-flight.
    """
    orders_calls: bool = True
    """Whether a group's calls run one after another, so that a script can chain them unwaited."""
    orders_sync_calls: bool = False
    """Whether sync calls are in that order too, on any stream. XCCL's can overtake async ones."""
    wait_blocks_host: bool | None = None
    """Whether ``wait`` blocks the host for tensors on an accelerator.

    None means that we assume so, unless the call's future is done from the start.
    """
    blocking_variables: tuple[str, ...] = ()
    """The environment variables that, when on, make ``wait`` block the host."""
    runs_callbacks_first: bool = False
    """Whether a future's callbacks run before a waiter wakes or a call that must follow starts."""
    reduce_scatter_copies: bool = False
    """Whether reduce-scatter all-reduces a copy of the input, and ``wait`` copies the part out."""

    @property
    def divides_first(self) -> bool:
        """Whether AVG should divide before the sum, since a step after would lose its overlap."""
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
    """Return the name under which the catalogue lists a backend's faults."""
    return traits_of(backend).family or backend
