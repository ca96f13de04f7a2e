"""How the ranks' doctors reach rank 0's: lines of JSON over TCP, with no torch.

torch's store would not do, as it may be the very thing that is stuck. Rank 0 listens on the first
free port after ``MASTER_PORT``, and both sides check that the other is of the same job. A rank 0
that does not get the first port there also calls the others, in case it is not the only rank 0.

The standard library's framed connections (``multiprocessing.connection``) block until a message is
whole, so one rank that stalled half-way would hold up the report on all.
"""

import contextlib
import errno
import json
import os
import resource
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.doctor.run import addresses, messages
from distcompat.doctor.run.children import Event
from distcompat.errors import InputError

PORTS = 8
_LONGEST_LINE = 1 << 20
_SOCKET_TIMEOUT = 0.5
_LOOK_EVERY = 1.0

MALFORMED: Event = {"kind": "malformed"}
"""The event that stands for a line that was dropped."""


class Process(NamedTuple):
    host: str
    pid: int


def ports_after(port: int) -> list[int]:
    return [1024 + (port - 1024 + step) % 64512 for step in range(1, PORTS + 1)]


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    is_to_rank_0: bool = False
    rank: int | None = None
    buffer: bytes = b""
    is_open: bool = True

    def send(self, *events: Event) -> None:
        try:
            self.socket.settimeout(_SOCKET_TIMEOUT)
            self.socket.sendall(b"".join(json.dumps(event).encode() + b"\n" for event in events))
        except OSError:
            self.is_open = False

    def receive(self, timeout: float = 0) -> list[Event]:
        try:
            self.socket.settimeout(timeout)
            data = self.socket.recv(1 << 16)
        except (BlockingIOError, TimeoutError):
            return []
        except OSError:
            data = b""
        self.is_open = bool(data)
        *lines, self.buffer = (self.buffer + data).split(b"\n")
        if len(self.buffer) > _LONGEST_LINE:
            self.buffer = b"?"  # Whatever the rest of it is, it will not parse.
        return [messages.read(line, self.is_to_rank_0) or MALFORMED for line in lines]


