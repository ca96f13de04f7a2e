"""Writes rank 0's report to the file that ``DISTCOMPAT_REPORT`` names, for a site to collect."""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from distcompat.environment.secrets import clean
from distcompat.errors import summarize
from distcompat.watch.findings import Results

_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "TORCHELASTIC_RUN_ID")


class ReportFile:
    def __init__(
        self,
        path: str,
        report: Callable[[], dict[str, Any]],
        results: Results,
        warn: Callable[[str, bool], None],
    ) -> None:
        self._path = Path(os.path.realpath(os.path.expanduser(path)))  # The script may chdir.
        self._report, self._results, self._warn = report, results, warn
        self._lock = threading.Lock()
        self._latest: dict[str, Any] = {}

    def write(self) -> None:
        """Replace the file atomically. On failure, warn and leave the file as it was."""
        try:
            with self._lock:
                self._replace(json.dumps(self._contents(), indent=2))
        except Exception as error:
            self._warn(f"DISTCOMPAT_REPORT could not be written ({summarize(error)}).", True)

    def _contents(self) -> dict[str, Any]:
        report = self._report()
        if self._latest and not report["capabilities"]:  # The groups have been destroyed.
            report |= {key: self._latest[key] for key in ("capabilities", "versions")}
        self._latest = report
        hosts = dict(self._results.hosts)
        job = {
            "id": clean(next(filter(None, map(os.environ.get, _JOB_IDS)), "")) or None,
            "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "hosts": list(dict.fromkeys(hosts[rank] for rank in sorted(hosts))),
        }
        return {**report, "job": job}

    def _replace(self, text: str) -> None:
        if self._path.exists() and not self._path.is_file():
            raise OSError(f"{self._path} is not a regular file")
        partial = self._path.with_name(f".{self._path.name}.{os.urandom(4).hex()}")
        try:
            partial.write_text(text + "\n")
            partial.replace(self._path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
