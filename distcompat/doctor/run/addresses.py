"""The addresses by which a job's other ranks reach rank 0."""

import contextlib
import ipaddress
import socket
import sys
from pathlib import Path

_ESTABLISHED = "01"


def named(master: str) -> list[str]:
    """Return the addresses that ``MASTER_ADDR`` means on this host.

    To a client, "any address" means loopback.
    """
    try:
        found = [
            str(row[4][0]) for row in socket.getaddrinfo(master, None, type=socket.SOCK_STREAM)
        ]
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(a, a) for a in found))


def may_mislead(master: str) -> bool:
    """Return whether ``master`` is a name that other hosts may resolve differently.

    Debian gives a host's own name the address 127.0.1.1, which other hosts do not use for it.
    """
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(master)
        return False
    return master != "localhost"


def in_use(port: int) -> list[str]:
    """Return the addresses at which connections to torch's store have come in, on Linux."""
    found = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                words, _, own_port = local.partition(":")
                if state == _ESTABLISHED and int(own_port, 16) == port:
                    found.append(_decoded(words))
    return list(dict.fromkeys(found))


def _decoded(words: str) -> str:
    """Decode an address of /proc/net/tcp, which has each four bytes in this machine's order."""
    numbers = (int(words[at : at + 8], 16) for at in range(0, len(words), 8))
    address = ipaddress.ip_address(b"".join(n.to_bytes(4, sys.byteorder) for n in numbers))
    return str(getattr(address, "ipv4_mapped", None) or address)
