"""Prints the commands' output and progress."""

import contextlib
import os
import sys
import time

_LOG_EVERY = 10.0


def show(output: str) -> None:
    """Print to stdout, replacing what it cannot encode. A closed pipe is not an error."""
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):  # As under `| head`.
        print(output.encode(encoding, "replace").decode(encoding), flush=True)
        return
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class StatusLine:
    """Progress on stderr: one line that a terminal rewrites, or a line now and then for a log."""

    def __init__(self, is_wanted_in_a_log: bool) -> None:
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._is_wanted_in_a_log = is_wanted_in_a_log
        self._started = self._logged = time.monotonic()
        self._stage = self._shown = ""

    def tell(self, stage: str, doing: str) -> None:
        """Show the current stage, and what is being done in it."""
        now = time.monotonic()
        activity = f"{stage}: {doing}" if doing else f"{stage}..."
        line = f"[{now - self._started:3.0f} s] {activity}"
        if self._is_terminal:
            # Cut the line to the terminal's width, because one that wrapped could not be erased.
            self._rewrite(line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1])
        elif self._is_wanted_in_a_log and (stage != self._stage or now > self._logged + _LOG_EVERY):
            self._stage, self._logged = stage, now
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        self._rewrite("")

    def _rewrite(self, line: str) -> None:
        if line != self._shown:
            self._shown = line
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
