"""Records each call as it is made. This is all that the watch does inside a collective."""

import collections
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from threading import get_ident
from typing import Any, Protocol

import torch

from distcompat.c10d import dynamo, replication
from distcompat.c10d.outline import BATCH, DDP_FORWARD, MONITORED_BARRIER, Outline, Reader
from distcompat.plan.cells import Collective
from distcompat.watch import last_words, sites
from distcompat.watch.describing import describe
from distcompat.watch.frames import Frame
from distcompat.watch.history import Log, Record
from distcompat.watch.kinds import Kind, Role
from distcompat.watch.sites import TORCH, USER, owner_of, owners
from distcompat.watch.snapshot import ANY_PEER, Call

_MOST_KINDS = 4096
_MOST_WAITING = 1 << 18
_ROLES = {Collective.SEND: Role.SEND, Collective.RECV: Role.RECV, DDP_FORWARD: Role.DDP}
_TRACED = ("FakeTensor", "FunctionalTensor")
_SHADOWS_CPP = "_match_unused_params_allreduce"
"""A function of DDP's join that makes from Python a call that other ranks make from C++."""


GroupKey = int | str | tuple[int, ...]
"""A group's ``id`` or its name, or the replicas of a call that is traced for XLA."""


class Tracks(Protocol):
    rank: int

    def log_for(self, group: GroupKey, device: torch.device | None) -> Log | None:
        """Return the log for a group, or None if it is not watched."""


