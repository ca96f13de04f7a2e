"""Groups that ``new_group`` did not make as they are: reconfigured, or made by hand."""

from datetime import timedelta

import torch.distributed as dist
from ranks import launchers_store


def reconfigure(rank, uuid, members, group=None):
    store = dist.PrefixStore(f"handles/{uuid}", launchers_store())
    store.set(str(rank), dist._get_reconfigure_handle(group))
    handles = [store.get(str(member)).decode() for member in members]
    dist._reconfigure(uuid, handles, group).wait()


TIMEOUT = timedelta(seconds=20)


def by_hand(rank, size, backend="gloo", name="sync"):
    """As RLHF code joins a trainer to an inference server."""
    c10d, store = dist.distributed_c10d, dist.PrefixStore(name, launchers_store())
    group, _ = c10d._new_process_group_helper(
        size, rank, [], backend, store, group_name=name, timeout=TIMEOUT
    )
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group
