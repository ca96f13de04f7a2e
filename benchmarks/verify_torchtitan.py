"""200 steps of torchtitan in bfloat16, with every call checked and with none."""

import json
import re
import tempfile
from pathlib import Path

import harness  # noqa: F401
import titan
import titan_jobs
from ranks import run_script


def main():
    jobs = [titan_jobs.job("FSDP", way) | {"deadline": 1200} for way in ("verified", "flag")]
    for job in jobs:
        job["arguments"] += ["--training.steps", "200", "--training.seq_len", "32"]
        job["arguments"] += ["--training.mixed_precision_param", "bfloat16"]
    with tempfile.TemporaryDirectory() as folder:
        titan.write_assets(folder)
        env = titan.variables(folder)
        run_script([titan.__file__, json.dumps(jobs)], 1, 2400, env, cwd=folder)
        logs = [Path(folder, f"{job['name']}.0.log").read_text() for job in jobs]
    ours, plain = (titan_jobs.metrics([(0, log)]) for log in logs)
    verified = re.search("Verified: .*", logs[0])
    print(f"\ntorchtitan: {len(ours)} steps, the same losses: {ours == plain}. {verified[0]}")
