"""Simulated ranks for the watch's judge: their calls go through the real history, with no torch."""

from dataclasses import replace

from distcompat.watch import wire
from distcompat.watch.census import Census
from distcompat.watch.history import History, Log
from distcompat.watch.kinds import Kind, Role
from distcompat.watch.snapshot import Call, Clock, Place, Process, Snapshot


class Rank:
    def __init__(self, rank, size, is_queued=False):
        self.rank, self.time, self.facts = rank, 1000.0, {}
        self.measures = {}
        self.history, self._logs, self._kinds = History(rank), {}, {}
        self._is_queued = is_queued
        self.join("world", range(size))

    def join(self, name, members):
        self._logs[name] = Log(name, name, list(members), is_queued=self._is_queued)
        return self.call("creation", name)

    def call(self, what="all_reduce", group="world", line=1, times=1, role=Role.COLLECTIVE, peer=0):
        key = what, group, line, role, peer
        if key not in self._kinds:
            call = Call(what, what, f"train.py:{line} in step", is_sync=True)
            self._kinds[key] = Kind(self._logs[group], call, role, peer)
        self.history.add([(self._kinds[key], 0, self.time, 1)] * times)
        return self

    def send(self, peer):
        return self.call("message", role=Role.SEND, peer=peer)

    def recv(self, peer):
        return self.call("message", role=Role.RECV, peer=peer)

    def waits(self, seconds, place=Place.CALL, **facts):
        self.facts = {"place": place, "waited": seconds, **facts}
        return self

    def snapshot(self):
        tracks, details = self.history.tell(is_replayed=False)
        packed = wire.pack(replace(details, measures=self.measures))
        digests = {key: str(measure.figures) for key, measure in self.measures.items()}
        process = Process(f"node{self.rank // 8}")
        own = Snapshot(
            process, "token", tracks, details.steps[-1], replicas=digests, details=packed
        )
        return replace(own, **{"clock": Clock(is_known=True), **self.facts})


def job(size, **keywords):
    return [Rank(rank, size, **keywords) for rank in range(size)]


def census(ranks, **keywords):
    """As the judge gets it: each snapshot has been through the wire."""
    snapshots = {one.rank: wire.decode(Snapshot, wire.encode(one.snapshot())) for one in ranks}
    return Census(len(ranks) + len(keywords.get("silent", ())), snapshots, **keywords)
