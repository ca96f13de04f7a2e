"""torchtitan's own entry point, with what it needs to run on a CPU, or on the mock of CUDA.

The one argument is a JSON list of jobs. Importing torchtitan takes longer than training does, so it
is done once, and each rank is forked from there.
"""

import contextlib
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1]))  # Run as a script, this would not find fakecuda.

import fakecuda
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

DEADLINE = 120


def variables(folder):
    """No compiler, and no download."""
    return {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": f"{folder}/hf"}


def write_assets(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{index}" for index in range(200)]
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assets, generator = Path(folder, "tests", "assets"), random.Random(0)
    for name in ("tokenizer", "c4_test"):
        (assets / name).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(assets / "tokenizer" / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(special))
    texts = (" ".join(generator.choices(words, k=50)) for _ in range(400))
    (assets / "c4_test" / "data.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))


def recipe():
    """From 0.4, settings come from a function and not from flags."""
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    config = llama3_debugmodel(seq_len=128, attn_backend="flex")
    config.training.steps, config.training.mixed_precision_param = 3, "float32"
    config.training.num_tokens_per_microbatch_per_dp_rank = 128
    config.debug.seed = 0
    config.training.disable_cuda_graphs = True  # The mock cannot capture a whole step.
    return config


def masked_attention(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """Flex attention has no backward on a CPU."""
    from torch.nn.attention.flex_attention import create_mask

    mask = create_mask(block_mask.mask_mod, q.shape[0], 1, q.shape[2], k.shape[2], q.device)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), SimpleNamespace(lse=None)


def pretend_the_cpu_is_an_accelerator():
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda device=None: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    barrier = dist.barrier
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)


def avoid_fused_kernels():
    """The mock runs the CPU's kernels, which lack these."""

    def rms_norm(x, shape, weight=None, eps=None):
        scaled = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + (eps or 1e-6))
        return scaled.to(x.dtype) * weight

    importlib.import_module("torch._dynamo")  # It reads the real sdpa_kernel on import.
    torch.nn.functional.rms_norm = rms_norm
    torch.nn.attention.sdpa_kernel = lambda *backends, **order: contextlib.nullcontext()
    torch.backends.cuda.enable_cudnn_sdp(False)


def adapt_to(version):
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout
    if version != "0.2":
        home, name = {"0.3": ("", "FlexAttention"), "0.4": (".attention", "FlexInnerAttention")}[
            version
        ]
        attention = importlib.import_module(f"torchtitan.models.common.attention{home}")
        getattr(attention, name)._compiled_flex_attn = masked_attention


def force_sum_by_hand():
    from torch.distributed.fsdp import FSDPModule

    set_factor = FSDPModule.set_gradient_divide_factor

    def and_force_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = and_force_sum


def print_counts(*_):
    """Say what the mock has counted up to this optimizer step."""
    counts = fakecuda.counts()
    print(f"NCCL calls: {fakecuda.nccl_calls(counts)}, syncs: {fakecuda.host_syncs(counts)}")


def train(job, rank):
    signal.alarm(job.get("deadline", DEADLINE))
    with open(f"{job['name']}.{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(job["env"], RANK=str(rank), LOCAL_RANK=str(rank))
    if job["by_hand"]:
        force_sum_by_hand()
    sys.argv[1:] = job["arguments"]
    if importlib.metadata.version("torchtitan").startswith("0.2"):
        from torchtitan.config import ConfigManager

        ConfigManager.parse_args.__defaults__ = (sys.argv[1:],)  # It read them on import.
    if fakecuda.IS_LOADED:
        register_optimizer_step_post_hook(print_counts)
    runpy.run_module("torchtitan.train", run_name="__main__")
    if "DISTCOMPAT_VERIFY" in job["env"]:
        print(importlib.import_module("distcompat").report(), flush=True)


def main(jobs):
    if fakecuda.IS_LOADED:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Starting CUDA would break the forks.
        avoid_fused_kernels()
    else:
        pretend_the_cpu_is_an_accelerator()
    adapt_to(importlib.metadata.version("torchtitan")[:3])
    for name in ("torchtitan.train", "torchtitan.models.llama3"):
        importlib.import_module(name)
    del sys.modules["torchtitan.train"]
    process = multiprocessing.get_context("fork").Process
    for job in jobs:
        ranks = [process(target=train, args=(job, r)) for r in range(int(job["env"]["WORLD_SIZE"]))]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        Path(f"{job['name']}.codes").write_text(json.dumps([rank.exitcode for rank in ranks]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
