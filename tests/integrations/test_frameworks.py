"""``DISTCOMPAT=1``: other frameworks' scripts train with no edit."""

import importlib.util
import json

import frameworks
import pytest
import torch
import watched
from ranks import TORCH, run_script

pytestmark = pytest.mark.stacks("2.8")


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def train(name, size, **env):
    env |= {"LOCAL_WORLD_SIZE": str(size), "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    results = run_script([frameworks.__file__, name], size, deadline=300, env=env)
    assert [code for code, _ in results] == [0] * size, results[0][1][-4000:]
    assert [line for _, output in results for line in watched.in_output(output)] == []
    found = json.loads(next(line for line in results[0][1].splitlines() if line.startswith('{"')))
    assert found["on"] == ("DISTCOMPAT" in env)
    assert found["backend"] == (size > 1 and "gloo")
    return torch.tensor(found["steps"])


@needs("transformers")
@pytest.mark.skipif(TORCH != (2, 8), reason="only torch 2.8 doubles the gradients")
def test_distilgpt2_with_fsdp2_matches_a_single_process():
    single = train("transformers", 1)
    assert (train("transformers", 2) / single)[0, 1].item() == pytest.approx(2, rel=1e-3)
    torch.testing.assert_close(train("transformers", 2, DISTCOMPAT="1"), single, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("accelerate", marks=needs("accelerate")),
        pytest.param("fabric", marks=needs("lightning_fabric")),
    ],
)
def test_it_starts_and_trains_unchanged(name):
    single = torch.tensor(list(frameworks.plain()))
    torch.testing.assert_close(train(name, 2, DISTCOMPAT="1"), single)
