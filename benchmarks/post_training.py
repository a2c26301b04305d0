"""DPO, distillation and GRPO: what a step adds to the memory, and its time beside TRL's on SmolLM2-135M."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter
from typing import Any

import datasets
import torch
import transformers
import trl

import runner
from benchmarks.harness import DEVICE, print_table
from benchmarks.memory import peak_since_last_call_mb
from runner.hf import DPO, GRPO, CausalLM, Distill, Pairs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOCK = Path(__file__).parents[1] / "examples/clock"
_WORDS = 65536
_ROUNDS = 5
_STEPS = 4  # of which the first is not timed
_NEW_TOKENS = 24


# Memory


def added_mb(kind: str) -> float:
    """Return what a second forward and backward pass adds, for two rows of 1,000 tokens."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = transformers.LlamaConfig(vocab_size=_WORDS, **sizes)
    model, second = (transformers.LlamaForCausalLM(settings) for _ in range(2))
    tokens = torch.randint(_WORDS, (2, 1000), device=DEVICE)
    sides = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens.split(1)]
    tasks: dict[str, Callable[[], torch.nn.Module]] = {
        "CausalLM": lambda: CausalLM(model),
        "DPO": lambda: DPO(model),
        "Distill": lambda: Distill(model, second),
    }
    task = tasks[kind]().to(DEVICE)
    batch = dict(zip(("chosen", "rejected"), sides, strict=True)) if kind == "DPO" else {"input_ids": tokens}
    for _ in range(2):
        task.zero_grad()
        peak_since_last_call_mb()
        before = peak_since_last_call_mb()
        output = task(batch)
        (output["loss"] if isinstance(output, dict) else output).backward()
        del output
    return peak_since_last_call_mb() - before


# Time


def reward(record: Any, completion: str) -> float:
    return -len(completion)


def _records(kind: str) -> list[dict[str, Any]]:
    """Return the example's records as conversations. Each answer is repeated, to about a hundred tokens."""
    lines = (CLOCK / "pairs.jsonl").read_text().splitlines()[: 2 * _STEPS]
    records = []
    for record in map(json.loads, lines):
        records.append({"prompt": [{"role": "user", "content": record["prompt"]}]})
        if kind == "DPO":
            for side in ("chosen", "rejected"):
                records[-1][side] = [{"role": "assistant", "content": f"{record[side]}. " * 12}]
    return records


def lockstep(kind: str, folder: str, tick: Callable[[], None]) -> None:
    data: Any = _records(kind)
    if kind == "DPO":
        Path(folder, "pairs.json").write_text(json.dumps(data))
        data = Pairs(Path(folder, "pairs.json"), MODEL)
    limits = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    config = {
        "run_dir": f"{folder}/run",
        "data": {"batch_size": 2, "shuffle": False},
        "train": {"steps": _STEPS, "clip_grad_norm": 1.0},
        "optimizer": {"lr": 1e-6},
        "checkpoint": {"keep_best": 0},
        "log": {"every_steps": 1, "wandb": {"mode": "disabled"}},
    }
    task = DPO(MODEL) if kind == "DPO" else GRPO(MODEL, reward, generations=4, generate=limits)
    runner.fit(config, task=task, train=data, callbacks=[runner.on("after_step", lambda _: tick())])


def with_trl(kind: str, folder: str, tick: Callable[[], None]) -> None:
    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    settings = {"max_steps": _STEPS, "learning_rate": 1e-6, "bf16": False, "gradient_checkpointing": False}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    common = {"train_dataset": datasets.Dataset.from_list(_records(kind)), "callbacks": [Ticks()]}
    if kind == "DPO":
        trl.DPOTrainer(model, args=trl.DPOConfig(folder, per_device_train_batch_size=2, **settings), **common).train()
        return
    settings |= {"num_generations": 4, "max_completion_length": _NEW_TOKENS}
    settings |= {"generation_kwargs": {"min_new_tokens": _NEW_TOKENS}}
    arguments = trl.GRPOConfig(folder, per_device_train_batch_size=8, **settings)

    def rewards(completions: list[Any], **_: Any) -> list[float]:
        return [reward(None, completion[0]["content"]) for completion in completions]

    trl.GRPOTrainer(model, rewards, arguments, **common).train()


def seconds_per_step(train: Callable[[str, Callable[[], None]], None]) -> float:
    times = []

    def tick() -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        train(folder, tick)
    return (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # else glibc keeps some freed memory
    rows = []
    for kind in ("CausalLM", "DPO", "Distill"):
        command = [sys.executable, "-m", "benchmarks.post_training", kind]
        rows.append([kind, subprocess.check_output(command, env=environment, text=True).split()[-1]])
    print_table(f"{_WORDS:,} words, and 2 rows of 1,000 tokens", ["Task", "MB that a step adds"], rows)

    rows = []
    for kind in ("DPO", "GRPO"):
        rounds = []
        for number in range(_ROUNDS):
            in_turn = (lockstep, with_trl)[:: -1 if number % 2 else 1]
            rounds.append({train: seconds_per_step(partial(train, kind)) for train in in_turn})
        low, middle, high = quantiles([each[lockstep] / each[with_trl] for each in rounds], n=4, method="inclusive")
        rows.append(
            [kind, f"{median(each[with_trl] for each in rounds):.2f}", f"{middle:.2f}", f"{low:.2f} to {high:.2f}"]
        )
    print_table(f"A step on {MODEL}", ["Task", "TRL's seconds", "Lockstep's, relative to it", "Quartiles"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"{added_mb(sys.argv[1]):.0f}")
    else:
        main()
