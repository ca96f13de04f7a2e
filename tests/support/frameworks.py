"""Scripts that know nothing of distcompat. Each prints the loss and gradient norm of every step."""

import json
import os
import sys

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TEXTS = ["A collective gives the right answer.", "Gradients are averaged over the ranks."]


def record(loss, parameters):
    grads = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in parameters]
    loss = loss.detach().clone()
    if SIZE > 1:
        dist.all_reduce(loss)
    return loss.item() / SIZE, torch.stack([grad.norm() for grad in grads]).norm().item()


def transformers():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # No dropout.
    model.transformer.wte.requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = torch.tensor([tokenizer(text)["input_ids"][:7] for text in TEXTS]).chunk(SIZE)[RANK]
    if SIZE > 1:
        dist.init_process_group("gloo")
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (SIZE,)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=1e-3)
    for _ in range(2):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        yield record(loss, trained)
        optimizer.step()
        optimizer.zero_grad()


def small(prepare, backward):
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(4, 2), torch.randn(8, 4).chunk(SIZE)[RANK]
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        loss = model(batch).square().mean()
        backward(loss)
        yield record(loss, model.parameters())
        optimizer.step()
        optimizer.zero_grad()


def plain():
    return small(lambda *both: both, torch.Tensor.backward)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    return small(accelerator.prepare, accelerator.backward)


def fabric():
    from lightning_fabric import Fabric

    launcher = Fabric(accelerator="cpu", devices=SIZE, strategy="ddp")
    launcher.launch()
    return small(launcher.setup, launcher.backward)


if __name__ == "__main__":
    steps = list(globals()[sys.argv[1]]())
    is_on = "distcompat.groups.hooks" in sys.modules
    print(json.dumps({"steps": steps, "backend": SIZE > 1 and dist.get_backend(), "on": is_on}))
    if SIZE > 1:
        dist.barrier()
        dist.destroy_process_group()
