"""Training torchtitan's debug model, with and without distcompat, and reading its log."""

import importlib.metadata
import importlib.util
import json
import re

import pytest
import titan
import watched
from ranks import free_port, run_script

VERSION = importlib.util.find_spec("torchtitan") and importlib.metadata.version("torchtitan")[:3]


SMALL = (
    "--training.steps 3 --training.seq_len 128 --training.local_batch_size 1 --debug.seed 0 "
    "--training.mixed_precision_param float32"
)
ARGUMENTS = {
    "0.2": f"--model.name llama3 --model.flavor debugmodel --metrics.log_freq 1 {SMALL} "
    "--training.dataset c4_test --model.hf_assets_path tests/assets/tokenizer",
    "0.3": "--module llama3 --config llama3_debugmodel --parallelism.spmd_backend partial_dtensor "
    + SMALL,
    "0.4": "--module titan --config recipe",
}
FLAGS = {
    "0.2": "--experimental.custom_import distcompat.torchtitan",
    "0.3": "--override.imports distcompat.torchtitan.enable",
    "0.4": "--override distcompat.torchtitan.enable",
}
LAYOUTS = {
    "FSDP": (2, ""),
    "HSDP": (4, "--parallelism.data_parallel_replicate_degree 2"),
    "FSDP and TP": (4, "--parallelism.tensor_parallel_degree 2"),
}


TRIED = list(LAYOUTS) if VERSION == "0.2" else ["FSDP"]


def job(layout, way):
    size, arguments = LAYOUTS[layout]
    flag = "" if way in ("stock", "by hand") else FLAGS[VERSION]
    verify = {"DISTCOMPAT_VERIFY": "1"} if way == "verified" else {}
    return {
        "name": f"{layout} {way}",
        "arguments": f"{ARGUMENTS[VERSION]} {arguments} {flag}".split(),
        "env": {"WORLD_SIZE": str(size), "MASTER_PORT": str(free_port()), **verify},
        "by_hand": way == "by hand",
    }


def train(folder, ways):
    """By the job's name: each rank's exit code and output."""
    if VERSION not in FLAGS:
        pytest.skip("needs torchtitan 0.2 to 0.4")
    titan.write_assets(folder)
    jobs = [job(*way) for way in ways]
    env = titan.variables(folder)
    deadline = (len(jobs) + 1) * titan.DEADLINE
    ((code, output),) = run_script([titan.__file__, json.dumps(jobs)], 1, deadline, env, cwd=folder)
    assert code == 0, output
    return {
        path.stem: [
            (code, path.with_suffix(f".{rank}.log").read_text())
            for rank, code in enumerate(json.loads(path.read_text()))
        ]
        for path in folder.glob("*.codes")
    }


def metrics(results):
    assert [code for code, _ in results] == [0] * len(results), results[0][1][-4000:]
    assert [line for _, output in results for line in watched.in_output(output)] == []
    plain = re.sub(r"\x1b\[[\d;]*m", "", results[0][1])
    return re.findall(r"step: +\d+ +loss: +(\S+) +grad_norm: +(\S+)", plain)
