"""Released torchtitan trains its llama3 debug model with one flag."""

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


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ways = [("FSDP", "stock"), (TRIED[-1], "verified")]
    ways += [(name, way) for name in TRIED for way in ("flag", "by hand")]
    return train(tmp_path_factory.mktemp("titan"), ways)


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


def test_it_dies_without_the_flag(trained):
    code, output = trained["FSDP stock"][0]
    assert code != 0 and "Cannot use ReduceOp.PREMUL_SUM with Gloo" in output, output[-4000:]


@pytest.mark.parametrize("layout", TRIED)
def test_with_the_flag_it_equals_forcing_sum_by_hand(trained, layout):
    ours = trained[f"{layout} flag"]
    assert len(metrics(ours)) == 3
    assert metrics(ours) == metrics(trained[f"{layout} by hand"])
    findings = [re.findall(r".*distcompat: gloo on cpu has gaps", output) for _, output in ours]
    assert [len(lines) for lines in findings] == [1] + [0] * (len(ours) - 1)
    assert findings[0][0].startswith("[titan]")


def test_verifying_every_call_changes_nothing(trained):
    ours = trained[f"{TRIED[-1]} verified"]
    assert metrics(ours) == metrics(trained[f"{TRIED[-1]} flag"])
    assert re.search(r"Verified: ([1-9]\d+) of \1 calls checked, \1 found right", ours[0][1])


@pytest.mark.stack_independent
def test_the_plugin_imports_without_torchtitan():
    script = "import distcompat.torchtitan; assert distcompat.report().installed"
    assert run_script(["-c", script], 1)[0][0] == 0


RL_TRAINER = """
import dataclasses
class Trainer:
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config:
        steps: int
"""
RL_JOB = """
import importlib, os, pickle, sys, types
trainers = sys.modules[name] = types.ModuleType(name := "torchtitan.rl.trainer.trainer")
for parent in ("torchtitan", "torchtitan.rl", "torchtitan.rl.trainer"):
    sys.modules[parent] = types.ModuleType(parent)
    sys.modules[parent].__path__ = []
exec(sys.argv[1], vars(trainers))
if sys.argv[2] == "controller":
    import distcompat.torchtitan
    sent = pickle.dumps(trainers.Trainer.Config(steps=3)).hex()
    os.execv(sys.executable, [*sys.orig_argv[:-1], sent])
config = pickle.loads(bytes.fromhex(sys.argv[2]))
import distcompat
print("steps", config.steps, "installed", distcompat.report().installed)
"""


@pytest.mark.stack_independent
@pytest.mark.slow
def test_the_config_that_rl_sends_to_a_trainer_turns_distcompat_on_there():
    """The real RL package needs vLLM and Monarch, so a module with its config's shape stands in."""
    ((_, output),) = run_script(["-c", RL_JOB, RL_TRAINER, "controller"], 1)
    assert "steps 3 installed True" in output, output