class Recorder:
    """Queues a record of each call, for the watch's thread to read."""

    def __init__(self) -> None:
        self.tracks: Tracks | None = None
        """Where to record calls. None while the watch is off."""
        self.made: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        """The calls that have returned, until the watch's thread takes them."""
        self.inside: dict[int, Record] = {}
        """Each thread's call that has yet to return. The calls nested in it are not recorded."""
        self.creating: set[int] = set()
        self.models = replication.Models()
        self.failure: Exception | None = None
        self._kinds: dict[object, Kind | None] = {}
        self.trace = self.recorded(lambda facts, call: call(), lambda args, _: args[0])
        """``trace(facts, call)`` records a `Reader`'s ``facts``, and runs ``call``."""

    @property
    def threads_in_calls(self) -> set[int]:
        return {*self.inside, *self.creating}

    def start(self, tracks: Tracks | None) -> None:
        """Record to these tracks from now on. None stops recording."""
        self.tracks, self.failure = tracks, None
        self.made.clear()
        self.forget_groups()

    def forget_groups(self) -> None:
        """Clear the cache of kinds.

        Call this when an id or a name may come to mean another group.
        """
        self._kinds.clear()

    def recorded(self, call: Callable[..., Any], read: Reader) -> Callable[..., Any]:
        """Wrap ``call`` so that each use is recorded. ``read`` extracts the facts to record.

        Every line of the wrapper runs in each of the job's calls, so measure a change with
        benchmarks/watch.py.
        """
        kinds, inside, made, words = self._kinds, self.inside, self.made, last_words.buffer
        now, getframe = time.monotonic, sys._getframe

        @functools.wraps(call, updated=())
        def recording(*args: Any, **kwargs: Any) -> Any:
            if self.tracks is None or (thread := get_ident()) in inside:
                return call(*args, **kwargs)
            try:
                frame: Any = getframe(1)
                while (owner := owners.get(frame.f_code.co_filename) or owner_of(frame)) == TORCH:
                    frame = frame.f_back
                outer = frame.f_back
                key = read(args, kwargs), id(frame.f_code), frame.f_lasti, outer and outer.f_lasti
                kind = kinds[key if owner == USER else (key, _users_line(frame))]
            except Exception:
                kind = self._learn(read, args, kwargs)
            if kind is None:
                return call(*args, **kwargs)
            if kind.by_module is not None:
                kind = _for_module(kind, kind.by_module)
            log = kind.log
            before = log.counter()
            record = kind, before - log.skew, now(), thread
            words[:] = kind.last_words
            try:
                inside[thread] = record
                result = call(*args, **kwargs)
            finally:
                del inside[thread]
                if kind.moves_count:
                    log.skew += log.counter() - before
            made.append(record)  # A call that the backend has refused does not count.
            return result

        dynamo.never_trace(recording)
        return recording

    def _learn(self, read: Reader, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kind | None:
        """Find and cache the kind of a call that is new or has no frame outside torch.

        Return None if the call is not to be recorded. This never raises.
        """
        try:
            frame = sys._getframe(1).f_back
            try:
                facts = read(args, kwargs)
                hash(facts)
            except Exception:
                return None  # torch will refuse these arguments, or is only tracing them.
            callers = sites.callers(frame)
            key: object = facts
            if callers:
                first, outer = callers[0], callers[0].f_back
                key = facts, id(first.f_code), first.f_lasti, outer and outer.f_lasti
                if owner_of(callers[0]) != USER:
                    key = key, _users_line(callers[0])
            if key not in self._kinds:
                if len(self._kinds) >= _MOST_KINDS:
                    self._kinds.clear()
                self._kinds[key] = self._kind(facts[0], Outline(*facts[1:]), frame)
            return self._kinds.get(key)
        except (IndexError, TypeError, KeyError):
            return None  # A root or a peer that does not exist. The backend will say so.
        except Exception as error:
            self.tracks, self.failure = None, error
            return None

    def _kind(self, group: GroupKey, outline: Outline, frame: Frame | None) -> Kind | None:
        """Describe a new kind of call, or return None if it is only traced or is not watched."""
        tracks = self.tracks
        device = torch.device("cpu") if outline.device is True else (outline.device or None)
        is_traced = outline.tensor_type is not None and outline.tensor_type.__name__ in _TRACED
        if tracks is None or is_traced or (device and device.type == "meta"):
            return None
        log = tracks.log_for(group, device)
        if log is None or (log.has_ddp and frame and frame.f_code.co_name == _SHADOWS_CPP):
            return None
        log.has_ddp |= outline.what == DDP_FORWARD
        call, role = describe(outline, log.members, frame), _ROLES.get(outline.what)
        call = replace(call, is_sync=True) if log.is_traced else call  # A graph keeps their order.
        peer = ANY_PEER if outline.peer is None else log.members[outline.peer]
        if outline.what == BATCH or (role and peer == tracks.rank):
            role = Role.NONE
        words = f"distcompat: the last call of rank {tracks.rank} was {call.text}, at {call.site}"
        kind = Kind(log, call, role or Role.COLLECTIVE, peer, outline.tag, last_words.spell(words))
        kind.moves_count = role not in (None, Role.DDP) or outline.what == MONITORED_BARRIER
        outside = (one for one in sites.frames_from(frame) if owner_of(one) != TORCH)
        kind.path = tuple((one.f_code, one.f_lasti) for one in outside)
        if replication.gathered_module(frame):
            kind.by_module = {}
        return kind

    @contextlib.contextmanager
    def making_a_group(self) -> Iterator[None]:
        """Count this thread as inside a call while it creates a group. `note` records the call."""
        thread = get_ident()
        self.creating.add(thread)
        try:
            yield
        finally:
            self.creating.discard(thread)

    def note(self, log: Log, call: Call) -> None:
        """Record a group's creation, as the first call of its track."""
        record = Kind(log, call), 0, time.monotonic(), get_ident()
        self.made.append(record)


def _for_module(kind: Kind, known: dict[str, Kind]) -> Kind:
    """Return the kind of an FSDP2 all-gather for the module that is being gathered now."""
    module = replication.gathered_module(sys._getframe(1)) or ""
    if module not in known:
        call = replace(kind.call, text=f"{kind.call.text} for {module}") if module else kind.call
        known[module] = replace(kind, call=call, module=module, by_module=None)
    return known[module]


def _users_line(frame: Frame | None) -> tuple[int, int] | None:
    """Return a key for the innermost line of the user's own code, or None."""
    while frame is not None:
        if (owners.get(frame.f_code.co_filename) or owner_of(frame)) == USER:
            return id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return None
