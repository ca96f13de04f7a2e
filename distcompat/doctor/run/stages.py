"""What a rank goes through, in order. On oneCCL, the call across nodes comes first."""

from distcompat.plan.cells import Name


class Stage(Name):
    IMPORT = "import torch"
    DEVICE = "device"
    RENDEZVOUS = "rendezvous"
    WITHIN = "collectives within a node"
    ACROSS = "collectives across nodes"
    SWEEP = "sweep"
    ISOLATION = "isolation"
    PROBE = "probe"
    FSDP2 = "FSDP2 gradients"
    TIMING = "timing"


STOCK = (Stage.WITHIN, Stage.ACROSS, Stage.SWEEP, Stage.ISOLATION)
"""The stages that make their calls without distcompat."""
WITH_CALLS = (*STOCK, Stage.PROBE, Stage.FSDP2, Stage.TIMING)

NO_SUCH_BACKEND = "this torch has no backend"


class Skip(Exception):
    """Raised by a stage that does not apply. The report shows rank 0's reason."""
