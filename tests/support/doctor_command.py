"""Running the doctor's command, with real children."""

import json
import os
import sys

from commands import call
from ranks import SUPPORT

# tests/project/test_readme.py runs the whole sweep.
DOCTOR = [sys.executable, "-m", "distcompat", "doctor", "--max-size", "28", "--repeats", "1"]
WATCHED = [sys.executable, str(SUPPORT / "watched_doctor.py"), *DOCTOR[3:]]


def examined(*arguments, doctor=DOCTOR, **env):
    done = call(*doctor, "--json", *arguments, env=os.environ | env)
    assert done.errors == ""
    report = json.loads(done.output)
    checks = {check["name"]: check["status"] for check in report["checks"]}
    errors = {f["id"]: f["message"] for f in report["findings"] if f["severity"] == "error"}
    assert done.code == bool(errors)
    return report, checks, errors


def with_torch(tmp_path, source):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(source)
    return {"PYTHONPATH": str(tmp_path), "CCL_WORKER_COUNT": "2", "MY_TOKEN": "hunter2hunter2"}
