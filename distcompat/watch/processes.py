"""Reads from /proc whether a rank on this host is dead, stopped or running. Linux only."""

import contextlib
import os
import socket
from pathlib import Path

from distcompat.watch.snapshot import Process

DEAD = "is dead"
_STOPPED = "is stopped, by a signal or a debugger"
_STATES = {
    "Z": DEAD,
    "X": DEAD,
    "T": _STOPPED,
    "t": _STOPPED,
    "D": "is stuck in the kernel, as on a file system or a driver",
    "R": "is busy, and may be holding the GIL",
}
_ASLEEP = "is alive, but holds the GIL or cannot reach the store"
_STATE, _FLAGS, _STARTED = 0, 6, 19
_EXITING = 0x4


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def own_process() -> Process:
    """Identify this process, so that other ranks on its host can look it up in /proc."""
    host, pid = socket.gethostname(), os.getpid()
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{host}/{boot}/{os.readlink('/proc/self/ns/pid')}/{os.getuid()}"
        return Process(host, machine, pid, int(_stat(pid)[_STARTED]))
    return Process(host)


def state_of(other: Process, own: Process) -> str:
    """Return a phrase such as "is dead", or "" if that process cannot be seen from here."""
    if not own.machine or other.machine != own.machine:
        return ""
    try:
        stat = _stat(other.pid)
    except (FileNotFoundError, ProcessLookupError):
        return DEAD
    except OSError:
        return ""
    if int(stat[_STARTED]) != other.started:
        return DEAD  # Another process has its id now.
    if int(stat[_FLAGS]) & _EXITING:
        return DEAD  # Its sockets stay open until its memory has been freed.
    return _STATES.get(stat[_STATE], _ASLEEP)
