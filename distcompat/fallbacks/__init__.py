"""Collectives built from simpler ones. Nothing here knows how a call was intercepted.

A fallback is a function ``(call, target, send) -> Pending``. It turns ``call`` into calls of the
cell ``target``, hands those to ``send``, and says what is left to do when they have finished.
Its tensors are flat and contiguous: ``layout`` has seen to that.

Two rules keep the ranks in step:

- The calls that it sends depend only on facts that all ranks share.
- It sends them all on the caller's thread before it returns. One sent later, from a callback,
  would pair with the user's next collective on some other rank.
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
