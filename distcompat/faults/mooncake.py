"""The faults of mooncake's backends. Release 0.3.10 aborts on an op or a dtype that it lacks."""

from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault
from distcompat.plan.cells import (
    BITWISE,
    MAY_BE_UNEVEN,
    UNCOALESCED,
    Collective,
    Op,
)

_SOURCE = "https://github.com/kvcache-ai/Mooncake/tree/v0.3.10.post2/mooncake-pg"
_MOONCAKE = ("mooncake",)
_REDUCED = ("uint8", "int8", "int16", "int32", "int64", "float32", "float64", "bool")

FAULTS = (
    Fault(
        id="mooncake-missing-ops",
        symptom="Only SUM, PRODUCT, MIN and MAX exist, so default FSDP2 dies in backward.",
        errors=(
            "Only support SUM/MIN/MAX/PRODUCT for reduction",
            "Unsupported reduce op: ",
            "average reduction is not supported",
            "Unsupported Mooncake PG op",
        ),
        backends=_MOONCAKE,
        cure=cures.FORCE_SUM,
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM, *BITWISE),
        sure_on=(),
    ),
    Fault(
        id="mooncake-missing-dtypes",
        symptom="float16, float8 and the wide unsigned integers cannot be reduced, and complex "
        "numbers cannot be moved either.",
        errors=(
            "Unsupported reduce dtype: ",
            "reduction datatype is not supported",
            "Unsupported Mooncake PG datatype",
        ),
        backends=_MOONCAKE,
        cure=cures.WIDEN,
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            cell.dtype not in (None, "bfloat16", *_REDUCED)
            and (cell.op is not None or cell.dtype != "float16")
        ),
    ),
    Fault(
        id="mooncake-cpu-no-bfloat16",
        symptom="bfloat16 cannot be reduced.",
        errors=("Unsupported reduce dtype: ",),
        backends=_MOONCAKE,
        device="cpu",
        cure="Reduce in float32.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.op is not None and cell.dtype == "bfloat16",
    ),
    Fault(
        id="mooncake-missing-collectives",
        symptom="The list form of reduce_scatter, all_to_all_single and the coalesced forms are "
        "missing.",
        backends=_MOONCAKE,
        errors=("Backend mooncake does not support",),
        cure="Use reduce_scatter_tensor and the list form of all_to_all.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.collectives(
            Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL_SINGLE, *UNCOALESCED
        ),
    ),
    Fault(
        id="mooncake-no-uneven-parts",
        symptom="Parts of different sizes are refused, or taken to have the size of the first.",
        errors=("All peer tensors must have the same number of elements",),
        backends=_MOONCAKE,
        cure="Pad the parts to one size.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.uneven(*MAY_BE_UNEVEN),
    ),
    Fault(
        id="mooncake-ignores-strides",
        symptom="A non-contiguous tensor gets wrong values, and its neighbours are overwritten.",
        backends=_MOONCAKE,
        cure=cures.COPY,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.layouts,
        sure_on=(),
    ),
    Fault(
        id="mooncake-two-calls-in-flight",
        hangs=True,
        symptom="Release 0.3.13 hangs with two async calls in flight. A fallback makes one at a "
        "time, but the job's own calls are left as they are.",
        backends=_MOONCAKE,
        cure="Wait for each call before making the next.",
        link=_SOURCE.replace("v0.3.10.post2", "main"),
        evidence=Evidence.REPRODUCED,
    ),
)
