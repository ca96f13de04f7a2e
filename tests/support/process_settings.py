"""Importing this sets up a process for tests. Import it before torch."""

import contextlib
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PJRT_DEVICE"] = "CPU"
# torch looks up the name of each peer, even 127.0.0.1, and a lost DNS reply would cost 5 s.
os.environ.setdefault("RES_OPTIONS", "timeout:1")
if os.path.exists("/sys/class/net/lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# With more ranks than cores, gloo's event thread spins on the lock of a worker that it preempted.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
for name in [name for name in os.environ if name.startswith(("DISTCOMPAT", "SLURM_", "PALS_"))]:
    del os.environ[name]
