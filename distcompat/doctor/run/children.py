"""Child processes that may crash or hang, and that never outlive the doctor."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import distcompat

Event = dict[str, Any]

STOPPED = "The process is stopped."
"""The text that stands for the traceback of a child that cannot give one."""

_TAIL = 8000
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# The child must get this distcompat, even if another is installed, and after that nothing from its
# folder or the working directory in the place of an installed package.
_BOOT = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import distcompat; "
    "sys.path.append(sys.path.pop(0)); "
    "from distcompat.doctor.run import worker; worker.main(*sys.argv[2:])"
)


class Child:
    """A child process. It writes its events to a file, so that none is lost when it dies."""

    def __init__(self, task: Mapping[str, Any], env: Mapping[str, str]) -> None:
        self._files = contextlib.ExitStack()
        self._tasks, self._events, self._traceback, self._output = (
            self._files.enter_context(_scratch()) for _ in range(4)
        )
        self._offset = 0
        self._has_ended = self._is_closed = False
        self.give(task)
        descriptors = [file.fileno() for file in (self._tasks, self._events, self._traceback)]
        home = str(Path(distcompat.__file__).parent.parent)
        arguments = [home, *map(str, [*descriptors, os.getpid()])]
        with contextlib.suppress(KeyError, ValueError, OSError):
            os.fstat(int(env["PMI_FD"]))  # oneCCL's MPI transport talks to the launcher there.
            descriptors.append(int(env["PMI_FD"]))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )

    def give(self, task: Mapping[str, Any]) -> None:
        """Send a task. A child that was started after an abort drops its last task for it."""
        self._attempt = task.get("attempt", 0)
        self.doing = ""
        self._calling: Any = None
        self._survived: set[Any] = set()
        tasks = self._tasks.fileno()
        os.pwrite(tasks, json.dumps(task).encode() + b"\n", os.fstat(tasks).st_size)

    def news(self) -> Iterator[Event]:
        """Yield the events since the last call, and the child's exit once it has ended."""
        code = self._process.poll()
        data = _read(self._events, self._offset).rpartition(b"\n")
        self._offset += len(data[0] + data[1])
        for event in map(json.loads, data[0].splitlines()):
            if event["attempt"] != self._attempt:
                continue
            # These come by the thousand, and matter only if the child sticks or dies.
            if event["kind"] == "doing":
                self.doing = event["text"]
            elif event["kind"] == "calling":
                if self._calling:
                    self._survived.add(tuple(self._calling))
                self._calling = event["call"]
            elif event["kind"] == "fork ended":
                yield from self._last_events(event["code"])
            else:
                self.doing = "" if event["kind"] in ("began", "ended") else self.doing
                yield event
        if code is not None and not self._has_ended:
            self._has_ended = True
            yield from self._last_events(code)

    def _last_events(self, code: int) -> Iterator[Event]:
        output = _read(self._output, -_TAIL).decode(errors="replace")
        yield self.traceback()
        yield {
            "kind": "exited",
            "attempt": self._attempt,
            "how": _ending(code),
            "output": output,
            "crashed": code >= 0 or -code in _CRASHES,  # Any other signal came from outside.
            "calls": [*map(list, self._survived), self._calling] if self._calling else [],
        }

    def ask_for_traceback(self) -> None:
        if self._process.poll() is None and self._offset:  # By then it has its handler.
            self._process.send_signal(signal.SIGUSR1)

    def traceback(self) -> Event:
        text = _read(self._traceback, -_TAIL).decode(errors="replace")
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            text = STOPPED if "State:\tT" in status else text
        return {"kind": "traceback", "attempt": self._attempt, "text": text, "doing": self.doing}

    def close(self) -> None:
        if self._is_closed:
            return  # Its id may be another process's by now.
        self._is_closed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Inside a driver, it cannot die yet.
            self._process.wait(2)
        self._files.close()


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile()


def _read(file: IO[bytes], offset: int) -> bytes:
    """Read from ``offset``, which counts from the end if it is negative.

    The file's position is left alone, since the child shares it.
    """
    size = os.fstat(file.fileno()).st_size
    start = offset if offset >= 0 else max(0, size + offset)
    return os.pread(file.fileno(), size - start, start)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
