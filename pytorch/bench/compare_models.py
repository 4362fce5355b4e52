"""Runs and fine-tunes a language model, on Plait and on Gloo, in turns. tools/race starts it."""

import functools
import gc
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tensor_parallel import TensorParallel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from turns import Step, seconds_each, take_output

import plait  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Two computers can add up their numbers by"
NEW_TOKENS = 32
TOKENS_A_STEP = 128
Groups = dict[str, dist.ProcessGroup]
Wrap = Callable[[nn.Module, dist.ProcessGroup], nn.Module]
output = take_output()


def load() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def tokenize(text: str) -> torch.Tensor:
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)


@torch.no_grad()
def generate(model: nn.Module, prompt: torch.Tensor) -> list[int]:
    tokens, cache, latest = [], None, prompt[None]
    for _ in range(NEW_TOKENS):
        result = model(latest, cache=cache, use_cache=True, logits_to_keep=1)
        cache, latest = result.cache, result.logits.argmax(-1)
        tokens.append(latest.item())
    return tokens


def print_row(title: str, amount: int, seconds: dict[str, float]) -> None:
    alone, gloo, own = (seconds.get(each) for each in ("alone", "Gloo", "Plait"))
    rates = [f"{amount / each:#.3g}" if each else "" for each in (alone, gloo, own)]
    print(f"| {title} |", " | ".join(rates), f"| {gloo / own:.2f} |", file=output)


def compare_generation(groups: Groups, rounds: int) -> None:
    prompt, whole, part = tokenize(PROMPT), load(), load()
    expected = generate(whole, prompt)
    split = TensorParallel(part)

    def on(name: str) -> None:
        split.group = groups[name]
        if generate(part, prompt) != expected:
            sys.exit(f"On {name}, the tokens differ from those of one process")

    steps: dict[str, Step] = {name: functools.partial(on, name) for name in groups}
    steps["alone"] = lambda: dist.get_rank() == 0 and generate(whole, prompt)
    print_row("Tensor-parallel generation, tokens", NEW_TOKENS, seconds_each(steps, rounds, 0))


def with_ddp(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def with_fsdp(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def training(model: nn.Module, batches: torch.Tensor, losses: list[float]) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        batch = batches[(len(losses) * dist.get_world_size() + dist.get_rank()) % len(batches)]
        loss = model(batch[None], labels=batch[None], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    step()  # DDP makes its buckets again in the second step, which is not timed either.
    return step


def compare_training(title: str, wrap: Wrap, groups: Groups, rounds: int) -> float:
    """Returns the largest relative difference between the backends' losses."""
    text = tokenize(Path("README.md").read_text())
    batches = text.unfold(0, TOKENS_A_STEP, TOKENS_A_STEP)
    losses: dict[str, list[float]] = {name: [] for name in groups}
    steps = {name: training(wrap(load(), groups[name]), batches, losses[name]) for name in groups}
    print_row(f"Fine-tuning with {title}, steps", 1, seconds_each(steps, rounds, 0))
    differences = [abs(a / b - 1) for a, b in zip(*losses.values(), strict=True)]
    if not all(math.isfinite(each) and each < 1e-4 for each in differences):
        sys.exit(f"With {title}, the losses differ: {losses}")
    return max(differences)


def main() -> None:
    rounds = int(sys.argv[1])
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("plait")
    groups = {"Gloo": dist.new_group(backend="gloo"), "Plait": dist.group.WORLD}
    print(
        "| A second | One process | Gloo | Plait | speed-up |\n|---|--:|--:|--:|--:|", file=output
    )
    compare_generation(groups, rounds)
    difference = 0.0
    for title, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp)):
        gc.collect()
        difference = max(difference, compare_training(title, wrap, groups, rounds))
    losses = f"differed by at most {difference:.0e} of their size" if difference else "were equal"
    print(f"\nAll three gave the same tokens. The two backends' losses {losses}.", file=output)
    dist.destroy_process_group()


main()
