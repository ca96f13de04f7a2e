"""Released torchtitan trains its llama3 debug model with one flag."""

import re

import pytest
from ranks import run_script
from titan_jobs import TRIED, metrics, train

pytestmark = pytest.mark.stacks("2.10", "2.13", "2.16")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ways = [("FSDP", "stock"), (TRIED[-1], "verified")]
    ways += [(name, way) for name in TRIED for way in ("flag", "by hand")]
    return train(tmp_path_factory.mktemp("titan"), ways)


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


@pytest.mark.slow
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
