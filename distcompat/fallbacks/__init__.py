"""Collectives built from simpler ones. Nothing here knows how a call was intercepted.

A fallback is a function ``(call, target, send) -> Pending``. The function turns ``call`` into one
or more calls of the kind ``target``, passes each to ``send``, and returns the local steps that must
run once they have finished. The tensors that it gets are already flat and contiguous.

Two rules keep the ranks in step:

- The calls that a fallback sends depend only on facts that are the same on every rank.
- A fallback sends all its calls on the caller's thread before it returns. A call sent later, from
  a callback, could be matched with the script's next collective on another rank.
"""

from collections.abc import Callable

from distcompat.fallbacks import collectives, dtypes, ops
from distcompat.fallbacks.pending import Pending, Send
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell
from distcompat.plan.fallback_names import Fallback

IMPLEMENTATIONS: dict[Fallback, Callable[[Call, Cell, Send], Pending]] = {
    Fallback.AVG: ops.avg,
    Fallback.PREMUL_SUM: ops.premul_sum,
    Fallback.GATHER_FOLD: ops.gather_fold,
    Fallback.WIDEN: dtypes.widen,
    Fallback.AS_BYTES: dtypes.as_bytes,
    Fallback.AS_REAL: dtypes.as_real,
    Fallback.BOOL_AS_UINT8: dtypes.bool_as_uint8,
    Fallback.AS_LIST: collectives.as_list,
    Fallback.AS_SINGLE: collectives.as_single,
    Fallback.VIA_ALL_REDUCE: collectives.via_all_reduce,
    Fallback.VIA_BROADCAST: collectives.via_broadcast,
}