@dataclass
class RelayServer:
    """Rank 0's side of the relay."""

    address: str
    port: int
    job: str
    size: int
    deadline: float
    claims: dict[int, list[Process]] = field(default_factory=dict)
    """The processes that have claimed each rank. Only the first of them is listened to."""
    _lines: dict[int, _Connection] = field(default_factory=dict)
    _rivals: list[_Connection] = field(default_factory=list)

    def __post_init__(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A socket for each rank.
        self._selector = selectors.DefaultSelector()
        self._tried: set[str] = set()
        self._next_look = 0.0
        self._own = Process(socket.gethostname(), os.getpid())
        self.claims[0] = [self._own]
        self._others_ports = ports_after(self.port)
        """Where another rank 0 may listen."""
        is_listening = any([*map(self._listen, addresses.named(self.address))])
        # Behind a NAT, MASTER_ADDR is none of this host's.
        self._follows_the_store = not is_listening or addresses.may_mislead(self.address)

    def _listen(self, host: str) -> bool:
        """Listen on the first free port. Return False if ``host`` is no address of this host."""
        self._tried.add(host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        ports = ports_after(self.port)
        for port in ports:
            try:
                server = socket.create_server((host, port), family=family, backlog=4096)
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    return False
            else:
                server.setblocking(False)
                self._selector.register(server, selectors.EVENT_READ)
                self._others_ports = ports[: ports.index(port)]
                return True
        raise InputError(f"The {PORTS} ports after MASTER_PORT={self.port} are all taken.")

    @property
    def has_rivals(self) -> bool:
        return bool(self._rivals)

    def _look_for_absent_ranks(self) -> None:
        if len(self._lines) == self.size - 1 or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY
        if self._others_ports and len(self.claims[0]) == 1:
            self._call_another_rank_0()
        if self._follows_the_store:
            for host in set(addresses.in_use(self.port)) - self._tried:
                with contextlib.suppress(InputError):  # The report will say who is missing.
                    self._listen(host)

    def _call_another_rank_0(self) -> None:
        """Try one port. An answer comes through `news`."""
        port = self._others_ports.pop(0)
        self._others_ports.append(port)
        with contextlib.suppress(OSError, UnicodeError):
            connected = socket.create_connection((self.address, port), _SOCKET_TIMEOUT)
            line = _Connection(connected, is_to_rank_0=True)
            self._selector.register(connected, selectors.EVENT_READ, line)
            hello = {"kind": "hello", "job": self.job, "rank": 0, **self._own._asdict()}
            line.send(hello | {"node": [], "versions": {}, "variables": {}})

    def news(self, timeout: float) -> Iterator[tuple[int, Event]]:
        self._look_for_absent_ranks()
        for key, _ in self._selector.select(timeout):
            if isinstance(key.fileobj, socket.socket) and key.data is None:
                with contextlib.suppress(OSError):
                    while True:
                        line = _Connection(key.fileobj.accept()[0])
                        self._selector.register(line.socket, selectors.EVENT_READ, line)
                continue
            line = key.data
            for event in line.receive():
                if line.rank is None and line.is_open and line not in self._rivals:
                    self._greet(line, event)
                if line.rank is not None:
                    yield line.rank, event
            if not line.is_open:
                self._selector.unregister(line.socket)
                line.socket.close()
                if line.rank is not None:
                    yield (
                        line.rank,
                        {"kind": "exited", "how": "was killed with its doctor", "output": ""},
                    )

    def _greet(self, line: _Connection, event: Event) -> None:
        """Take a new connection's first event: a rank's hello, or another rank 0's welcome."""
        is_of_the_job = event["kind"] in ("hello", "welcome") and event["job"] == self.job
        rank = event["rank"] if event["kind"] == "hello" else 0
        if not is_of_the_job or rank not in range(self.size):
            line.is_open = False
            return
        process = Process(event.get("host", ""), event.get("pid", 0))
        claims = self.claims.setdefault(rank, [])
        if process in claims:
            line.is_open = False
            return
        claims.append(process)
        if len(claims) == 1:
            line.rank, self._lines[rank] = rank, line
        else:
            self._rivals.append(line)  # It waits for the verdict, as a launcher might end the job.
        if not line.is_to_rank_0:
            left = self.deadline - time.monotonic()
            line.send({"kind": "welcome", "job": self.job, "left": left, **self._own._asdict()})

    def tell_all(self, event: Event) -> None:
        for line in [*self._lines.values(), *self._rivals]:
            if line.is_open:
                line.send(event)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()


class RelayClient:
    """Another rank's side. It keeps its events until rank 0 is there to take them."""

    def __init__(self, address: str, port: int, hello: Event) -> None:
        self._address = address
        self._ports = ports_after(port)
        self._hello = hello
        self._line: _Connection | None = None
        self._unsent: list[Event] = []
        self._beat = 0.0
        self.deadline = 0.0
        """Rank 0's, once it has answered."""

    @property
    def has_connected(self) -> bool:
        return self._line is not None

    @property
    def was_dropped(self) -> bool:
        return self._line is not None and not self._line.is_open

    def queue(self, *events: Event) -> None:
        self._unsent += events

    def exchange(self, timeout: float) -> list[Event]:
        if self._line is None:
            time.sleep(timeout)
            return self._connect()
        if self._unsent or time.monotonic() > self._beat:
            self._line.send(*self._unsent, {"kind": "beat"})
            self._unsent, self._beat = [], time.monotonic() + 1
        return self._line.receive(timeout)

    def _connect(self) -> list[Event]:
        """One port at a time, so that an unreachable host cannot hold up the deadline."""
        port = self._ports[0]
        self._ports = [*self._ports[1:], port]
        try:
            connected = socket.create_connection((self._address, port), _SOCKET_TIMEOUT)
        except (OSError, UnicodeError):
            return []
        line = _Connection(connected, is_to_rank_0=True)
        line.send(self._hello)
        events = line.receive(4 * _SOCKET_TIMEOUT)
        if events and events[0]["kind"] == "welcome" and events[0]["job"] == self._hello["job"]:
            self._line, self.deadline = line, time.monotonic() + events[0]["left"]
            return events[1:]
        line.socket.close()
        return []

    def close(self) -> None:
        if self._line is not None:
            self._line.socket.close()
