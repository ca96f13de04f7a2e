"""A stand-in that works as MPI does: one thread makes a group's calls, and runs their callbacks."""

import _thread
import queue
import threading
from concurrent.futures import Future

import ranks
import standins
import torch
from standins import Call
from vendors import healthy, refuse_like_ccl_on_cpu

from distcompat.c10d import process_groups
from distcompat.c10d.spelling import Work


def start(name, on=True):
    """Return the worker's queue. distcompat takes the backend for ``name``. Off, it is healthy."""
    tasks = queue.SimpleQueue()

    def work_through():
        while True:
            tasks.get()()

    class Queued(Work):
        def __init__(self, call):
            super().__init__()
            self.call, self.future, self.done = call, torch.futures.Future(), Future()
            tasks.put(self.run)

        def run(self):
            try:
                (Call.run if on else healthy)(self.call).wait()
            except RuntimeError as error:
                self.future.set_exception(error)
                self.done.set_exception(error)
            else:
                self.future.set_result(self.call.tensors)
                self.done.set_result(True)

        def wait(self, *timeout):
            return self.done.result()

        def is_completed(self):
            return self.done.done()

        def get_future(self):
            return self.future

    def behave(call):
        if on:
            refuse_like_ccl_on_cpu(call)
        return Queued(call)

    _thread.start_new_thread(work_through, ())  # Unknown to threading, as a backend's thread is.
    standins.register("one_worker", behave)
    process_groups.backends = lambda group: {"cpu": name}
    ranks.init("one_worker", on=on)
    return tasks


def hold_up(tasks):
    tasks.put((go_on := threading.Event()).wait)
    return go_on
